"""The Kotlin command meets a mistake as `edge-device` does: with one message, and the status 2."""

import numpy as np
import pytest
import safetensors.numpy

from tests.support.commands import spawn
from tests.support.joining import job_served

pytestmark = pytest.mark.slow

X, LABELS = np.zeros((4, 4), "float32"), np.arange(4) % 3


@pytest.fixture(scope="module")
def link(tmp_path_factory):
    with job_served(tmp_path_factory.mktemp("job")) as peer:
        yield peer.link.text()


@pytest.mark.parametrize(
    ("arrays", "options", "words"),
    [
        (None, (), "data.safetensors"),
        ({"x": X}, (), "activity"),
        ({"x": X, "activity": LABELS + 1}, (), "activity"),
        ({"x": X, "activity": LABELS[:3]}, (), "activity"),
        ({"x": X, "activity": LABELS}, ("--attribute", "locale"), "KEY=VALUE"),
        ({"x": X, "activity": LABELS}, ("--threads", "0"), "threads is 0"),
        ({"x": X, "activity": LABELS}, ("--policy", "policy.json"), "has no differential privacy"),
    ],
    ids=[
        "no file",
        "no labels",
        "no such class",
        "too few labels",
        "half an attribute",
        "no thread",
        "below the policy",
    ],
)
def test_a_mistake_gets_one_message(kotlin, link, tmp_path, arrays, options, words):
    (tmp_path / "policy.json").write_text('{"epsilon": 4}', encoding="utf-16")
    if arrays:
        safetensors.numpy.save_file(arrays, tmp_path / "data.safetensors")
    ended = spawn("run", link, "--data", "data.safetensors", "--state", "state", *options, command=kotlin, cwd=tmp_path)
    assert words in ended.mistake
    assert link.partition("#")[2][:16] not in ended.err


def test_too_little_memory_is_a_fault_that_may_pass(kotlin, link, tmp_path):
    safetensors.numpy.save_file({"x": X, "activity": LABELS}, tmp_path / "data.safetensors")
    options = "--data", "data.safetensors", "--state", "state", "--max-memory", "0.05 GB"
    status, _, errors = spawn("run", link, *options, command=kotlin, cwd=tmp_path)
    assert status == 75 and "MB of memory, and this device is allowed 50 MB" in errors
