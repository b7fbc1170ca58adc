import base64
import queue
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import edge_sdk
from device_runtime.bundle.archive import Bundle
from edge_sdk.credentials import without_credentials
from edge_sdk.job import load_job
from edge_sdk.trackers import feeding, mirror
from edge_sdk.trackers.interface import MirroredRun
from host.records import RoundRecord
from tests.support.backends import InProcess
from tests.support.fleets import write_job
from tests.support.hosting import eventually
from tests.support.service import Peer

pytestmark = pytest.mark.slow


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")  # For the reader, in this process.
    monkeypatch.setattr(feeding, "PATIENCE", 200)
    return write_job(tmp_path, plugins=[])


def emulate(job, out, rounds, tracking, **keys):
    keys |= {"federation": {"rounds": rounds}, "tracking": tracking}
    return edge_sdk.emulate(job, out, progress=False, backend=InProcess(), **keys)


def losses(history):
    return [(record["version"], pytest.approx(record["metrics"]["loss"])) for record in history]


def in_tensorboard(folder):
    return [(each.step, each.value) for each in EventAccumulator(str(folder)).Reload().Scalars("test/loss")]


def in_mlflow(uri):
    """The one run of the experiment `job`, and its losses."""
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    [run] = client.search_runs([client.get_experiment_by_name("job").experiment_id])
    return run, sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, "test/loss"))


def test_tensorboard_follows_a_run_through_resumes_and_an_overwrite(job, tmp_path):
    out, model = tmp_path / "run", {"args": {"activation": "ReLU"}}
    emulate(job, out, 2, "tensorboard")
    emulate(job, out, 3, None)
    history = emulate(job, out, 5, ["tensorboard"]).history
    assert in_tensorboard(out / "tensorboard") == losses(history) and len(history) == 5
    again = emulate(job, out, 1, {"tensorboard": True}, model=model, overwrite=True).history
    assert in_tensorboard(out / "tensorboard") == losses(again) != losses(history[:1])


def test_each_trial_of_a_sweep_is_a_run(job, tmp_path):
    keys = {"over": {"federation.rounds": [2, 3]}, "tracking": {"tensorboard": tmp_path / "logs"}}
    result = edge_sdk.sweep(job, tmp_path / "out", progress=False, backend=InProcess(), **keys)
    for trial, folder in zip(result.trials, sorted((tmp_path / "logs").iterdir()), strict=True):
        assert folder.name.startswith(f"out-00{trial['number']}-")
        assert in_tensorboard(folder)[trial["rounds"] - 1 :] == [
            (trial["rounds"], pytest.approx(trial["metrics"]["loss"]))
        ]


def test_a_served_run_is_seen_as_it_goes_and_no_secret_with_it(job, tmp_path, monkeypatch):
    monkeypatch.setattr("host.service.server.DRAIN_SECONDS", 0.1)
    (tmp_path / "model.py").write_text("import torch\ndef build(**_): return torch.nn.Linear(4, 3)")
    run, seen = tmp_path / "run", []

    def has_a_round():
        events = EventAccumulator(str(run / "tensorboard"))
        return (run / "tensorboard").exists() and "test/loss" in events.Reload().Tags()["scalars"]

    def play():
        eventually((run / "join.txt").exists, 120)
        manifest = Bundle(run / "bundle.edge").manifest
        peer = Peer(run, shapes={spec.name: spec.shape for spec in manifest.weights})
        device = peer.enrol(component_types=manifest.component_types)
        peer.send(device, peer.check_in(device).json["task"]["ticket"], 0.01)
        try:
            seen.append(eventually(has_a_round, 60))
        finally:
            peer.send(device, peer.check_in(device).json["task"]["ticket"], 0.01)

    keys = {"model": {"args": {"api_key": "hunter2", "hub": "https://me:hunter2@127.0.0.1/m?sig=hunter2"}}}
    with ThreadPoolExecutor(1) as thread:
        thread.submit(play)
        federation = {"rounds": 2, "devices_per_round": 1}
        result = edge_sdk.serve(job, run, progress=False, tracking="tensorboard", federation=federation, **keys)
    assert seen and in_tensorboard(run / "tensorboard") == losses(result.history)
    written = b"".join(path.read_bytes() for path in (run / "tensorboard").iterdir())
    token = (run / "join.txt").read_text().partition("#")[2].partition(".")[0]
    assert b"model.args.hub" in written and b"hunter2" not in written and token.encode() not in written


def test_mlflow_gets_each_step_once_though_its_answers_are_lost(job, tmp_path, monkeypatch):
    from edge_sdk.trackers.mlflow import MLflowSink

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")  # A database takes seconds to make.
    uri, faults = (tmp_path / "store").as_uri(), []
    run = MirroredRun(str(tmp_path), "1f", "run", "job", {}, {"uri": uri, "experiment": None}, "finished")

    class Unlucky(MLflowSink):
        def write(self, points):
            super().write(points)
            raise TimeoutError("no answer")

    for rounds, sink in (2, Unlucky), (4, MLflowSink):
        history = [
            RoundRecord(version=at + 1, updates=1, metrics={"loss": at}, stats={"../é\n": 1}) for at in range(rounds)
        ]
        (tmp_path / "history.jsonl").write_text("".join(f"{each.model_dump_json()}\n" for each in history) + '{"vers')
        inbox = queue.SimpleQueue()
        inbox.put(run._replace(keys={"rounds": str(rounds)}))
        inbox.put(None)
        assert mirror.follow(inbox, sink, faults.append) == (sink is MLflowSink)
    found, points = in_mlflow(uri)
    assert points == [(1, 0), (2, 1), (3, 2), (4, 3)] and faults == ["TimeoutError: no answer"]
    assert (found.info.status, found.data.params, found.data.tags["rounds"]) == ("FINISHED", {"rounds": "2"}, "4")


@pytest.mark.extended
def test_mlflow_catches_up_after_a_refusal_that_shows_no_password(job, tmp_path, caplog, capfd):
    heard = []

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(base64.b64decode(self.headers["Authorization"].split()[1]))
            self.send_error(401, explain=heard[-1].decode())

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        emulate(job, tmp_path / "run", 2, {"mlflow": f"http://me:hunter2@127.0.0.1:{server.server_port}"})
        server.shutdown()
    assert heard[0] == b"me:hunter2" and caplog.text.count("tracking.mlflow failed, and the run goes on") == 1
    assert "hunter2" not in caplog.text + "".join(capfd.readouterr()) and "may lack some rounds" in caplog.text

    uri = f"sqlite:///{tmp_path}/mlflow.db"
    emulate(job, tmp_path / "run", 2, {"mlflow": uri})
    history = emulate(job, tmp_path / "run", 3, {"mlflow": {"uri": uri}}).history
    run, points = in_mlflow(uri)
    assert points == losses(history) and run.data.params["train.components.trainer.args.lr"] == "0.1"


def test_a_tracker_that_never_answers_changes_nothing(job, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(feeding, "PATIENCE", 0)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "false")
    started, popen = [], subprocess.Popen
    with socket.create_server(("127.0.0.1", 0)) as silent, monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", lambda *args, **keys: started.append(keys) or popen(*args, **keys))
        result = emulate(job, tmp_path / "run", 3, {"mlflow": f"http://127.0.0.1:{silent.getsockname()[1]}"})
    assert result.metrics == emulate(job, tmp_path / "plain", 3, None).metrics and "may lack" in caplog.text
    assert started[0]["env"]["MLFLOW_DISABLE_TELEMETRY"] == "true"


def test_a_mistake_is_refused_before_the_run(job, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(edge_sdk.EdgeError, match=r'tracking.mlflow: mlflow is not installed; .*"\.\[mlflow\]"'):
        emulate(job, tmp_path / "run", 1, "mlflow")
    with pytest.raises(edge_sdk.EdgeError, match="did you mean 'mlflow'") as raised:
        load_job(job, {}, ["tracking.mlflo=https://me:hunter2@127.0.0.1"])
    assert "hunter2" not in str(raised.value) and not (tmp_path / "run").exists()
    for address in "x://a:b@hunter2@c", "http://127.0.0.1:1/join/j#hunter2.0", "http://me:hunter2":
        assert "hunter2" not in without_credentials(f"at {address!r}")
    assert without_credentials(plain := "http://127.0.0.1:5000/a, http://[::1]:5000 and sqlite:///a.db") == plain
