"""The frozen and the starting weights, which travel apart from their bundle and are shared between jobs."""

import hashlib
import json
import mmap
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from device_runtime import EdgeError, PersonalModel, PrivacyPolicy, ResourceError
from device_runtime.bundle.archive import DETACHED, FROZEN, Bundle
from device_runtime.client.cache import BlobCache
from device_runtime.errors import BundleError
from device_runtime.protocol.messages import Blob
from tests.support.shared_weights import FROZEN_BYTES, TRAINED_BYTES, CountingRelay, hosting_both_rates

pytestmark = pytest.mark.slow
LEAN_BYTES = 40_000


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with hosting_both_rates(tmp_path_factory.mktemp("rates"), 6) as served:
        yield served


def downloads_in(job, device_at, **options):
    with CountingRelay(job.link) as relay:
        summary = device_at(relay.link, **options).run()
    assert (summary.updates, summary.bytes_down) == (1, sum(relay.downloads))
    return relay.downloads


def cached_in(state):
    return {path.name for path in (state / "blobs").iterdir() if not path.suffix}


def test_a_job_at_another_rate_costs_only_its_lean_bundle(served, device_at, state):
    lean, weights, frozen = downloads_in(served["slow0"], device_at)
    assert lean < LEAN_BYTES and frozen > FROZEN_BYTES and weights > TRAINED_BYTES
    before = cached_in(state)
    [lean] = downloads_in(served["quick0"], device_at)
    assert lean < LEAN_BYTES
    files = Bundle(served["quick0"].folder / "bundle.edge").manifest.files
    assert len(cached_in(state)) == 3 and cached_in(state) & before == {files[name] for name in DETACHED}


def test_a_declined_job_costs_only_its_lean_bundle_and_evicts_no_weights(served, jobs, device_at, state):
    downloads_in(served["slow1"], device_at)
    for job in served["quick1"], jobs.endless:
        with CountingRelay(job.link) as relay, pytest.raises(EdgeError, match="policy declines the job"):
            device_at(relay.link, privacy=PrivacyPolicy()).run()
        assert len(relay.downloads) == 1 and len(cached_in(state)) == 3 + 1
    assert len(downloads_in(served["quick1"], device_at, privacy=PrivacyPolicy.any_terms())) == 1


def test_a_short_disk_is_refused_before_the_weights_and_old_downloads_make_room(served, device_at, state, monkeypatch):
    def usage(_):
        return SimpleNamespace(free=capacity - sum(path.stat().st_size for path in (state / "blobs").iterdir()))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    capacity = FROZEN_BYTES + 3 * TRAINED_BYTES
    with CountingRelay(served["slow5"].link) as relay, pytest.raises(ResourceError, match="of disk") as refusal:
        device_at(relay.link).run()
    assert (refusal.value.resource, refusal.value.available, len(relay.downloads)) == ("disk", capacity, 1)
    assert relay.seen("stand-by")[0].path.endswith("too_little_disk")
    capacity = refusal.value.needed + 1000
    (state / "blobs" / ("0" * 64)).write_bytes(bytes(FROZEN_BYTES))
    assert device_at(served["slow5"].link).run().updates == 1


def test_a_device_that_has_the_whole_bundle_fetches_none_of_its_parts(served, device_at, state):
    with CountingRelay(served["slow2"].link) as relay:
        relay.spoil("enrol", lambda request: edited(relay.forward(request), lambda welcome: welcome.pop("lean")))
        assert device_at(relay.link).step().status == "reported"
        assert device_at(relay.link).run().stopped == "finished"
    assert relay.downloads == [(served["slow2"].folder / "bundle.edge").stat().st_size]


def test_the_cached_model_outlasts_other_jobs_and_is_saved_with_a_whole_bundle(served, job, device_at, tmp_path):
    downloads_in(served["slow3"], device_at, keep_model=True)
    device_at(job.link).run()
    model = device_at(served["slow3"].link).personalize(0)
    model.save(tmp_path / "mine")
    assert (tmp_path / "mine/bundle.edge").read_bytes() == (served["slow3"].folder / "bundle.edge").read_bytes()
    np.testing.assert_equal(PersonalModel.load(tmp_path / "mine").weights, model.weights)


def edited(reply, edit):
    edit(welcome := json.loads(reply.body))
    return replace(reply, body=json.dumps(welcome).encode())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sha256": "0" * 64}, "does not offer the .*safetensors"),
        ({"size": 1 << 30}, "limit"),
        ({"size": 9}, "its hash"),
    ],
)
def test_a_detached_file_that_is_not_the_signed_one(served, device_at, change, message):
    def misstate(welcome):
        welcome["lean"]["detached"][0].update(change)

    with CountingRelay(served["slow4"].link) as relay, pytest.raises(EdgeError, match=message):
        relay.spoil("enrol", *[lambda request: edited(relay.forward(request), misstate)] * 3)
        device_at(relay.link).run()
    assert not relay.seen("check-in")


def test_a_lean_bundle_opens_only_when_asked_for_and_maps_only_the_signed_files(served, tmp_path):
    whole = Bundle(served["slow4"].folder / "bundle.edge")
    with (path := tmp_path / "lean.edge").open("w+b") as file:
        whole.write_to(file, lean=True)
    with pytest.raises(BundleError, match="differ from its manifest in frozen"):
        Bundle(path)
    lean = Bundle(path, may_be_lean=True)
    assert (lean.signed_digest, set(lean.lacking)) == (whole.signed_digest, set(DETACHED))
    with pytest.raises(BundleError, match="does not match its hash"):
        lean.attach(FROZEN, path)
    (tmp_path / FROZEN).write_bytes(whole.read(FROZEN))
    lean.attach(FROZEN, tmp_path / FROZEN)
    np.testing.assert_equal(lean.frozen, whole.frozen)
    assert isinstance(lean.read(FROZEN).obj, mmap.mmap)


def test_the_cache_keeps_what_is_pinned_and_what_was_last_loaded(tmp_path):
    def fetch(content):
        blob = Blob(sha256=hashlib.sha256(content).hexdigest(), size=len(content))
        return cache.fetch(blob, lambda *_: (each for each in [content]), what="it", limit=1).name

    cache = BlobCache(tmp_path / "blobs", lambda: {pinned})
    pinned, first, _ = map(fetch, (b"a", b"b", b"c"))
    cache.mark_loaded({first})
    second = fetch(b"d")
    cache.keep_only({second})
    assert cached_in(tmp_path) == {pinned, first, second}
    cache.mark_loaded({second})
    assert cached_in(tmp_path) == {pinned, second}
    cache.clear()
    assert [path.name for path in (tmp_path / "blobs").iterdir()] == [pinned]
