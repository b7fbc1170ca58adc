"""The search, the stopping rule and the cost, on made-up trials."""

import math

import pytest

from device_runtime.privacy.ledger import Ledger
from edge_sdk.job.sweep import StopEarlySettings, SweepSettings
from edge_sdk.sweeping.folder import Trial
from edge_sdk.sweeping.privacy import composed, cost_of, statement
from edge_sdk.sweeping.search import next_values
from edge_sdk.sweeping.stopping import Referee
from host.privacy.planning import PrivacySettings, settle
from host.records import RoundRecord
from host.rounds.monitor import Criterion
from host.settings import Federation

LOSS = Criterion("loss", "test", higher_is_better=False)


def search(loss, **settings):
    trials = []
    while values := next_values(SweepSettings(**settings), 0, trials, LOSS):
        trials.append(Trial(number=len(trials) + 1, values=values, state="finished", metrics={"loss": loss(**values)}))
    return [trial.values for trial in trials]


@pytest.mark.slow
def test_a_search_closes_in_on_a_minimum_and_never_repeats_itself():
    def distance(lr):
        return abs(math.log10(lr) + 2)

    found = [distance(**each) for each in search(distance, over={"lr": {"low": 1e-6, "high": 1, "log": True}})]
    assert len(found) == 20 and min(found) < 0.2 and sum(found[-8:]) < sum(found[:8]) / 1.5
    found = search(lambda a, b: a, over={"a": {"low": 1, "high": 3}, "b": [None, {"c": 1}]})
    assert sorted((each["a"], bool(each["b"])) for each in found) == [(a, b) for a in (1, 2, 3) for b in (False, True)]


@pytest.mark.parametrize(
    ("losses", "earlier", "stops_at"),
    [
        ({2: 2.1}, 3, 2),
        ({2: 2.1}, 2, None),
        ({2: 2.0, 4: 0.4, 6: 9, 8: 9}, 3, None),
        ({2: 1.5, 4: 9}, 3, 4),
        ({2: 0.1, 4: 9}, 3, None),
        ({2: 0.1, 4: None}, 3, 4),
        ({1: 0.1, 2: 2.1}, 3, 2),  # Only an interruption scores round 1.
    ],
)
def test_a_trial_stops_where_its_best_is_worse_than_the_median(losses, earlier, stops_at):
    trials = [Trial(number=1, values={}, checks={0.25: -loss, 0.5: -loss / 2}) for loss in (1, 2, 30)][:earlier]
    referee, stopped = Referee(StopEarlySettings(), LOSS, Federation(rounds=8, evaluate_every=2), trials), []
    for version, loss in losses.items():
        referee.observe([RoundRecord(version=version, updates=1, metrics={"loss": loss} if loss else {})])
        stopped += [version] * referee.has_stopped_it
    assert next(iter(stopped), None) == stops_at


@pytest.mark.parametrize("keys", [{"mode": "local"}, {"mode": "dp_sgd", "sample_rate": 0.1, "steps": 5}])
def test_trials_cost_what_a_devices_ledger_would_be_charged(keys):
    guarantee, ledger = settle(PrivacySettings(noise_multiplier=3, max_participations=4, **keys), 10), Ledger()
    for _ in range(4 * 5):
        ledger = guarantee.charge(ledger)
    private, plain = (cost_of(each, Federation(), has_fleet=False, is_seeded=False) for each in (guarantee, None))
    assert composed([private] * 5)["epsilon"] == pytest.approx(ledger.epsilon(1e-6))
    assert composed([plain]) is None and "no ε covers" in statement(composed([private, plain]), "test")[0]
