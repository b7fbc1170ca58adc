"""A run with no driver: a model of one weight, devices that are names, and a clock that stands still."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from device_runtime.metrics.scorecard import Scorecard
from device_runtime.privacy.accounting import epsilon_for
from device_runtime.privacy.central import CentralDP
from device_runtime.privacy.ftrl import DPFTRL
from device_runtime.privacy.local import LocalDP
from device_runtime.protocol.messages import Report
from device_runtime.randomness import SeededRandomness
from device_runtime.specs import Label, Weight
from host.aggregation.server_update import Diverged, ServerUpdate
from host.rounds.evaluation import Scoring
from host.rounds.monitor import KeepsCollapsing, Rules
from host.rounds.run import RunSettings, RunSnapshot, RunState, summarise
from host.settings import EvaluationSettings, Federation

WEIGHTS = [Weight(name="w", shape=(1,), dtype="float32", kind="shared")]
MANIFEST = SimpleNamespace(weights=WEIGHTS, uploads=WEIGHTS)
SCORECARD = Scorecard(Label(name="y", shape=(), dtype="float32", kind="value"))
TERMS = {"clip_norm": 1, "noise_multiplier": 2, "max_participations": 5}
CENTRAL, LOCAL, FTRL = CentralDP(**TERMS), LocalDP(**TERMS), DPFTRL(**TERMS)


def settings_of(guarantee=None, evaluators=None, **keys):
    federation = Federation(**{"rounds": 5, "devices_per_round": 1} | keys)
    rules = Rules.of(federation, SCORECARD, has_test=True, asks_devices=bool(evaluators))
    server_update = ServerUpdate.of(federation, MANIFEST, guarantee)
    return RunSettings(federation, EvaluationSettings(devices=evaluators), guarantee, 0.1, server_update, rules)


def start(settings, **saved):
    return RunState(settings, RunSnapshot(**{"weights": {"w": np.float32([0])}} | saved), secret=b"job")


def score(weights):
    """The best weight is 3."""
    return {"loss": 1 + abs(float(weights["w"][0]) - 3)}


def play(run, **updates):
    """One round, in which each device that is named sends its change of the weight, or that and its examples."""
    total = run.accumulator.init()
    for device, update in updates.items():
        change, examples = update if isinstance(update, tuple) else (update, 1)
        report = Report(ticket=run.coordinator.check_in(device, 0).ticket, outcome="done", examples=examples)
        run.coordinator.receive(device, report, 0)
        total = run.accumulator.add(total, {"w": np.float32([change])}, examples)
    record = run.close_round(0)
    record = run.advance(record, run.server_step(total, SeededRandomness(run.version), score))
    run.monitor.observe(record := record.replace(metrics=score(run.weights)))
    return record


def test_a_round_is_fedavg_and_the_last_one_finishes_the_run():
    run = start(settings_of(rounds=2, devices_per_round=2))
    record = play(run, a=(1, 30), b=(5, 10))
    assert run.weights["w"] == (30 * 1 + 10 * 5) / 40
    assert (record.version, record.updates, record.examples, run.ending, run.epsilon) == (1, 2, 40, None, None)
    play(run, a=1, b=1)
    assert (run.version, run.weights["w"], run.ending) == (2, 3, "finished")


def test_a_round_that_is_not_ready_cannot_close():
    with pytest.raises(RuntimeError, match="cannot close with 1 updates"):
        play(start(settings_of(devices_per_round=2)), a=1)


def test_an_outlier_is_left_out_of_the_step_and_of_the_examples():
    run = start(settings_of(devices_per_round=3))
    record = play(run, a=(1, 10), b=(1, 10), c=(1e6, 7))
    assert (run.weights["w"], record.updates, record.outliers, record.examples) == (1, 3, 1, 20)


def test_a_stalled_score_ends_the_run_and_a_restored_run_agrees():
    settings = settings_of(early_stopping={"patience": 2})
    run = start(settings)
    history = [play(run, a=change) for change in (3, 1)]
    assert run.ending is None
    history.append(play(run, a=1))
    restored = start(settings, weights=run.weights, history=history, coordinator=run.coordinator.snapshot())
    assert (run.ending, restored.ending) == ("finished", "finished")

    summary = summarise(settings.rules, None, history, {1, 3}, metrics=None, epsilon=None, stopped=run.ending)
    assert (summary.rounds, summary.best.version, summary.early_stop.version, summary.privacy) == (3, 1, 3, None)


def test_the_guard_undoes_a_step_and_its_momentum_until_its_patience_ends():
    run = start(
        settings_of(guard={"patience": 2}, server_optimizer={"momentum": 0.5}, aggregator={"keep_outliers": True})
    )
    play(run, a=3)
    state = run.server_state
    record = play(run, a=100)
    assert (run.version, run.weights["w"], record.collapse.metrics) == (2, 3, {"loss": 1 + 100 + 0.5 * 3})
    np.testing.assert_equal(run.server_state, state)
    run.monitor.raise_if_collapsing()
    play(run, a=100)
    with pytest.raises(KeepsCollapsing, match="of round 1, is saved"):
        run.monitor.raise_if_collapsing()


def test_only_a_guard_survives_a_step_that_is_not_finite():
    with pytest.raises(Diverged):
        play(start(settings_of(server_optimizer={"lr": 1e30})), a=1e30)
    run = start(settings_of(server_optimizer={"lr": 1e30}, guard=True))
    assert (play(run, a=1e30).collapse.reason, run.weights["w"]) == ("its weights were not finite", 0)


def test_under_the_hosts_noise_epsilon_is_that_of_the_device_with_the_most_updates():
    run = start(settings_of(CENTRAL))
    spent = [play(run, **{device: 0}).epsilon for device in "aba"]
    assert spent == [epsilon_for(math.sqrt(updates) / 2, 1e-6) for updates in (1, 1, 2)]


def test_under_devices_noise_epsilon_follows_their_ledgers_or_else_their_tasks():
    run = start(settings_of(LOCAL), ledger_epsilon=1.5)
    run.budget.note_ledgers(SimpleNamespace(epsilon=lambda delta, spent=spent: spent) for spent in (1.0, 2.5))
    assert run.epsilon == 2.5

    run = start(settings_of(LOCAL))
    for tasks in (1, 1, 1, -1):
        run.budget.charge("a", tasks, 1)
    assert run.epsilon == epsilon_for(2 * math.sqrt(2) / 2, 1e-6)


def test_a_budget_ends_the_run_before_the_round_that_it_cannot_pay_for():
    run = start(settings_of(FTRL.replace(epsilon=FTRL.epsilon_after(2, 2))))
    endings = [(play(run, a=0), run.ending)[1] for _ in range(2)]
    assert endings == [None, "privacy_budget"]
    assert start(settings_of(CENTRAL), is_exhausted=True).ending == "privacy_budget"


def test_a_run_that_falls_back_makes_a_version_and_releases_nothing():
    run = start(settings_of(FTRL))
    spent = play(run, a=0).epsilon
    run.coordinator.check_in("b", 0)
    run.withdraw({1}, "version 1 was lost")
    record = run.fall_back(0)
    assert (record.version, record.restored_from, record.updates, record.late) == (2, 0, 0, 1)
    assert (record.epsilon, record.damage) == (spent, "version 1 was lost")


def test_the_versions_kept_are_those_in_use_the_best_and_the_newest():
    run = start(settings_of(evaluators=1, rounds=9, mode="async", concurrency=2))
    run.coordinator.check_in("slow", 0)  # It trains on version 0 throughout.
    for change in (1, 2, 1, 1):  # Version 2 is the best.
        play(run, a=change) if run.version % 2 else play(run, b=change)
    run.schedule_evaluation(0)  # Devices score version 4.
    for device in "cde":
        play(run, **{device: 1})
    versions = dict.fromkeys(range(8))
    assert set(run.versions_to_keep(versions)) == {0, 2, 4, 7}
    assert set(run.versions_to_keep(versions, newest=2, also={1})) == {0, 1, 2, 4, 6, 7}


def test_the_evaluators_are_the_first_to_turn_up_that_have_not_retired():
    run = start(settings_of(evaluators=2, evaluate_every=2), retired={"gone"})
    for _ in range(2):
        assert run.assign_evaluation("a") is None, "no version is due an evaluation yet"
        play(run, a=1)
        run.schedule_evaluation(0)
    assert [bool(run.assign_evaluation(device)) for device in ("gone", "a", "a", "b", "c")] == [0, 1, 0, 1, 0]
    run.evaluations.receive("a", Scoring("declined"))
    assert run.assign_evaluation("c").version == 2, "a device without a score gives up its place"


@pytest.mark.parametrize(("keys", "ending"), [({"rounds": 1}, "finished"), ({}, "privacy_budget")])
def test_only_a_run_that_has_finished_has_its_last_version_scored_off_schedule(keys, ending):
    guarantee = FTRL.replace(epsilon=FTRL.epsilon_after(1, 1))
    run = start(settings_of(guarantee, evaluators=1, evaluate_every=9, **keys))
    play(run, a=1)
    run.schedule_evaluation(0)
    assert (run.ending, bool(run.assign_evaluation("b"))) == (ending, ending == "finished")
