"""A served job with compression. A malformed upload is refused, in the memory that a valid one takes."""

import json
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest

from device_runtime.compression import Codec, Compression
from device_runtime.privacy.central import CentralDP
from device_runtime.randomness import SeededRandomness
from device_runtime.tensors import decode
from host.aggregation.layout import VECTOR
from host.service.errors import Refused
from host.service.intake import Intake
from host.store.blobs import Downloads
from tests.support.live import (
    Obstacle,
    bare_bundle,
    body,
    enrolment,
    filled,
    play,
    refused,
    send,
    serving,
    ticket_for,
    until,
    value_of,
)

SHAPES = {"w": (30, 20), "b": (20,)}
UPDATE = {name: np.random.default_rng(0).normal(size=shape).astype("f") for name, shape in SHAPES.items()}
CLAIMS = [0, -1, 1, 2**31, 2**32 + 1, 10**9, 10**12, 2**63, 10**40, 1.5, 1e400, True, None, "7", [], {}]


@pytest.fixture(scope="module", params=["float16", "int8", "top_k"])
def manifest(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "bare.edge"
    return bare_bundle(path, SHAPES, compression=Compression(upload=request.param)).manifest


@pytest.fixture
def payload(manifest):
    return Codec.of_uploads(manifest).encode(UPDATE, SeededRandomness(0))


@pytest.fixture
def read(manifest):
    intake = Intake(manifest, None)
    return lambda content: intake.read(content, "t")[1]


def test_a_valid_one_is_decoded_into_the_host_s_order(manifest, payload, read):
    vector, exact = read(body("t", payload))[VECTOR], np.concatenate([UPDATE["b"], UPDATE["w"].ravel()])
    sent = vector != 0
    assert sent.sum() >= (31 if manifest.compression.fraction else 600)
    np.testing.assert_allclose(vector[sent], exact[sent], atol=abs(exact).max() / 127)
    assert read(body("t", {}, outcome="failed")) is None


def test_each_fault_is_named(payload, read):
    faults = {
        r"lacks '\.(highs|scales)', which this job's \w+ encoding has": UPDATE,
        "has 'w', which is no part": payload | {"w": UPDATE["w"]},
        r"has '\.values' as float32": payload | {".values": payload[".values"].astype("f")},
        "a scale that is not a positive number": payload | {".scales": -payload[".scales"]},
        "NaN or infinity": payload | {".scales": np.full_like(payload[".scales"], 3e38)},
        "a norm past 1e19": payload | {".scales": np.full_like(payload[".scales"], 1e20)},
    }
    for message, tensors in faults.items():
        with refused("bad_update", message):
            read(body("t", tensors))


def test_no_claim_in_the_header_is_believed(payload, read):
    content = body("t", payload)
    start = 8 + int.from_bytes(content[:8], "little")
    read(content)
    tracemalloc.start()
    try:
        for name in payload:
            for claim in CLAIMS:
                for key, value in ("shape", [claim]), ("shape", [0, claim]), ("data_offsets", [claim, 10**12]):
                    header = json.loads(content[8:start])
                    if header[name][key] != value:
                        header[name][key] = value
                        text = json.dumps(header).encode()
                        tracemalloc.clear_traces()  # Earlier refusals' tracebacks may not have been collected.
                        with refused("bad_update"):
                            read(len(text).to_bytes(8, "little") + text + content[start:])
                        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_any_damage_gives_a_refusal_or_a_finite_update_of_the_model_s_size(payload, read):
    content, draws, accepted = body("t", payload), np.random.default_rng(0), 0
    for _ in range(1000):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[draws.integers(len(content), size=draws.integers(1, 4))] = draws.integers(256)
        with suppress(Refused):
            vector = read(damaged.tobytes())[VECTOR]
            assert (vector.shape, vector.dtype, np.isfinite(vector).all()) == ((620,), "float32", True)
            accepted += 1
    assert 0 < accepted < 1000
    for length in range(0, len(content), 7):
        with refused("bad_update"):
            read(content[:length])


async def test_the_host_clips_what_it_has_decoded(tmp_path):
    privacy = CentralDP(clip_norm=2.0, noise_multiplier=1e-8, max_participations=1)
    bare_bundle(tmp_path / "given.edge", privacy=privacy, compression=Compression(upload="int8"))
    types = ("Trainer.DLTrainer", "Privacy.central", "Upload.int8")
    async with serving(tmp_path, privacy=privacy, devices_per_round=1) as job:
        device = (await job.enrol(job.token, enrolment(component_types=types))).device
        await play(job, [device], {".values": np.ones(13, np.int8), ".scales": np.float32([1e6, 1e6])})
        assert value_of(job, 1) == pytest.approx(2 / 13**0.5, rel=1e-5)


async def test_a_commit_that_fails_offers_no_version_and_old_downloads_go(tmp_path, monkeypatch):
    manifest = bare_bundle(tmp_path / "given.edge", compression=Compression(download="float16")).manifest
    async with serving(tmp_path, devices_per_round=1, keep_versions=1) as job:
        device = (
            await job.enrol(job.token, enrolment(component_types=("Trainer.DLTrainer", "Download.float16")))
        ).device
        worker = device, await ticket_for(job, device)
        disk = Obstacle(monkeypatch, Downloads, "prepare")
        disk.error = OSError("the disk is full")
        with refused("unavailable"):
            await send(job, worker, 1e6 + 1)
        disk.error = None
        await until(lambda: job.status().available)
        await send(job, worker, 1e6 + 1)
        offered = job.blob((await job.check_in(device)).weights.sha256)
        assert list(offered.path.parent.iterdir()) == [offered.path]
        assert value_of(job, 1) == 1e6 + 1
        np.testing.assert_equal(Codec.of_downloads(manifest).decode(decode(offered.read_bytes())), filled(999_936))
