"""A real service, and the requests that NVFlare's simulator makes."""

import io
import json
from urllib.parse import urlencode

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from device_runtime import tensors
from device_runtime.bundle.archive import FROZEN, TRAIN_CONFIG, WEIGHTS, write_bundle
from device_runtime.specs import Weight
from host.service.http.transfers import Limits
from host.service.logs import logging_to
from host.service.nvflare import bridge
from host.store.names import LIVE
from tests.support.fleets import history_in
from tests.support.live import SHAPES, bare_bundle, filled
from tests.support.service import serving


class Flare:
    def __init__(self, peer, id="device"):
        self.peer, self.id = peer, id

    def post(self, path, body=None, info="app_name=flare_mobile&platform=None", **query):
        headers = {"X-Flare-Device-ID": self.id, "X-Flare-Device-Info": info, "Content-Type": "application/json"}
        content = body if isinstance(body, bytes) else json.dumps(body or {}).encode()
        return self.peer.ask("POST", f"{path}?{urlencode(query)}", None, content, headers)

    def job(self, name="bare", **options):
        return self.post("/job", {"job_name": name, "capabilities": {"methods": ["edge"]}}, **options)

    def task(self):
        return self.post("/task", job_id=self.peer.link.id).json

    def selection(self):
        return self.post("/selection", job_id=self.peer.link.id)

    def report(self, task, result, status="OK"):
        body = {"status": status, "task_name": task["task_name"], "result": result, "cookie": task["cookie"]}
        return self.post("/result", body, job_id=task["job_id"], task_id=task["task_id"]).json


def diff(value, shapes=SHAPES, **meta):
    lists = {name: array.tolist() for name, array in filled(value, shapes).items()}
    return {"kind": "WEIGHT_DIFF", "data": {"dict": lists}, "meta": meta}


def assert_version_is(peer, version, value):
    weights = tensors.decode(peer.admin(path=f"/versions/{version}").content)
    np.testing.assert_equal(weights, filled(value, peer.shapes))


def complaint(answer):
    fields = json.loads(answer.content)
    assert (answer.status, fields["status"]) == (400, "INVALID_REQUEST")
    return fields["message"]


@pytest.fixture
def peer(tmp_path):
    with serving(tmp_path, nvflare=True, devices_per_round=2, rounds=2) as peer:
        yield peer


def test_the_routes_are_off_by_default(tmp_path):
    with serving(tmp_path) as peer:
        for path in "/job", "/task", "/result", "/selection":
            assert Flare(peer).post(path).refusal == (404, "unknown_route", "device")


def test_both_kinds_of_device_train_one_model_to_its_end(peer):
    first, second = Flare(peer, "a"), Flare(peer, "b")
    assert first.job().json == {"status": "OK", "job_id": peer.link.id, "job_name": "bare", "job_data": {"config": {}}}
    task = first.task()
    meta, data = {"model_version": 1, "lr": 0.1}, {"w": [[0] * 4] * 3, "b": 0}
    assert task["task_data"] == {"kind": "WEIGHTS", "meta": meta, "data": data}
    assert first.report(task, diff(1))["status"] == "OK"
    assert first.task() == {"status": "RETRY", "retry_wait": 1}
    assert peer.send(*peer.at_work(), 5).json["status"] == "accepted"

    task = first.task()
    assert (task["cookie"], task["task_data"]["data"]["b"]) == ({"model_version": 2}, 3)
    first.report(task, diff(4, examples=30))
    second.report(second.task(), diff(8, examples=10))
    assert_version_is(peer, 2, 3 + (30 * 4 + 10 * 8) / 40)
    assert first.task() == first.job().json == Flare(peer, "fleet?3").selection().json == {"status": "NO_JOB"}


@pytest.mark.parametrize(("result", "status"), [(None, "Elm Road"), (None, "Elm Road " * 30), ("Elm Road", "OK")])
def test_a_devices_own_text_is_neither_logged_nor_stored(peer, tmp_path, result, status):
    with logging_to(stream := io.StringIO()):
        task = Flare(peer).task()
        Flare(peer).post(
            "/result", {"status": status, "result": result}, job_id=task["job_id"], task_id=task["task_id"]
        )
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert stream.getvalue() and "Elm Road" not in stream.getvalue() and b"Elm Road" not in stored


def test_a_result_counts_once_and_only_from_the_device_that_has_the_task(peer):
    first, second = Flare(peer, "a"), Flare(peer, "b")
    task, other = first.task(), second.task()
    assert first.task() == task
    assert second.report(task, diff(100))["status"] == Flare(peer, "c").report(task, diff(100))["status"] == "ERROR"
    inflated = diff(2)
    inflated["data"]["count"] = 50
    assert [first.report(task, each)["status"] for each in (inflated, diff(100))] == ["OK", "OK"]
    second.report(other, diff(4))
    assert_version_is(peer, 1, 3)


def test_a_late_result_is_dropped_and_its_device_carries_on(tmp_path):
    with serving(tmp_path, nvflare=True, devices_per_round=1, concurrency=2) as peer:
        quick, slow = Flare(peer, "quick"), Flare(peer, "slow")
        late = slow.task()
        quick.report(quick.task(), diff(1))
        assert slow.report(late, diff(100))["status"] == "OK"
        slow.report(slow.task(), diff(2))
        assert_version_is(peer, 2, 3)


@pytest.mark.parametrize(
    ("result", "status", "answer"),
    [({}, "ERROR", "OK"), (diff(np.nan), "OK", "ERROR"), (diff(1e30), "OK", "ERROR"), (None, "OK", "ERROR")],
)
def test_a_failure_frees_its_place_at_once(tmp_path, result, status, answer):
    with serving(tmp_path, nvflare=True, devices_per_round=1) as peer:
        broken, sound = Flare(peer, "broken"), Flare(peer, "sound")
        task = broken.task()
        assert sound.task()["status"] == "RETRY"
        assert broken.report(task, result, status)["status"] == answer
        sound.report(sound.task(), diff(2))
        assert_version_is(peer, 1, 2)


def test_a_task_outlives_a_restart_but_its_device_never_gains_the_other_routes(tmp_path):
    with serving(tmp_path, nvflare=True, devices_per_round=1) as peer:
        task = Flare(peer).task()
    with serving(tmp_path, nvflare=True, devices_per_round=1) as peer:
        assert Flare(peer).report(task, diff(7))["status"] == "OK"
        assert_version_is(peer, 1, 7)
        credential = bridge._credential("device")
        for guess in "device", credential.replace("\n", r"\n"), credential.replace("\n", "\n "):
            assert peer.check_in(guess).status in (400, 401)


def test_a_model_larger_than_any_buffer_goes_both_ways_with_its_fields_in_the_body(tmp_path):
    shapes = {"w": (300, 300)}
    with serving(tmp_path, nvflare=True, shapes=shapes, devices_per_round=1) as peer:
        device, ids = Flare(peer), {"job_id": peer.link.id}
        ids["task_id"] = device.post("/task", ids, job_id="overruled").json["task_id"]
        assert device.post("/result", ids | {"result": diff(0.1, shapes)}).json["status"] == "OK"
        np.testing.assert_equal(np.float32(device.task()["task_data"]["data"]["w"]), filled(0.1, shapes)["w"])
        assert not list((peer.folder / LIVE / "spool").iterdir())


def test_a_device_gets_every_name_that_load_state_dict_wants(tmp_path):
    weights = (
        Weight(name="w", shape=(2,), dtype="float32", kind="shared", aliases=("tied",)),
        Weight(name="batches", shape=(), dtype="int64", kind="buffer"),
        Weight(name="backbone", shape=(1,), dtype="float32", kind="frozen"),
    )
    files = {
        WEIGHTS: tensors.encode({"w": np.float32([1, 2]), "batches": np.array(3)}),
        FROZEN: tensors.encode({"backbone": np.float32([4])}),
        TRAIN_CONFIG: b"{}",
    }
    manifest = bare_bundle(tmp_path / "bare.edge").manifest.replace(weights=weights)
    write_bundle(tmp_path / "given.edge", manifest, files, Ed25519PrivateKey.generate())
    with serving(tmp_path, nvflare=True, devices_per_round=1) as peer:
        device = Flare(peer)
        task = device.task()
        device.report(task, {"kind": "WEIGHT_DIFF", "data": {"dict": task["task_data"]["data"]}})
        assert device.task()["task_data"]["data"] == {"w": [2, 4], "tied": [2, 4], "batches": 3, "backbone": [4]}


def test_a_simulator_is_given_its_own_fleet_afresh_and_is_never_told_to_stop_naming_it(peer):
    first, second = (Flare(peer, "fleet?12").selection().json for _ in range(2))
    assert first["status"] == "RETRY"
    assert set(first["selection"]) == {f"fleet#{index}" for index in range(12)}
    assert list(first["selection"]) == list(second["selection"])
    assert 0 != first["selection"]["fleet#0"] != second["selection"]["fleet#0"]
    assert Flare(peer, "dummy").selection().json["selection"] == {}
    assert peer.admin().json["enrolled"] == 0


def test_the_operator_can_pause_and_revoke(peer):
    device = Flare(peer)
    peer.admin("POST", "/pause")
    assert device.task()["status"] == "RETRY"
    peer.admin("POST", "/resume")
    task = device.task()
    [listed] = peer.admin(path="/devices").json["devices"]
    peer.admin("POST", f"/devices/{listed['id']}/revoke")
    assert device.task()["status"] == device.report(task, diff(1))["status"] == "DONE"
    assert peer.admin().json["buffered"] == 0


def test_new_devices_share_the_limit_on_enrolments(tmp_path):
    with serving(tmp_path, nvflare=True, limits=Limits(enrolment_burst=1, enrolments_per_second=0)) as peer:
        assert [Flare(peer, id).task()["status"] for id in "aba"] == ["OK", "RETRY", "OK"]


def test_a_mistaken_request_is_told_what_is_wrong(peer):
    device = Flare(peer)
    assert device.job("Bear").json["status"] == device.post("/task", job_id="old").json["status"] == "NO_JOB"
    assert "did you mean 'bare'" in device.job("bares").json["message"]
    assert "X-Flare-Device-ID" in complaint(peer.ask("POST", "/job"))
    assert "X-Flare-Device-ID" in complaint(Flare(peer, "x" * 201).job())
    assert "job_name: is required" in complaint(device.post("/job"))
    assert "task_id: is required" in complaint(device.post("/result", job_id=peer.link.id))
    assert "JSON object" in complaint(device.post("/task", b"[]"))
    for body in b"job_id=1", b"\xff", b"[" * 100_000:
        assert "not JSON" in complaint(device.post("/result", body))
    assert "may take" in complaint(device.post("/result", b" " * 300_000))
    assert "lower num_devices" in complaint(Flare(peer, "fleet?100001").selection())
    for platform in "android", "ios":
        assert "training extension" in complaint(device.job(info=f"app_name=demo&platform={platform}"))
    assert peer.admin().json["enrolled"] == 0


def test_a_table_travels_whole_both_ways_and_its_download_is_counted(tmp_path):
    shapes = {"table": (600, 2)}
    bare_bundle(tmp_path / "given.edge", shapes, tables=["table"])
    with serving(tmp_path, nvflare=True, shapes=shapes, devices_per_round=1, rounds=2) as peer:
        flare = Flare(peer)
        assert flare.report(flare.task(), diff(2, shapes))["status"] == "OK"
        assert_version_is(peer, 1, 2)
    [record] = history_in(tmp_path / "run")
    assert 4800 == record["bytes_up"] <= record["bytes_down"] < 5000
