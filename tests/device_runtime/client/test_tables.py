"""Real devices move only a table's changed rows, in both directions."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest

import edge_sdk
from device_runtime import Device
from tests.support.hosting import eventually
from tests.support.relays import Relay
from tests.support.service import serving
from tests.support.tables import ROUNDS, SIZES, TABLE_BYTES, assert_is_dense_fedavg, examples_of, write_job

pytestmark = pytest.mark.slow


def test_devices_reach_dense_fedavg_by_patches_and_one_whose_patch_is_spoilt_fetches_the_whole(tmp_path):
    edge_sdk.package(write_job(tmp_path), tmp_path / "given.edge", engines="onnx")
    with serving(tmp_path, rounds=ROUNDS, devices_per_round=len(SIZES)) as peer, ExitStack() as stack:
        relays = [stack.enter_context(Relay(peer.link.text())) for _ in SIZES]

        def spoil(request):
            reply = relays[0].forward(request)
            return replace(reply, body=reply.body[:-1] + b"!") if "/since/" in request.path else reply

        relays[0].fault = spoil
        devices = [Device(relay.link, examples_of(at), tmp_path / f"{at}") for at, relay in enumerate(relays)]
        list(stack.enter_context(ThreadPoolExecutor(len(SIZES))).map(Device.run, devices))
        eventually((tmp_path / "run" / "model.safetensors").exists)
    assert_is_dense_fedavg(tmp_path / "run")
    spoilt, *sound = ([request.path.partition("/since/") for request in relay.seen("blob")] for relay in relays)
    for downloads in sound:  # Each patch begins at the version that the last one led to.
        patches = [(blob[-64:], held) for blob, _, held in downloads if held]
        assert len(patches) >= ROUNDS - 1 and [held for _, held in patches[1:]] == [blob for blob, _ in patches[:-1]]
        assert len(spoilt) == len(downloads) + len(patches)
    assert all(len(request.body) < 0.02 * TABLE_BYTES for relay in relays for request in relay.seen("upload"))
    history = [json.loads(line) for line in (tmp_path / "run" / "history.jsonl").read_text().splitlines()]
    assert all(record["bytes_up"] < 0.01 * len(SIZES) * TABLE_BYTES for record in history)
    assert TABLE_BYTES < history[1]["bytes_down"] < 1.1 * TABLE_BYTES
