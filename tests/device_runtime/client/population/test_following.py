"""A device that joins once, and goes from job to job."""

import json
import signal
from datetime import timedelta

import numpy as np
import pytest
import torch

from device_runtime import Device, EdgeError, ExampleStore, PrivacyPolicy
from device_runtime.bundle.archive import Bundle
from device_runtime.client import follower
from device_runtime.privacy.accounting import epsilon_for
from tests.support.commands import spawn
from tests.support.fleets import MODEL, examples, history_in, model_in
from tests.support.following import edit_listings, finish, memory_in, running, step_until
from tests.support.hosting import DEVICE, eventually
from tests.support.relays import Reply

pytestmark = pytest.mark.slow
MINE = examples([20])
COLUMNS = dict(zip("abcdef", np.random.default_rng(1).normal(size=(6, 20)).astype("float32").tolist(), strict=True))


def assert_as_pytorch(folder, columns, lr, rounds):
    exec(MODEL, names := {})
    model, y = names["build"](), torch.from_numpy(MINE["y"])
    x = torch.tensor([COLUMNS[column] for column in columns]).T
    model.load_state_dict(
        {name: torch.tensor(w) for name, w in Bundle(folder / "bundle.edge").starting_weights.items()}
    )
    for _ in range(rounds):
        optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
        for rows in zip(x.split(8), y.split(8), strict=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(rows[0]), rows[1]).backward()
            optimizer.step()
    for name, expected in model.state_dict().items():
        np.testing.assert_allclose(model_in(folder)[name], expected, atol=1e-4)


def rows():
    return [{name: COLUMNS[name][row] for name in COLUMNS} | {"y": int(y)} for row, y in enumerate(MINE["y"])]


def test_the_command_trains_job_after_job_as_pytorch_does_through_kills(app, relay, state, tmp_path):
    lines = [list(rows()[0]), *(row.values() for row in rows())]
    (table := tmp_path / "mine.csv").write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    first = app.submit("plain", rounds=3)
    for kind, count in ("blob", 1), ("upload", 1):  # It dies holding a task, and then with its answer unacknowledged.
        relay.spoil(
            kind, *[relay.forward] * count, lambda it: Reply(200, relay.forward(it).body, cut_at=1, stalls=True)
        )
        with running(relay.link, table, state):
            assert relay.stalled.wait(60)
        relay.stalled.clear()
    with running(relay.link, table, state) as process:
        app.host.ended(first)
        second = app.submit("slower", rounds=2)
        app.host.ended(second)
        eventually(lambda: not any(job["welcome"] for job in memory_in(state)["jobs"].values()))
        process.send_signal(signal.SIGTERM)
        out, err = process.communicate(timeout=30)
    assert (process.returncode, json.loads(out)["stopped"]) == (130, "aborted")
    assert f"Job {second}: Version 1: done" in err and app.parts.token not in err and "warning" not in err
    assert memory_in(state)["device"]["ledger"]["unprotected"] == 5
    assert_as_pytorch(app.folder_of(first), "abcd", 0.1, 3)
    assert_as_pytorch(app.folder_of(second), "dcfe", 0.02, 2)


def test_two_jobs_at_once_take_turns_and_read_their_own_columns_of_a_store(app, relay, device_at, tmp_path):
    store = ExampleStore(tmp_path / "examples.db", max_age=timedelta(days=1))
    for row in rows():
        store.add(row)
    jobs, device = [app.submit("plain", rounds=4), app.submit("slower", rounds=4)], device_at(relay.link, store)
    for job in jobs:
        finish(app, job, device)
    order = [request.path.split("/")[3] for request in relay.seen("upload")]
    assert all(abs(order[:n].count(jobs[0]) - order[:n].count(jobs[1])) <= 1 for n in range(9)), order
    assert_as_pytorch(app.folder_of(jobs[0]), "abcd", 0.1, 4)
    assert_as_pytorch(app.folder_of(jobs[1]), "dcfe", 0.02, 4)


@pytest.mark.parametrize("limit", ["floor", "policy"])
def test_the_stricter_of_floor_and_policy_limits_one_ledger_for_all_jobs(found, device_at, state, limit):
    def limited(who):  # With a noise multiplier of 2, each update has a mu of 1.
        return epsilon_for((3.5 if who == limit else 50) ** 0.5, 1e-6)

    app = found(floor={"epsilon": limited("floor")})
    jobs = [app.submit("local", rounds=3) for _ in range(2)]
    device = device_at(app.link, privacy=PrivacyPolicy(epsilon=limited("policy")))
    step_until(
        lambda: state.exists() and sum(job["session"][2] for job in memory_in(state)["jobs"].values()) == 5, device
    )
    assert {device.step().status for _ in range(5)} == {"waiting"}
    assert memory_in(state)["device"]["ledger"] == {"releases": 3, "mu_squared": pytest.approx(3)}
    assert sorted(app.host.job(job).json["version"] for job in jobs) == [1, 2]


def test_a_later_job_and_the_model_cost_no_second_download_of_frozen_weights(app, relay, device_at):
    finish(app, app.submit("wide"), device_at(relay.link))
    frozen = Bundle(app.folder_of(job := app.submit("wide_quicker")) / "bundle.edge").manifest.files[
        "frozen.safetensors"
    ]
    finish(app, job, device := device_at(relay.link))
    app.host.job(job, "promote", {"version": 1})
    assert device.promoted_model().job == job
    assert sum(request.path.endswith(frozen) for request in relay.seen("blob")) == 1


def test_a_secure_sum_opens_and_one_that_cannot_gather_stops_no_other_job(app, data, tmp_path, monkeypatch):
    monkeypatch.setattr(follower, "HOLD_SECONDS", 0.2)
    secure, devices = app.submit("secure", devices=3), [Device(app.link, data, tmp_path / name) for name in "abc"]
    with devices[0], devices[1], devices[2]:
        step_until(lambda: any((tmp_path / "a/outbox").glob("*")), devices[0])
        finish(app, app.submit("plain", rounds=2), devices[0])
        finish(app, secure, *devices)
    assert history_in(app.folder_of(secure))[-1]["updates"] == 3


def test_jobs_in_every_mode_of_privacy_charge_one_ledger(app, device_at, state):
    device = device_at(app.link)
    for name in "dp_sgd", "central", "ftrl", "local":
        finish(app, app.submit(name), device)
    ledger = memory_in(state)["device"]["ledger"]
    assert ledger.keys() == {"releases", "mu_squared", "central_mu_squared", "steps"} and ledger["releases"] == 4


def test_it_evaluates_when_asked(app, device_at):
    finish(app, job := app.submit("scored", rounds=2), device_at(app.link))
    assert history_in(app.folder_of(job))[-1]["device_metrics"]["devices"] == 1


def test_jobs_that_do_not_fit_are_passed_over_until_they_do(app, device_at, tmp_path, caplog):
    (table := tmp_path / "mine.csv").write_text("a,b,c,d,y\n1,2,3,4,0\n2,1,3,4,1\n")
    paid, unfit, attributes = app.submit("paid"), app.submit("slower"), {"plan": "free"}
    finish(app, app.submit("plain", rounds=3), device := device_at(app.link, table, attributes=lambda: attributes))
    assert f"job {paid}: " in device.why_idle and f"job {unfit}: {table}" in device.why_idle
    assert [sum(job in message for message in caplog.messages) for job in (paid, unfit)] == [1, 1]
    attributes["plan"] = "paid"
    table.write_text("c,d,e,f,a,b,y\n1,2,3,4,5,6,0\n2,1,3,4,5,6,1\n")
    finish(app, paid, device)
    finish(app, unfit, device)


def test_an_ended_job_can_be_personalised_until_the_store_is_cleared(app, device_at, state, tmp_path):
    store = ExampleStore(tmp_path / "examples.db")
    for row in rows():
        store.add(row)
    device = device_at(app.link, store, keep_model=True)
    for job in (jobs := [app.submit("personal", rounds=2), app.submit("plain")]):
        finish(app, job, device)
    device.step()
    start, last = Bundle(app.folder_of(jobs[0]) / "bundle.edge").local, model_in(app.folder_of(jobs[0]))
    personal = device.personalize(0, job=jobs[0])
    assert personal.version == 2 and np.array_equal(personal.weights["3.weight"], last["3.weight"])
    assert not np.array_equal(personal.weights["3.bias"], start["3.bias"])
    store.clear()
    device.step()
    assert np.array_equal(device.personalize(0, job=jobs[0]).weights["3.bias"], start["3.bias"])
    assert not any((state / "kept").iterdir())


def test_a_job_stays_loaded_after_a_file_has_taken_the_place_of_a_store(app, relay, device_at, tmp_path):
    (store := ExampleStore(tmp_path / "examples.db")).add(rows()[0])
    job = app.submit("plain", rounds=4)
    step_until(lambda: relay.seen("upload"), device_at(relay.link, store))
    finish(app, job, device_at(relay.link))
    assert sum(job in request.path for request in relay.seen("enrol")) == 2


def test_a_forgotten_job_that_is_revived_takes_the_device_back(app, device_at, state, monkeypatch):
    monkeypatch.setattr(follower, "ENDED_JOBS_COUNTED", 1)
    monkeypatch.setattr(follower, "ENDED_JOBS_PERSONAL", 1)
    jobs = []
    for name in "wide", "plain", "slower":
        jobs.append(app.submit(name, rounds=2))
        finish(app, jobs[-1], device := device_at(app.link, {"x": MINE["x"], "y": MINE["y"]}))
    device.step()
    assert [key.rpartition("/")[2] for key in memory_in(state)["jobs"]] == jobs[-1:]
    assert len([path for path in (state / "blobs").iterdir() if not path.suffix]) <= 3 + 1
    assert app.host.job(jobs[0], "settings", {"rounds": 3}).status == 200
    finish(app, jobs[0], device)
    assert app.host.job(jobs[0]).json["version"] == 3


def test_an_answer_to_a_job_that_is_over_is_dropped(app, relay, device_at, state):
    job, device = app.submit("plain"), device_at(relay.link)
    over = {"code": "job_over", "fault": "nobody", "message": "it has ended"}
    relay.spoil("upload", *[lambda _: None] * 2, lambda _: Reply(410, json.dumps(over).encode()))
    step_until(lambda: relay.seen("upload"), device)
    assert any((state / "outbox").iterdir())
    edit_listings(relay, lambda listing: listing.update(jobs=[]))
    step_until(lambda: not any((state / "outbox").iterdir()), device)
    assert len(relay.seen("upload")) == 3 and app.host.job(job).json["version"] == 0


def test_a_job_that_is_too_large_is_skipped_and_its_operator_hears_why(app, relay, device_at):
    large, device = app.submit("large"), device_at(relay.link, max_disk="1MB")
    finish(app, app.submit("plain"), device)
    assert "MB of disk, and this device is allowed 1 MB" in device.why_idle
    assert [request.kind for request in relay.requests if large in request.path][:3] == ["enrol", "blob", "stand-by"]
    assert max(relay.downloads) < 100_000
    status = app.host.job(large).json
    assert status["standing_by"] == {"too_little_disk": 1} and "no room on its disk" in status["hindrance"]["reason"]


def test_a_job_that_was_skipped_is_tried_again_with_the_answer_that_it_kept(app, relay, device_at, monkeypatch):
    monkeypatch.setattr(follower, "UNFIT_SECONDS", 0.2)
    job, device = app.submit("plain"), device_at(relay.link)
    relay.spoil("upload", lambda _: Reply(413, b"<html>Too large</html>"))
    step_until(lambda: device.why_idle, device)
    finish(app, job, device)
    refused, accepted = relay.seen("upload")
    assert refused.body == accepted.body


def test_a_host_that_is_away_or_behind_a_refusing_proxy_is_waited_for(app, relay, device_at):
    relay.fault, device = lambda _: Reply(403, b"<html>Closed</html>"), device_at(relay.link)
    assert {device.step().status for _ in range(30)} == {"away"}
    relay.fault = relay.forward
    finish(app, app.submit("plain"), device)


@pytest.mark.parametrize(("name", "keeps_id"), [("plain", False), ("central", True)])
def test_leaving_erases_all_but_the_privacy_spent(app, device_at, state, name, keeps_id):
    job, device = app.submit(name, rounds=5), device_at(app.link)
    app.host.job(job, "promote", {"version": 0})
    step_until(lambda: app.host.job(job).json["version"], device)
    ledger = memory_in(state)["device"]
    assert device.promoted_model() and device.leave() == (True, keeps_id)
    assert [each["state"] for each in app.ask("GET", "/devices").json["devices"]] == ["left"]
    assert memory_in(state)["device"] == ledger and device.promoted_model(refresh=False) is None
    left = {path.name for path in state.rglob("*") if path.is_file() and path.suffix != ".lock"}
    assert left == {"state.json", "place.json", *["member.json"] * keeps_id}
    step_until(lambda: app.host.job(job).json["version"] == 2, device)
    assert len(app.ask("GET", "/devices").json["devices"]) == 2 - keeps_id


def test_a_revoked_device_stops(app, device_at):
    (device := device_at(app.link)).step()
    [member] = app.ask("GET", "/devices").json["devices"]
    app.ask("POST", f"/devices/{member['id']}/revoke")
    with pytest.raises(EdgeError, match="revoked this device"):
        device.run()


def test_mistakes_need_no_job(app, state, tmp_path):
    typo = spawn("run", app.link, "--data", tmp_path / "typo.npz", "--state", state, command=DEVICE)
    assert "typo.npz does not exist" in typo.mistake
    with pytest.raises(EdgeError, match="cannot train"):
        Device(app.link, None, state).run()
    assert not state.exists()
