"""The rules that act on a run's scores: the best version, early stopping, and the guard against a collapse.

A `Monitor` knows only what the history says. So it is never saved, and a resumed run decides as an unbroken one would.
The guard judges every version before any device sees it, so the last good model is always the one before.

The guard goes only by the host's test data. Devices' scores come after a version is out, and would give a lying device
a veto. Its decision reads only the noised model and the host's own data, so it costs no privacy.
"""

import logging
import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from device_runtime.errors import ConfigError, suggest
from device_runtime.metrics.scorecard import LOSS, Scorecard
from host import figures
from host.aggregation.server_update import Diverged
from host.records import Best, Collapse, EarlyStop, RoundRecord
from host.settings import EarlyStoppingSettings, Federation, GuardSettings, Mode, ScoreSource

logger = logging.getLogger(__name__)

Scores = Mapping[str, float]

_DEFAULT_TOLERANCE = 0.2
NEEDS = {
    "test": "test data; add data.test_path or data.test_fraction",
    "devices": "the devices' scores; add evaluation.devices",
}


class KeepsCollapsing(Diverged):
    """The guard has refused as many rounds in a row as its patience allows."""


class Criterion(NamedTuple):
    """The score that a rule goes by."""

    metric: str
    source: ScoreSource
    higher_is_better: bool

    @classmethod
    def of(cls, scorecard: Scorecard, section: str, metric: str, source: ScoreSource, mode: Mode | None) -> Self:
        """Return the criterion that a `section` of a job asks for, or raise ConfigError."""
        if metric not in scorecard.sizes:
            raise ConfigError(
                f"{section}.metric: this job does not score {metric!r:.60}; "
                f"{suggest(metric, scorecard.sizes)} (or list it in evaluation.metrics)"
            )
        known = scorecard.higher_is_better(metric)
        if known is None and mode is None:
            raise ConfigError(
                f"{section}.mode: is required, since nothing says whether the objective's {metric!r:.60} "
                "is better low or high; add mode: min, or mode: max"
            )
        if mode and known == (mode == "min"):
            raise ConfigError(
                f"{section}.mode: is {mode}, but {metric} is better {'high' if known else 'low'}; remove it"
            )
        return cls(metric, source, bool(known) or mode == "max")

    @property
    def mode(self) -> Mode:
        return "max" if self.higher_is_better else "min"

    def scores_in(self, record: RoundRecord) -> dict[str, float] | None:
        """Return the source's scores of the record's version, or None if it has not scored that version."""
        if self.source == "test":
            return record.metrics
        return record.device_metrics.scores if record.device_metrics else None

    def merit(self, scores: Scores) -> float:
        """Return the score, signed so that more is better. One that was left out as not finite is the worst of all."""
        if self.metric not in scores:
            return -math.inf
        return scores[self.metric] if self.higher_is_better else -scores[self.metric]


@dataclass(frozen=True)
class Rules:
    """The criterion of each rule that a job has, once its metrics and its sources of scores are known."""

    federation: Federation = field(default_factory=Federation)
    best: Criterion | None = None
    guard: tuple[Criterion, ...] = ()
    stopping: Criterion | None = None
    has_test: bool = False
    test_changes: tuple[int, ...] = ()
    """The versions at which the test data changed, in order."""

    @classmethod
    def of(
        cls,
        federation: Federation,
        scorecard: Scorecard,
        *,
        has_test: bool,
        asks_devices: bool,
        is_personal: bool = False,
    ) -> Self:
        """Choose the criteria. Raise ConfigError for a rule that could never have its score."""
        sources: list[ScoreSource] = ["test"] if has_test else []
        sources += ["devices"] if asks_devices else []
        if is_personal:  # Only a device has the whole of its model.
            sources.reverse()
        usual = "accuracy" if "accuracy" in scorecard.sizes else LOSS

        def criterion(key: str, metric: str, source: ScoreSource, mode: Mode | None = None) -> Criterion:
            return Criterion.of(scorecard, f"federation.{key}", metric, source, mode)

        guard: tuple[Criterion, ...] = ()
        stopping = None
        if guarding := federation.guard:
            # A model whose weights have blown up may keep its accuracy for a while, but not its loss.
            first = criterion("guard", guarding.metric or usual, "test", guarding.mode)
            guard = (first,) if guarding.metric or usual == LOSS else (first, criterion("guard", LOSS, "test"))
            if not has_test:
                logger.warning("Without test data, federation.guard refuses only a model that is not finite")
        if early := federation.early_stopping:
            source = early.source or next(iter(sources), "test")
            if source not in sources:
                raise ConfigError(f"federation.early_stopping needs {NEEDS[source]}")
            stopping = criterion("early_stopping", early.metric, source, early.mode)
        by_default = criterion("", usual, sources[0]) if sources else None
        best = stopping or (guard[0] if guard and has_test else None) or by_default
        return cls(federation, best, guard, stopping, has_test)


class Monitor:
    """Applies a job's `Rules` to each round's record in turn."""

    def __init__(self, rules: Rules, history: Sequence[RoundRecord], kept: Container[int]) -> None:
        """Replay the `history`. Only a version in `kept`, whose weights are saved, can be the best."""
        self._rules = rules
        self._guard, self._stopping = self._new_guard(), self._new_stopping()
        self._best: Best | None = None
        self._test_since = 0
        """The first version that was scored on the test data now in use."""
        self._abandoned = range(0)
        """The versions that the latest rollback left behind, up to the one that it made."""
        for record in history:
            self.observe(record, is_kept=record.version in kept)

    @property
    def early_stop(self) -> EarlyStop | None:
        return self._stopping.stop if self._stopping else None

    @property
    def has_guard(self) -> bool:
        return self._guard is not None

    def versions_in_use(self) -> set[int]:
        return {self._best.version} if self._best else set()

    def observe(self, record: RoundRecord, *, is_kept: bool = True) -> None:
        """Take in each record as it is saved, and again whenever it gains scores."""
        self._follow_test_data(record.version)
        self._follow_rollback(record)
        if record.version in self._abandoned:
            return
        if record.version < self._test_since:
            record = record.replace(metrics=None)
        criterion, is_scheduled = self._rules.best, self._is_scheduled(record.version)
        is_since_rollback = record.version >= self._abandoned.stop
        if self._guard and is_since_rollback:
            self._guard.observe(record)
        if self._stopping and is_scheduled and is_since_rollback:
            self._stopping.observe(record)
        if criterion and is_kept and (is_scheduled or (self._guard and criterion.source == "test")):
            self._best = _better(self._best, record, criterion)

    def needs_scores(self, version: int) -> bool:
        """Whether `version` must be scored on the test data before any device is given it."""
        stops_on_test = self._stopping is not None and self._stopping.criterion.source == "test"
        return self.has_guard or (stops_on_test and self._is_scheduled(version))

    def judge(
        self, version: int, metrics: dict[str, float] | None, score_last_good: Callable[[], Scores | None]
    ) -> Collapse | None:
        """Return why the guard refuses a proposed `version` with these `metrics`, or None if it may be published."""
        self._follow_test_data(version)
        if self._guard is None:
            return None
        if metrics is None:
            reason = "it could not be scored, for a reason that the log gives" if self._rules.has_test else None
        else:
            reason = self._guard.objection(metrics, score_last_good)
        return Collapse(reason=reason, metrics=metrics) if reason else None

    def raise_if_collapsing(self) -> None:
        """Raise KeepsCollapsing if the round that was last observed has used up the guard's patience."""
        if self._guard:
            self._guard.raise_if_collapsing()

    def best_of(self, history: Sequence[RoundRecord]) -> Best | None:
        """Return the best version. The last one can be the best even off schedule, since its weights are at hand."""
        return _better(self._best, history[-1], self._rules.best) if history and self._rules.best else None

    def _follow_test_data(self, version: int) -> None:
        """Start each rule that goes by test scores afresh if the data has changed, since old scores do not compare."""
        since = max((change for change in self._rules.test_changes if change <= version), default=0)
        if since <= self._test_since:
            return
        self._test_since, self._guard = since, self._new_guard()
        if self._stopping and self._stopping.criterion.source == "test":
            self._stopping = self._new_stopping()
        if self._best and self._best.source == "test":
            self._best = None

    def _follow_rollback(self, record: RoundRecord) -> None:
        """Forget the versions that a rollback leaves behind, or older weights would seem to collapse or to stall.

        None of them stays the best, since a score need not show why they were given up. A run that has stopped early
        stays stopped.
        """
        if not record.rolled_back or record.restored_from is None or record.version <= self._abandoned.stop:
            return
        self._abandoned, self._guard = range(record.restored_from + 1, record.version), self._new_guard()
        if not self.early_stop:
            self._stopping = self._new_stopping()
        if self._best and self._best.version in self._abandoned:
            self._best = None

    def _new_guard(self) -> "_Guard | None":
        settings, criteria = self._rules.federation.guard, self._rules.guard
        return _Guard(settings, criteria) if settings and criteria else None

    def _new_stopping(self) -> "_EarlyStopping | None":
        settings, criterion = self._rules.federation.early_stopping, self._rules.stopping
        return _EarlyStopping(settings, criterion) if settings and criterion else None

    def _is_scheduled(self, version: int) -> bool:
        """Whether an unbroken run scores `version`. A run that was interrupted has also scored where it stopped."""
        return version % self._rules.federation.evaluate_every == 0


def _better(best: Best | None, record: RoundRecord, criterion: Criterion) -> Best | None:
    """Return the better version. The earlier wins a tie, so the order in which scores arrive changes nothing."""
    if (scores := criterion.scores_in(record)) is None or (merit := criterion.merit(scores)) == -math.inf:
        return best
    if criterion.source == "devices" and record.device_metrics and record.device_metrics.rounds:
        return best  # Private scores are those of earlier versions, and the highest would be the luckiest.
    if best and (criterion.merit(best.metrics), -best.version) >= (merit, -record.version):
        return best
    return Best(version=record.version, metric=criterion.metric, source=criterion.source, metrics=scores)


class _EarlyStopping:
    """Stops a run whose score has stalled, by the rule of Keras's `EarlyStopping`."""

    def __init__(self, settings: EarlyStoppingSettings, criterion: Criterion) -> None:
        self._settings, self.criterion = settings, criterion
        self._peak = -math.inf
        self._improved_at: int | None = None
        self._version = self._stalled = 0
        self.stop: EarlyStop | None = None
        """The decision to stop, which no later score undoes."""

    def observe(self, record: RoundRecord) -> None:
        if self.stop or record.version <= self._version or (scores := self.criterion.scores_in(record)) is None:
            return
        self._version, self._stalled = record.version, self._stalled + 1
        if (merit := self.criterion.merit(scores)) > self._peak + self._settings.min_delta:
            self._peak, self._improved_at, self._stalled = merit, record.version, 0
        if self._stalled >= self._settings.patience:
            metric, source, _ = self.criterion
            self.stop = EarlyStop(version=record.version, metric=metric, source=source, improved_at=self._improved_at)


@dataclass
class _Threshold:
    """How bad one score may get. It follows the best score so far, so that no slow slide can pass."""

    criterion: Criterion
    tolerance: float | None = None
    first: float = -math.inf
    peak: float = -math.inf

    def raised_by(self, scores: Scores) -> Self:
        merit = self.criterion.merit(scores)
        return replace(self, first=merit if self.first == -math.inf else self.first, peak=max(self.peak, merit))

    @property
    def floor(self) -> float:
        if self.tolerance or self.criterion.higher_is_better:
            return self.peak - (self.tolerance or _DEFAULT_TOLERANCE)
        # A small loss doubles easily, in a model that is still far better than it began.
        return min(self.peak - abs(self.peak), self.first)

    def objection(self, scores: Scores) -> str | None:
        metric, _, higher_is_better = self.criterion
        if self.criterion.merit(scores) >= self.floor:
            return None
        if metric not in scores:
            return f"its {metric} was not finite"
        best = figures.score(metric, self.peak if higher_is_better else -self.peak)
        return f"its {metric} was {figures.score(metric, scores[metric])}, against {best} at best"


class _Guard:
    """Refuses a model that has collapsed. The job's tolerance applies to the first of the `criteria`."""

    def __init__(self, settings: GuardSettings, criteria: Sequence[Criterion]) -> None:
        self._settings = settings
        self._thresholds = [_Threshold(criteria[0], settings.tolerance), *map(_Threshold, criteria[1:])]
        self._version = self._streak = 0
        self._reason = ""

    def observe(self, record: RoundRecord) -> None:
        if record.version > self._version:
            self._version, self._streak = record.version, self._streak + 1 if record.collapse else 0
            self._reason = record.collapse.reason if record.collapse else ""
        self._thresholds = [each.raised_by(record.metrics or {}) for each in self._thresholds]

    def objection(self, scores: Scores, score_last_good: Callable[[], Scores | None]) -> str | None:
        """Return why a model with these scores has collapsed, or None if it has not."""
        if LOSS not in scores:
            return "its loss was not finite"
        thresholds = self._thresholds
        if not self._version:  # The history has no line for the starting model, which may be a trained one.
            start = score_last_good() or {}
            thresholds = [each.raised_by(start) for each in thresholds]
        return next(filter(None, (each.objection(scores) for each in thresholds)), None)

    def raise_if_collapsing(self) -> None:
        """Raise at each multiple of the patience, so that a run that is resumed has its whole patience again."""
        if self._streak and self._streak % self._settings.patience == 0:
            good = self._version - self._streak
            saved = f"The last good model, of round {good:,}, is saved" if good else "The model is as it began"
            raise KeepsCollapsing(
                f"federation.guard: the model collapsed {figures.count(self._streak, 'time')} in a row, and in round "
                f"{self._version:,} {self._reason}. {saved}. "
                "Lower the learning rates or, if devices may be hostile, choose a robust federation.aggregator"
            )
