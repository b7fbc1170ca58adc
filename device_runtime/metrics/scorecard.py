"""A job's scores together: `loss`, its objective's scalars, `accuracy` if it has classes, and the metrics it lists."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from numbers import Integral
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from device_runtime.bundle.manifest import Manifest
from device_runtime.config.plugins import Components, PluginFailed, build_own, calling
from device_runtime.config.resolver import fit_arguments
from device_runtime.errors import ConfigError
from device_runtime.metrics.metric import BUILT_IN, Accuracy, LabelMetric, Metric, measure_loss, measure_mean
from device_runtime.specs import Label, MetricSpec
from device_runtime.tensors import Array, Tensors, read_only

LOSS = "loss"
"""The loss comes from the compiled program, and not from a Metric. Its totals are a sum and that sum's weight."""
ACCURACY = "accuracy"
MAX_STATISTICS = 1 << 18
MAX_SCALARS = 30
MAX_NAME = 64

_LABELS = {
    "index": "class numbers",
    "distribution": "weights of classes",
    "binary": "targets from 0 to 1",
    "value": "numbers to predict",
}

_log = logging.getLogger(__name__)


class Scorecard:
    """A job's metrics. Each has a float64 vector of totals: add those of any batches or devices, and `finish` them."""

    def __init__(
        self,
        label: Label | None,
        specs: Iterable[MetricSpec] = (),
        components: Components | None = None,
        scalars: Sequence[str] = (),
    ) -> None:
        """The metrics compare predictions with `label`. `components` may hold the user's own, as `Metric.<type>`."""
        self.label, self.scalars, self.metrics = label, tuple(scalars), dict[str, Metric]()
        if label:
            usual = {} if label.kind == "value" or ACCURACY in scalars else {ACCURACY: Accuracy(label)}
            self.metrics |= usual | {spec.name: _build(spec, label, components or {}) for spec in specs}
        self._gaps: set[str] = set()
        self.sizes = dict.fromkeys((LOSS, *scalars), 2) | {name: metric.size for name, metric in self.metrics.items()}
        if sum(self.sizes.values()) > MAX_STATISTICS:
            name = max(self.sizes, key=self.sizes.__getitem__)
            raise ConfigError(
                f"{_place(name)}: it needs {self.sizes[name]:,} statistics, and the limit is {MAX_STATISTICS:,} for "
                "all metrics together; remove it"
            )

    @classmethod
    def of(cls, manifest: Manifest, specs: Iterable[MetricSpec] = (), components: Components | None = None) -> Self:
        """Return a bundle's scorecard, with these metrics. Raise ConfigError for one that it could not score."""
        scalars, count = manifest.scalars, len(manifest.labels)
        if len(scalars) > MAX_SCALARS or any(len(name) > MAX_NAME for name in scalars):
            raise ConfigError(
                f"objective: the limit is {MAX_SCALARS} scalars beside the loss, with names of up to {MAX_NAME} "
                "characters; return fewer, or shorten their names"
            )
        label = manifest.label if count == 1 and manifest.predicts else None
        listed = [spec for spec in specs if not (spec.name == ACCURACY and ACCURACY in scalars)]
        for spec in listed:
            if spec.name in scalars:
                raise ConfigError(
                    f"{_place(spec.name)}: the objective returns a scalar of this name, which is always scored; "
                    "remove this entry, or give it another name"
                )
            if not label:
                lack = "no prediction" if count == 1 else f"{count} labels" if count else "no label"
                raise ConfigError(
                    f"{_place(spec.name)}: it compares a prediction with one label, and this job has {lack}; "
                    "remove it, and have the objective return the score beside its loss"
                )
        scorecard = cls(label, listed, components, scalars)
        for name, metric in scorecard.metrics.items() if manifest.summary_columns else ():
            if not 0 < (columns_for([type(metric)]) or 0) <= manifest.summary_columns:
                raise ConfigError(
                    f"{_place(name)}: it needs more of the predictions than this bundle gives, which was packaged "
                    "for device.max_memory without it; remove it, or package the job again"
                )
            cast(LabelMetric, metric).is_summarised = True
        return scorecard

    def higher_is_better(self, name: str) -> bool | None:
        """Return None for an objective's scalar, of which only the job can say. `accuracy` is the same everywhere."""
        if name in self.metrics:
            return self.metrics[name].higher_is_better
        return {LOSS: False, ACCURACY: True}.get(name)

    def measure_means(
        self, means: Mapping[str, Array], labels: Any, rows: Any, loss_args: Mapping[str, Any]
    ) -> dict[str, tuple[Any, Any]]:
        """Return a batch's totals of the loss and of each scalar, from the `means` that evaluation gave."""
        scalars = {name: measure_mean(means[name], rows) for name in self.scalars}
        return {LOSS: measure_loss(self.label, loss_args, means[LOSS], labels, rows), **scalars}

    @np.errstate(all="ignore")
    def is_possible(self, totals: Tensors) -> bool:
        """Return whether any examples could give these totals. A mean may be negative, but its weight may not."""
        for name, metric in self.metrics.items():
            with calling(metric, _place(name)):
                if not metric.is_possible(read_only(totals[name])):
                    return False
        return all(totals[name][1] > 0 or not totals[name].any() for name in (LOSS, *self.scalars))

    def zeros(self) -> Tensors:
        return {name: np.zeros(size) for name, size in self.sizes.items()}

    @np.errstate(all="ignore")
    def add(self, totals: Tensors, predictions: Array, targets: Array, known: Mapping[str, ArrayLike] = {}) -> None:
        """Count one batch into `totals`: those that are `known`, as the means' must be, and each other metric's.

        Raises PluginFailed, as `finish` does.
        """
        for name, given in known.items():
            totals[name] += given
        for name, metric in self.metrics.items():
            if name in known:
                continue
            with calling(metric, _place(name)):
                measured = metric.measure(read_only(predictions), read_only(targets))
                statistics = np.asarray(measured, np.float64).reshape(-1)
            if statistics.size != metric.size:
                raise PluginFailed(
                    f"{_place(name)}: {type(metric).__name__}.measure gives {statistics.size:,} numbers, but its size "
                    f"is {metric.size:,}; sum over the batch, or set size"
                )
            totals[name] += statistics

    @np.errstate(all="ignore")
    def finish(self, totals: Tensors) -> dict[str, float]:
        """Return the scores, leaving out any that nothing counted towards or that is not finite."""
        scores = {name: float(totals[name][0] / totals[name][1]) for name in (LOSS, *self.scalars)}
        for name, metric in self.metrics.items():
            if (totals[LOSS][1] or totals[name].any()) and np.isfinite(totals[name]).all():
                with calling(metric, _place(name)), suppress(ZeroDivisionError):
                    scores[name] = float(metric.finish(read_only(totals[name])))
        return {name: score for name, score in scores.items() if math.isfinite(score)}

    def warn_of_gaps(self, scores: Mapping[str, float], source: str) -> None:
        """Warn once of each metric that `scores` lack, unless the loss is missing too, which is explained elsewhere."""
        for name in sorted(self.sizes.keys() - scores.keys() - self._gaps) if LOSS in scores else ():
            self._gaps.add(name)
            place = f"objective: {name}" if name in self.scalars else _place(name)
            _log.warning("%s: it is undefined or infinite on %s, so those versions have no such score", place, source)


def columns_for(metrics: Iterable[type | None]) -> int | None:
    """Return how many columns of a summary would serve these kinds of metric and accuracy, or None if none would."""
    needs = [each.summary_columns if each in BUILT_IN.values() else None for each in (Accuracy, *metrics)]  # type: ignore[union-attr]
    return None if None in needs else max(filter(None, needs))


def _build(spec: MetricSpec, label: Label, components: Components) -> Metric:
    place = _place(spec.name)
    if (maker := BUILT_IN.get(spec.type)) is None:
        metric: Metric = build_own(Metric, spec.type, spec.args, components, place=place, built_in=BUILT_IN)  # type: ignore[type-abstract]
        if not isinstance(metric.size, Integral) or metric.size < 1:
            raise ConfigError(f"{place}: its size should be a whole number from 1, not {metric.size!r:.60}")
        return metric
    if label.pad is not None and label.pad != label.ignore_index:
        raise ConfigError(
            f"{place}: it would count the padding of {label.name!r}; "
            "have an objective return the score beside its loss, or write a Metric"
        )
    if label.kind not in maker.kinds:
        fitting = ", ".join(kind for kind, each in BUILT_IN.items() if label.kind in each.kinds)
        raise ConfigError(
            f"{place}: it cannot score labels that are {_LABELS[label.kind]}; choose from {fitting}, or write a Metric"
        )
    try:
        make = partial(maker, label)
        return make(**fit_arguments(make, spec.args))
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from None


def _place(name: str) -> str:
    return f"evaluation.metrics: {name}"
