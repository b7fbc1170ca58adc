"""Stopping a trial early, by the median rule (Golovin et al., 2017).

A trial is checked at the first scored round at or past each share of its rounds. It stops there if its best score so
far is worse than the median of the earlier trials' at that share. The rule reads only histories, and never a clock.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import median

from edge_sdk.job.sweep import StopEarlySettings
from edge_sdk.sweeping.folder import Trial
from host.records import RoundRecord
from host.rounds.monitor import Criterion
from host.settings import Federation


class Referee:
    """Judges one trial, whose records it is shown in order."""

    def __init__(
        self, settings: StopEarlySettings | None, criterion: Criterion, federation: Federation, earlier: Sequence[Trial]
    ) -> None:
        self._settings, self._criterion, self._federation, self._earlier = settings, criterion, federation, earlier
        self._best = -math.inf
        self.checks: dict[float, float | None] = {}
        self.has_stopped_it = False

    def observe(self, records: Iterable[RoundRecord]) -> None:
        rounds, every = self._federation.rounds, self._federation.evaluate_every
        for record in records if self._settings else ():
            # A run that was interrupted has also scored the round at which it stopped, which must change nothing.
            is_scheduled = record.version % every == 0 and record.version < rounds
            if is_scheduled and not self.has_stopped_it and (scores := self._criterion.scores_in(record)) is not None:
                merit = self._criterion.merit(scores)
                self._best = max(self._best, merit)
                self._check(record.version / rounds, merit if merit == -math.inf else self._best)

    def _check(self, progress: float, merit: float) -> None:
        assert self._settings
        for share in sorted(self._settings.at):
            if share <= progress and share not in self.checks:
                self.checks[share] = merit if math.isfinite(merit) else None
                others = [trial.checks[share] for trial in self._earlier if share in trial.checks]
                if len(others) >= self._settings.min_trials:
                    self.has_stopped_it |= merit < median(-math.inf if each is None else each for each in others)


def rule_in_words(settings: StopEarlySettings) -> str:
    shares = " and ".join(f"{100 * share:g}%" for share in sorted(settings.at))
    return (
        f"A trial is checked after {shares} of its rounds. It is stopped if its best score so far is worse than the "
        f"median of the earlier trials' at that point, once {settings.min_trials:,} of them have come as far."
    )
