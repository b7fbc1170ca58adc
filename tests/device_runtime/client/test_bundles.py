"""Bundles as a device meets them: from a host that offers each only whole, under its true hash."""

import hashlib
import io
import json
import struct
import zipfile
import zlib
from dataclasses import replace

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from device_runtime import EdgeError, Filter
from device_runtime.bundle import archive
from device_runtime.bundle.planning import plan_of
from device_runtime.engines import onnx
from device_runtime.protocol.link import JoinLink
from tests.support.relays import Reply

KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))


@pytest.fixture
def bundle(jobs):
    return archive.Bundle(jobs.endless.folder / "bundle.edge")


def offer(relay, content, **announced):
    def welcome(request):
        blob = {"sha256": hashlib.sha256(content).hexdigest(), "size": len(content)} | announced
        return Reply(
            200, json.dumps({"device": json.loads(relay.forward(request).body)["device"], "bundle": blob}).encode()
        )

    answers = {"enrol": welcome, "blob": lambda request: Reply(200, content)}
    relay.fault = lambda request: answers.get(request.kind, relay.forward)(request)


def zipped(bundle, changes):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        file.comment = bytes(8)
        for name, content in ({name: bytes(bundle.read(name)) for name in bundle.sizes()} | changes).items():
            file.writestr(name, content)
    body = buffer.getvalue()[:-8]
    return body + b"%08x" % zlib.crc32(body)


def signed_again(relay, bundle, path, changes, **manifest):
    """Offers it, and gives a link that trusts its signer."""
    files = {name: bytes(bundle.read(name)) for name in bundle.manifest.files} | changes
    archive.write_bundle(path, bundle.manifest.replace(**manifest), files, KEY)
    offer(relay, path.read_bytes())
    return replace(JoinLink.parse(relay.link), signer=archive.Bundle(path).signer).text()


def assert_refused(relay, device, message):
    with pytest.raises(EdgeError, match=message):
        device.run()
    assert not relay.seen("check-in")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({archive.SIGNATURE: bytes(64)}, "signature does not match"),
        ({archive.TRAIN_CONFIG: b"{}"}, "train_config.json does not match its hash"),
        ({"../../outside": b""}, "unsafe name"),
        ({archive.MANIFEST: bytes(17 << 20)}, "past the limit of 16 MiB"),
    ],
)
def test_an_altered_bundle(relay, bundle, device_at, tmp_path, changes, message):
    offer(relay, zipped(bundle, changes))
    assert_refused(relay, device_at(relay.link), message)
    assert not list(tmp_path.rglob("outside"))


@pytest.mark.slow
def test_a_bundle_that_unpacks_past_the_limit(relay, bundle, device_at):
    content = bytearray(zipped(bundle, {}))
    struct.pack_into("<I", content, content.rindex(b"PK\1\2") + 24, 2**32 - 2)  # The last file's unpacked size.
    offer(relay, bytes(content))
    assert_refused(relay, device_at(relay.link), "past the limit of 1024 files and 4 GiB")


def test_a_bundle_by_another_signer(relay, bundle, device_at, tmp_path):
    signed_again(relay, bundle, tmp_path / "other.edge", {})
    assert_refused(relay, device_at(relay.link), "not signed by the expected key")


@pytest.mark.parametrize(
    ("announced", "message"),
    [({"sha256": "0" * 64}, "not match its hash"), ({"size": 9}, "not match its hash"), ({"size": 5 << 30}, "limit")],
)
def test_a_download_that_is_not_what_was_announced(relay, bundle, device_at, state, announced, message):
    offer(relay, bundle.path.read_bytes(), **announced)
    assert_refused(relay, device_at(relay.link), message)
    assert not list(state.glob("blobs/*"))


def test_a_program_that_fails_its_self_test(relay, bundle, device_at, tmp_path):
    test = json.loads(bytes(bundle.read(archive.SELF_TEST)))
    for trial in test["cases"][0]:
        trial["lr"] *= 2
    link = signed_again(relay, bundle, tmp_path / "other.edge", {archive.SELF_TEST: json.dumps(test).encode()})
    for _ in range(2):
        assert_refused(relay, device_at(link), "fails its self-test")


def test_the_self_test_runs_once_for_each_runtime(relay, device_at, monkeypatch):
    runs, counts = [], []
    monkeypatch.setattr("device_runtime.client.runtime.run_self_test", runs.append)
    for runtime in "old", "old", "new":
        monkeypatch.setattr(onnx, "RUNTIME", runtime)
        device_at(relay.link).step()
        counts.append(len(runs))
    assert counts == [1, 1, 2]


def test_a_component_that_the_app_must_bring(relay, bundle, device_at, tmp_path):
    config = bundle.train_config
    config["components"].append({"type": "Filter.own", "name": "own", "args": {}})
    plan = plan_of(config | {"in_filters": ["@own"]})
    link = signed_again(relay, bundle, tmp_path / "other.edge", {}, plan=plan, component_types=("Filter.own",))
    assert_refused(relay, device_at(link), "needs the component type 'Filter.own'")
    assert device_at(link, components={"Filter.own": Filter}).step().status == "reported"
