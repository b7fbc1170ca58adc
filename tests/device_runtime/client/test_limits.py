"""The threads on which a real device trains, and the memory that it needs."""

import pytest

from device_runtime import EdgeError, ResourceError
from device_runtime.client import room
from device_runtime.engines import compiled, onnx
from tests.support.fleets import write_job
from tests.support.hosting import copies, hosting


@pytest.mark.slow
def test_the_job_chooses_unless_the_app_does_and_the_cores_are_the_limit(tmp_path, device_at, monkeypatch):
    def load(program, threads, **options):
        session = onnx.OnnxSession(program, threads, **options)
        used.add(session._session.get_session_options().intra_op_num_threads)
        return session

    monkeypatch.setattr(compiled, "usable_cores", lambda: 4)
    keys = {"federation": {"rounds": 1, "devices_per_round": 1}, "device": {"threads": 3}}
    with hosting(tmp_path / "run", copies(write_job(tmp_path / "job", plugins=[], **keys), list("abc"))) as jobs:
        monkeypatch.setattr(onnx, "load", load)
        for job, asked, expected in zip(jobs.values(), (None, 2, 64), (3, 2, 4), strict=True):
            used = set()
            assert device_at(job.link, threads=asked).run().updates == 1
            assert used - {1} == {expected}  # The host, which is in this process, has one.


@pytest.mark.slow
def test_too_little_memory_is_refused_before_the_weights_unless_the_app_knows_better(relay, device_at, monkeypatch):
    monkeypatch.setattr(room, "usable_memory", lambda: 50_000_000)
    with pytest.raises(ResourceError, match=r"needs 9\d MB of memory, and this device has 50 MB"):
        device_at(relay.link).step()
    assert [request.kind for request in relay.requests] == ["enrol", "blob", "stand-by"]
    assert relay.requests[-1].path.endswith("too_little_memory")
    assert device_at(relay.link, max_memory="128MB").step().status == "reported"


@pytest.mark.parametrize("option", [{"threads": 0}, {"max_memory": 400}, {"max_disk": "plenty"}])
def test_a_limit_that_makes_no_sense_is_refused_at_once(device_at, option):
    with pytest.raises(EdgeError, match=f"^{min(option)}: "):
        device_at(f"http://127.0.0.1/join/job#{'a' * 16}.{'0' * 64}", **option)
