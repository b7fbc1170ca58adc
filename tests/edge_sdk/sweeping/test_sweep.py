import csv
import json
import math
import signal
import subprocess

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import norm

import edge_sdk
from edge_sdk import bundling
from edge_sdk.emulator.backends.processes import ProcessBackend
from edge_sdk.sweeping import reuse, run
from tests.support.backends import InProcess
from tests.support.commands import COMMAND, call
from tests.support.fleets import MODEL, examples, train_config, write_job
from tests.support.hosting import eventually

pytestmark = pytest.mark.slow

LR = "train.components.trainer.args.lr"
RATES = [0.1, 0.05, 3e38, 0.2, 1e-4, 0.15]


@pytest.fixture
def job(tmp_path):
    return write_job(tmp_path, plugins=[], federation={"rounds": 4})


def sweep(job, out, **keys):
    return edge_sdk.sweep(job, out, **{"progress": False, "backend": InProcess()} | keys)


def outcomes(trials):
    return [trial | {"folder": None} for trial in trials]


def spy(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **keys: calls.append(args) or real(*args, **keys))
    return calls


def assert_repeats(result, plain, **keys):
    """A plain run compiles its own bundle, so this also shows that a trial's is the one that packaging gives."""
    edge_sdk.emulate(result.job, plain, progress=False, backend=InProcess(), **keys)
    for name in "model.safetensors", "bundle.edge":
        assert (plain / name).read_bytes() == (result.folder / f"trials/{result.best['number']:03}" / name).read_bytes()


def test_a_grid_shares_its_work_and_its_best_trial_repeats(job, tmp_path, monkeypatch, capfd):
    watched = (bundling, "bundle_for"), (reuse, "load_data"), (ProcessBackend, "spawn")
    compiled, loaded, spawned = (spy(monkeypatch, *each) for each in watched)
    over = f"{LR}={RATES}", "train.components[0].args.epoch=[2]", "federation.server_optimizer.momentum=[0.1]"
    options = [word for each in over for word in ("--over", each)]
    facts = call(capfd, "sweep", job, "--out", tmp_path / "out", "--set=sweep.metric=loss", "--json", *options).json
    assert (len(compiled), len(loaded), len(spawned)) == (1, 1, 1)

    trials = facts["trials"]
    assert [trial["values"][LR] for trial in trials] == RATES
    assert [(trial["state"], trial["rounds"]) for trial in trials[:5]] == [
        *[("finished", 4)] * 2,
        ("failed", 1),
        ("finished", 4),
        ("stopped", 1),
    ]
    assert "NaN" in trials[2]["error"] and trials[5]["score"]
    assert facts["best"] == min((each for each in trials if each["state"] == "finished"), key=lambda x: x["score"])
    assert facts["chosen_by"] == {"metric": "loss", "source": "test", "mode": "min"} and facts["privacy"] is None
    assert json.loads((tmp_path / "out/sweep.json").read_text()) == facts
    with (tmp_path / "out/trials.csv").open(newline="") as file:
        [best] = [row for row in csv.DictReader(file) if row["best"] == "True"]
    assert (int(best["trial"]), float(best["metrics.loss"])) == (facts["best"]["number"], facts["best"]["score"])
    assert facts["best"]["number"] > 1
    assert_repeats(edge_sdk.SweepResult(**facts | {"folder": tmp_path / "out"}), tmp_path / "plain")


def test_a_search_is_the_same_however_it_is_interrupted(job, tmp_path, monkeypatch):
    keys = {"over": {LR: {"low": 1e-3, "high": 1, "log": True}, "federation.devices_per_round": [2, 3]}}
    whole = sweep(job, tmp_path / "whole", trials=10, **keys)
    assert whole.search == "optuna" and len({trial["values"][LR] for trial in whole.trials}) == 10
    stopped = next(trial for trial in whole.trials if trial["state"] == "stopped")
    # Ctrl-C comes in mid-trial, in a trial's last round, and before the referee has seen a round that it would stop at.
    moments, advanced = [("001", 2), ("002", 4), (f"{stopped['number']:03}", stopped["rounds"])], run._Refereed.advanced

    def interrupting(self, record):
        if (self._run.name, record.version) in moments:
            return signal.raise_signal(signal.SIGINT)
        return advanced(self, record)

    monkeypatch.setattr(run._Refereed, "advanced", interrupting)
    for name, _ in moments:
        part = sweep(job, tmp_path / "parts", trials=9, **keys)
        assert (part.stopped, len(part.trials), part.trials[-1]["state"]) == ("interrupted", int(name), "running")
    assert outcomes(sweep(job, tmp_path / "parts", trials=10, **keys).trials) == outcomes(whole.trials)

    with pytest.raises(edge_sdk.EdgeError, match=r"holds another sweep: federation.rounds was 4 and is now 5"):
        sweep(job, tmp_path / "parts", federation={"rounds": 5}, **keys)
    (tmp_path / "model.py").write_text(MODEL.replace("width=8", "width=9"))
    with pytest.raises(edge_sdk.EdgeError, match="--overwrite"):
        sweep(job, tmp_path / "parts", **keys)
    assert len(sweep(job, tmp_path / "parts", trials=1, overwrite=True, **keys).trials) == 1
    assert sorted(path.name for path in (tmp_path / "parts/trials").iterdir()) == ["001", "001.json"]


@pytest.mark.extended
def test_a_sweep_that_is_killed_goes_on_with_the_same_trials(job, tmp_path):
    keys, out = {"over": {LR: RATES}, "federation": {"rounds": 40}}, tmp_path / "killed"
    command = [*COMMAND, "sweep", job, "--out", out, "--over", f"{LR}={RATES}", "--set", "federation.rounds=40"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        eventually((out / "trials/004/history.jsonl").exists, 240)
        process.kill()
    assert not (out / "sweep.json").exists()
    assert outcomes(sweep(job, out, **keys).trials) == outcomes(sweep(job, tmp_path / "whole", **keys).trials)


def test_a_model_is_compiled_for_each_of_its_args_and_users_text_stays_text(job, tmp_path, monkeypatch):
    compiled, hostile = spy(monkeypatch, bundling, "bundle_for"), "=<script>alert(1)</script>"
    data = {"path": examples([9, 12, 20]), "test_path": examples([50])}
    over = {LR: np.array([0.01, 0.2]), "model.args.activation": ["ReLU", hostile]}
    result = sweep(job, tmp_path / "out", over=over, data=data, name="1e-3", sweep={"metric": "loss"})
    assert [trial["state"] for trial in result.trials] == ["finished", "failed"] * 2
    assert [each.model.args["activation"] for each, *_ in compiled] == ["ReLU", hostile, hostile]
    page = result.report.read_text()
    assert "<script>alert" not in page and "&lt;script&gt;alert" in page and "optimistic" in page
    assert ",'=<script>" in (result.folder / "trials.csv").read_text()
    assert_repeats(result, tmp_path / "plain")


def test_a_live_model_must_be_passed_to_the_best_job_again(job, tmp_path, caplog):
    exec(MODEL, names := {})
    result = sweep(job, tmp_path / "out", over={"model.args.width": [3]}, model=names["build"])
    assert "lacks model.build, which only Python can give" in caplog.text
    assert_repeats(result, tmp_path / "plain", model={"build": names["build"]})


def test_under_privacy_the_trials_compose(job, tmp_path, monkeypatch, caplog):
    compiled = spy(monkeypatch, bundling, "bundle_for")
    keys = {"privacy": {"mode": "central", "max_participations": 4}, "emulator": {"seeded_noise": True}}
    result = sweep(job, tmp_path / "out", over={"privacy.noise_multiplier": [8, 2, 4]}, **keys)
    mu = math.sqrt(4 / 8**2 + 4 / 2**2 + 4 / 4**2)
    epsilon = brentq(lambda e: norm.cdf(mu / 2 - e / mu) - math.exp(e) * norm.cdf(-mu / 2 - e / mu) - 1e-6, 0, 50)
    assert result.privacy["epsilon"] == pytest.approx(epsilon) and len(compiled) == 1
    last = json.loads((tmp_path / "out/trials/002/history.jsonl").read_text().splitlines()[-1])
    assert result.privacy["epsilon_of_one"] == pytest.approx(last["epsilon"])
    assert "choosing among 3 like it" in caplog.text and "it must be public" in result.report.read_text()
    assert_repeats(result, tmp_path / "plain")


@pytest.mark.extended
@pytest.mark.parametrize(
    ("keys", "compilations"),
    [
        ({"emulator": {"engine": "torch"}}, 0),
        ({"data": {"test_path": None}, "evaluation": {"devices": 6}}, 1),
        ({"train": train_config(dp={"epsilon": 1e4}), "emulator": {"seeded_noise": True}}, 1),
        ({"over": {"train.components.sgd.args.param_groups": [[{"params": ["0.*"], "lr": 0.01}]]}}, 2),
    ],
)
def test_other_kinds_of_job_repeat_too(job, tmp_path, monkeypatch, keys, compilations):
    compiled = spy(monkeypatch, bundling, "bundle_for")
    over = keys.get("over", {}) | {LR: [1e-4, 0.2]}
    result = sweep(job, tmp_path / "out", **keys | {"over": over, "sweep": {"metric": "loss"}})
    assert (result.best["number"], len(compiled)) == (2, compilations)
    assert_repeats(result, tmp_path / "plain")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "names no key to search"),
        ("--over federation.round=[1,2]", "unknown key 'round'; did you mean 'rounds'"),
        ("--over federation.rounds=[2,0] --over seed=[1,2]", "federation.rounds=0: federation.rounds: should be"),
        ("--over federation.devices_per_round=[2,7]", "the population is only 6"),
        ("--over train.components.adam.args.lr=[1]", "no item 'adam'"),
        ("--over train.components.trainer.args.epochs=[1]", "'epochs'"),
        ("--over train.components.sgd.args.momentun=[0.5]", "did you mean 'momentum'"),
        ("--over train.components.sgd.args.momentum=[0.5,-1]", "Invalid momentum"),
        ("--over train.components.sgd.args.lr=[0.5,1]", "the trainer's own lr"),
        (f'--over {LR}={{"low":-1.0,"high":1.0}}', "lr=-1.0"),
        ("--over model.args.widht=[4]", "has no argument 'widht'; did you mean 'width'"),
        ("--over seed", "should be KEY=VALUES"),
        ("--over seed=3", "should be a list of values"),
        ("--over seed=[1,1]", "more than once"),
        ('--set sweep.over={"seed..x":[1]}', "is not a key"),
        ('--over seed={"low":2,"high":1}', "two numbers that rise"),
        ('--over seed={"low":1,"high":2} --set sweep.search=grid', "a grid takes lists"),
        ("--over sweep.trials=[1]", "is the same for every trial"),
        ("--over seed=[1] --trials 1001", "less than or equal to 1000"),
        (" ".join(f"--over model.args.a{at}=[1,2]" for at in range(10)), "1,024 trials, and the limit is 1,000"),
        ("--over seed=[1] --set data.test_path=", "has no score to choose a trial by"),
        ("--over seed=[0] --set sweep.metric=acuracy", "sweep.metric: this job does not score 'acuracy'"),
    ],
)
def test_a_mistake_is_refused_before_any_trial(job, tmp_path, capfd, words, message):
    assert message in call(capfd, "sweep", job, "--out", tmp_path / "out", *words.split()).mistake
    assert not (tmp_path / "out").exists()


def test_a_sweep_needs_its_own_folder_and_a_trial_that_ends_well(job, tmp_path):
    with pytest.raises(edge_sdk.EdgeError, match="is not a sweep"):
        sweep(job, tmp_path, over={"seed": [1]}, overwrite=True)
    with pytest.raises(edge_sdk.EdgeError, match=r"no trial .* ended with a score; trial 1 failed: .*Nothing"):
        sweep(job, tmp_path / "out", over={"model.args.activation": ["Nothing"]})
    assert "1 failed" in (tmp_path / "out/report.html").read_text()
