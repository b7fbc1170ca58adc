"""Numbers as people read them. The report and the terminal share these, so that they never disagree."""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any


def number(value: float) -> str:
    """Write three significant digits, or all the digits of a whole part below a billion."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def percent(fraction: float) -> str:
    return f"{fraction:.1%}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def versions(numbers: Iterable[int]) -> str:
    """Return version numbers in order, with any three or more in a row as a span, such as `2, 11 to 20`."""
    runs = [[each for _, each in run] for _, run in groupby(enumerate(sorted(numbers)), lambda at: at[1] - at[0])]
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)


def size(in_bytes: float) -> str:
    for scale, unit in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if in_bytes >= scale:
            return f"{number(in_bytes / scale)} {unit}"
    return f"{in_bytes:.0f} B"


def duration(seconds: float) -> str:
    return f"{number(seconds * 1000)} ms" if 0 < seconds < 1 else f"{number(seconds)} s"


def sentence(clause: str) -> str:
    """Give a clause a full stop, and a capital unless it begins with a file's name or a key."""
    is_word = clause.partition(" ")[0].isalpha()
    return (clause[:1].upper() if is_word else clause[:1]) + clause[1:].removesuffix(".") + "."


def scores(metrics: dict[str, float]) -> str:
    """Write scores as in `accuracy 95.6%, loss 0.152`."""
    return ", ".join(f"{name} {score(name, value)}" for name, value in sorted(metrics.items()))


def of_devices(metrics: Mapping[str, Any]) -> list[str]:
    """Write a DeviceMetrics as a line for the pooled scores and then one for each spread."""
    if metrics.get("rounds"):
        lines = [f"{name} {uncertain(name, metrics)}" for name in sorted(metrics["pooled"])]
        told = "with 95% intervals for their noise" if lines else "no score stands out of the noise"
        whose = scored_models(metrics["version"], metrics["rounds"])
        return [f"{whose}, from {count(metrics['devices'], 'update')}: {told}", *lines]
    reasons = {"outliers": "not believed", "empty": "with no examples", "declined": "declined", "failed": "failed"}
    absent = ", ".join(f"{metrics[key]:,} {reason}" for key, reason in reasons.items() if metrics[key])
    heard = f"on {count(metrics['examples'], 'example')} of {count(metrics['devices'], 'device')}"
    pooled = f"{scores(metrics['pooled'])}, {heard}" if metrics["pooled"] else "no scores"
    return [
        f"round {metrics['version']:,}: {pooled}" + (f"; {absent}" if absent else ""),
        *(f"{name}: {_spread(name, each)}" for name, each in sorted(metrics["spread"].items())),
    ]


def scored_models(version: int, rounds: int) -> str:
    """Say which models private scores describe, as in `the models that rounds 18 to 20 began with`."""
    if rounds == 1:
        return f"the model that round {version:,} began with"
    return f"the models that rounds {version - rounds + 1:,} to {version:,} began with"


def uncertain(metric: str, metrics: Mapping[str, Any]) -> str:
    """Write one pooled score of a DeviceMetrics, as in `84.1% (82.9% to 85.2%)` if it has noise."""
    value, bounds = score(metric, metrics["pooled"][metric]), metrics.get("intervals", {}).get(metric)
    return f"{value} ({interval(metric, bounds)})" if bounds else value


def interval(metric: str, bounds: Iterable[float]) -> str:
    return " to ".join(score(metric, bound) for bound in bounds)


def _spread(metric: str, across: Mapping[str, float]) -> str:
    low, median, high = (score(metric, across[key]) for key in ("p10", "p50", "p90"))
    return f"median {median}, and {low} to {high} on the middle 80% of devices"


def score(metric: str, value: float) -> str:
    return percent(value) if is_share(metric) else number(value)


def is_share(metric: str) -> bool:
    return bool(re.fullmatch(r"(token_|sequence_)?accuracy|top_\d+", metric))


def in_order(metrics: Iterable[str]) -> list[str]:
    """Return each metric once: accuracy, loss, and then the rest."""
    return sorted(set(metrics), key=lambda name: (name != "accuracy", name != "loss", name))


def ending(stopped: str, rounds: int, early_stop: Mapping[str, Any] | None = None) -> str:
    done = count(rounds, "round")
    if early_stop:
        since = f"since round {early_stop['improved_at']:,}" if early_stop["improved_at"] else "at all"
        return f"Finished early after {done}: {_whose(early_stop)} had not improved {since}"
    return {
        "finished": f"Finished {done}",
        "privacy_budget": f"Stopped after {done}, since too few devices have any privacy budget left",
        "interrupted": f"Interrupted after {done}",
        "cancelled": f"Cancelled after {done}",
        "failed": f"Failed after {done}",
    }[stopped]


def if_untrained(rounds: int, rollbacks: int | None) -> str:
    """Return the words to follow an ending that would read as a success, though the guard refused every round."""
    return ". The guard refused every round, so the model is as it began" if rollbacks and rollbacks == rounds else ""


def best_of(best: Mapping[str, Any]) -> str:
    return f"round {best['version']:,}, by {_whose(best)}: {scores(best['metrics'])}"


def _whose(score: Mapping[str, Any]) -> str:
    whose = "the test" if score["source"] == "test" else "the devices'"
    return f"{whose} {score['metric']}"
