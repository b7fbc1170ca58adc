"""A sweep in words. The terminal and the report share these, so that they never disagree."""

import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

from edge_sdk.credentials import without_credentials
from edge_sdk.sweeping.folder import Trial
from host import figures
from host.rounds.monitor import Criterion

STATES = {"finished": "finished", "stopped": "stopped early", "failed": "failed", "running": "interrupted"}
SOURCES = {"test": "the test data", "devices": "the examples that devices hold back"}


def spelt(value: Any) -> str:
    """Write a value as an override would take it."""
    return without_credentials(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def score_of(trial: Trial, criterion: Criterion | None) -> float | None:
    return (trial.metrics or {}).get(criterion.metric) if criterion else None


def trial_line(trial: Trial, most: int, criterion: Criterion | None) -> str:
    values = ", ".join(f"{key}={spelt(value):.60}" for key, value in trial.values.items())
    outcome = f"{STATES[trial.state]} after {figures.count(trial.rounds, 'round')}"
    if criterion and (score := score_of(trial, criterion)) is not None:
        outcome += f", {criterion.metric} {figures.score(criterion.metric, score)}"
    return f"Trial {trial.number:,}/{most:,} ({values}): {outcome}" + (f": {trial.error:.300}" if trial.error else "")


def tally(states: Iterable[str]) -> str:
    counts = Counter(states)
    parts = ", ".join(f"{counts[state]:,} {words}" for state, words in STATES.items() if counts[state])
    return f"{figures.count(counts.total(), 'trial')}: {parts}"


def how_chosen(metric: str, source: str, mode: str) -> list[str]:
    return [
        f"The best is the finished trial whose last model has the {'highest' if mode == 'max' else 'lowest'} {metric} "
        f"on {SOURCES[source]}.",
        "That data made the choice, so the score is optimistic: judge the model on data that the sweep has not seen.",
    ]
