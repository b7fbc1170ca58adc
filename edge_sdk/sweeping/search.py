"""The values of the next trial, which follow from the job's seed and the trials so far."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from typing import Any

from device_runtime.randomness import SeededRandomness
from edge_sdk.job.sweep import Range, SweepSettings
from edge_sdk.sweeping.folder import Trial
from host.rounds.monitor import Criterion

Values = dict[str, Any]

_RANDOM_TRIALS = 8
"""How many trials Optuna draws at random, before it goes by their scores."""
_DRAWS = 200
"""How many times it may draw values that have been tried, before the search is taken to be complete."""


def combinations(choices: Mapping[str, Sequence[Any]]) -> Iterator[Values]:
    """Yield a grid's trials. The last key changes fastest."""
    return (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))


def corners(settings: SweepSettings) -> dict[str, Sequence[Any]]:
    """Return each key's listed values, or the ends of its range."""
    return {key: [each.low, each.high] if isinstance(each, Range) else each for key, each in settings.over.items()}


def next_values(
    settings: SweepSettings, seed: int, trials: Sequence[Trial], criterion: Criterion | None
) -> Values | None:
    """Return the values that come after these `trials`, or None if the search is over."""
    if len(trials) >= settings.most_trials:
        return None
    if settings.is_grid:
        return next(islice(combinations(corners(settings)), len(trials), None))
    tried = [trial.values for trial in trials]
    drawn = islice(_suggestions(settings.over, seed, trials, criterion), _DRAWS)
    return next((values for values in drawn if values not in tried), None)


def _suggestions(
    over: Mapping[str, list[Any] | Range], seed: int, trials: Sequence[Trial], criterion: Criterion | None
) -> Iterator[Values]:
    """Yield the choice of Optuna's TPE sampler, and then random draws, in case that choice has been tried.

    The study is rebuilt from the trials each time, so there is no state of Optuna's to store or to lose.
    """
    import optuna

    space = {key: _distribution(values) for key, values in over.items()}
    own_seed = int(SeededRandomness(seed, len(trials)).generator("sweep").integers(2**31))
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        sampler = optuna.samplers.TPESampler(seed=own_seed, n_startup_trials=_RANDOM_TRIALS)
        study = optuna.create_study(direction="maximize", sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)
    for trial in trials:
        params = {
            key: value if isinstance(given := over[key], Range) else given.index(value)
            for key, value in trial.values.items()
        }
        if criterion and trial.state == "finished":
            outcome: dict[str, Any] = {"value": criterion.merit(trial.metrics or {})}
        else:  # Optuna ranks a pruned trial by how far it came, so it also learns to avoid those that fail.
            merits = [merit for merit in trial.checks.values() if merit is not None]
            outcome = {"state": optuna.trial.TrialState.PRUNED, "intermediate_values": dict(enumerate(merits))}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=space, **outcome))
    at_random = optuna.samplers.RandomSampler(own_seed)
    while True:
        yield {key: _value_of(over[key], drawn) for key, drawn in study.ask(space).params.items()}
        study.sampler = at_random


def _distribution(values: list[Any] | Range) -> Any:
    from optuna import distributions

    if not isinstance(values, Range):
        return distributions.CategoricalDistribution(range(len(values)))
    if values.is_whole:
        return distributions.IntDistribution(int(values.low), int(values.high), values.log)
    return distributions.FloatDistribution(values.low, values.high, values.log)


def _value_of(values: list[Any] | Range, drawn: Any) -> Any:
    """Return what a draw stands for. A fraction keeps the digits that tell it apart, so that people can copy it."""
    if not isinstance(values, Range):
        return values[drawn]
    if values.is_whole:
        return drawn
    near = (float(f"{drawn:.{digits}g}") for digits in range(4, 18))
    return next(
        each
        for each in near
        if values.low <= each <= values.high and abs(each - drawn) <= (values.high - values.low) / 1000
    )
