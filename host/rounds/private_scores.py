"""The host's half of private evaluation: from the noised sums of devices' scores to figures and their uncertainty.

All of this reads only sums that have had their noise, so it costs no privacy. One round's sum is mostly noise, so a
figure pools as many of the latest rounds as it takes to hear from `evaluation.devices` devices. Their sums are kept in
the version's state.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from device_runtime.bundle.manifest import Manifest
from device_runtime.errors import ConfigError, suggest
from device_runtime.metrics.metric import BUILT_IN, F1, RMSE, LabelMetric, Metric, Perplexity, Precision, Recall
from device_runtime.metrics.scorecard import ACCURACY, Scorecard
from device_runtime.privacy.guarantee import Guarantee
from device_runtime.privacy.scores import MAX_SIZE, BoundedScore, PrivateScores
from device_runtime.tensors import Array, Tensors
from host.records import DeviceMetrics
from host.settings import EvaluationSettings, Federation

STATE = "scores/rounds"
"""The state's entry, which has a row for each of the latest rounds: its number of updates, and then its sum."""

DEFAULT_SHARE = 0.1
DEFAULT_RANGE = (0.0, 5.0)
_PERPLEXITY_RANGE = (1.0, 50_000.0)
_DRAWS = 400
_LEAST_SIGNAL = 3
"""No figure is given until the count of those who scored stands so many deviations above its noise."""

logger = logging.getLogger(__name__)


def terms_for(scorecard: Scorecard, settings: EvaluationSettings) -> PrivateScores:
    """Return how devices must bound a job's scores. Raise ConfigError for a metric that has no bounded form."""
    if strays := sorted(settings.ranges.keys() - scorecard.sizes.keys()):
        raise ConfigError(
            f"evaluation.ranges: this job does not score {strays[0]!r:.60}; {suggest(strays[0], scorecard.sizes)}"
        )
    metrics = tuple(_bounded(name, scorecard.metrics.get(name), settings.ranges) for name in scorecard.sizes)
    return PrivateScores(share=settings.share or DEFAULT_SHARE, metrics=metrics)


def _bounded(name: str, metric: Metric | None, ranges: Mapping[str, tuple[float, float]]) -> BoundedScore:
    if isinstance(metric, Precision | Recall | F1) and metric.size <= MAX_SIZE:
        return BoundedScore(name=name, size=metric.size)
    is_ratio = metric is None or type(metric).finish is Metric.finish or isinstance(metric, RMSE | Perplexity)
    if not is_ratio or (metric and metric.size != 2):
        raise ConfigError(
            f"evaluation.metrics: {name}: under privacy, devices can score only a mean over examples, precision, "
            "recall and f1; remove it, or remove evaluation.devices and score it on data.test_path"
        )
    is_share = name == ACCURACY or (isinstance(metric, LabelMetric) and metric.ceiling == 1)
    usual = (0.0, 1.0) if is_share else _PERPLEXITY_RANGE if isinstance(metric, Perplexity) else DEFAULT_RANGE
    low, high = ranges.get(name, usual)
    if isinstance(metric, RMSE | Perplexity) and high <= (low := max(low, usual[0])):
        raise ConfigError(f"evaluation.ranges: {name}: it is never below {usual[0]:g}; raise the range")
    if isinstance(metric, Perplexity):
        return BoundedScore(name=name, bounds=(math.log(low), math.log(high)))
    return BoundedScore(name=name, bounds=(low**2, high**2) if isinstance(metric, RMSE) else (low, high))


@dataclass(frozen=True)
class PooledScores:
    """Pools the scores that come with a private job's updates."""

    terms: PrivateScores
    scorecard: Scorecard
    guarantee: Guarantee
    rounds: int
    """How many rounds a figure pools."""
    _warned: set[str] = field(default_factory=set, compare=False)

    @classmethod
    def of(
        cls, manifest: Manifest, guarantee: Guarantee | None, evaluation: EvaluationSettings, federation: Federation
    ) -> Self | None:
        if not (manifest.private_scores and guarantee):
            return None
        rounds = math.ceil((evaluation.devices or 1) / federation.cohort)
        built_in = [spec for spec in manifest.metrics if spec.type in BUILT_IN]  # A user's own is a plain ratio.
        return cls(manifest.private_scores, Scorecard.of(manifest, built_in), guarantee, rounds)

    def add(self, state: Tensors, total: Array, updates: int) -> Tensors:
        """Return `state` with a round's noised `total` of scores, and without the rounds that are now too old."""
        earlier = state.get(STATE, np.empty((0, 1 + self.terms.size)))
        return state | {STATE: np.vstack([earlier, [updates, *total]])[-self.rounds :]}

    @staticmethod
    def without(state: Tensors) -> Tensors:
        """Return `state` without its scores, which say nothing of the weights that a rollback brings back."""
        return {name: array for name, array in state.items() if name != STATE}

    def result(self, version: int, state: Tensors) -> DeviceMetrics:
        """Return the figures as they stand at `version`, each with the range that its noise leaves 95% likely."""
        rounds, (updates, *total) = len(state[STATE]), state[STATE].sum(axis=0)
        deviation = self.guarantee.noise_in_sum(int(updates), rounds, version)
        result = DeviceMetrics(version=version, devices=int(updates), rounds=rounds)
        if total[0] <= _LEAST_SIGNAL * deviation:
            return result
        draws = np.random.default_rng(0).normal(total, deviation, (_DRAWS, len(total)))
        pooled, likely = self._scores(np.array(total)), [self._scores(draw) for draw in draws]
        self.scorecard.warn_of_gaps(pooled, "the devices' examples")
        intervals = {
            name: tuple(np.percentile([each.get(name, score) for each in likely], [2.5, 97.5]).tolist())
            for name, score in pooled.items()
        }
        self._warn_of_clamping(np.array(total), deviation)
        return result.replace(pooled=pooled, intervals=intervals)

    def _parts(self, total: Array) -> list[tuple[BoundedScore, Array]]:
        """Return each metric with the mean of its coordinates over those who scored."""
        ends = np.cumsum([metric.size for metric in self.terms.metrics])
        means = total[1:] / max(total[0], np.finfo(np.float32).tiny)
        return list(zip(self.terms.metrics, np.split(means, ends[:-1]), strict=True))

    def _scores(self, total: Array) -> dict[str, float]:
        totals = {}
        for metric, mean in self._parts(total):
            if metric.bounds:
                totals[metric.name] = np.array([np.interp(mean[0], (-1, 1), metric.bounds), 1])
            else:  # Noise can make a count negative, or have more right answers than there were answers.
                right, *others = np.maximum(mean, 0).reshape(3, -1)
                totals[metric.name] = np.concatenate([np.min([right, *others], axis=0), *others])
        ratios = {name: float(each[0]) for name, each in totals.items() if name not in self.scorecard.sizes}
        return ratios | self.scorecard.finish(totals)

    def _warn_of_clamping(self, total: Array, deviation: float) -> None:
        for metric, mean in self._parts(total):
            is_at_top = metric.bounds not in (None, (0, 1)) and mean[0] - 2 * deviation / total[0] > 0.6
            if is_at_top and metric.name not in self._warned:
                self._warned.add(metric.name)
                logger.warning(
                    f"The devices' {metric.name} is near the top of the range to which each clamps it, so the true "
                    f"score may be far higher; widen the range, as in evaluation.ranges: {{{metric.name}: [0, 100]}}"
                )
