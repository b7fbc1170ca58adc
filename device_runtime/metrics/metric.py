"""What a metric is, and the built-in ones: for classes, for sequences of tokens, and for numbers.

The packager compiles a bundle's `score` program by tracing the built-in ones, so they keep to the part of NumPy that
`exporters/tracing/arrays.py` has. In particular no shape depends on the data: a target that does not count is masked.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from device_runtime.data.records import can_reshape
from device_runtime.errors import ConfigError
from device_runtime.specs import Label
from device_runtime.tensors import Array

_ROUNDING = 1e-13
"""A variance that is below this share of the sum of squares cannot be told from none."""

GUESS, LOG_PROBABILITY, RANK = range(3)
"""The columns of what `summarise` gives."""


class Metric(ABC):
    """A score in two steps: numbers that add up across batches and devices, and a function of their totals.

    Register a subclass as `"Metric.name"` in a plugin's COMPONENTS, and list `name` in `evaluation.metrics`.
    """

    size: int = 2
    """How many numbers `measure` gives."""
    higher_is_better: bool = True

    @abstractmethod
    def measure(self, predictions: Array, targets: Array) -> ArrayLike:
        """The statistics of one batch. Those of two batches must add up to those of both together."""

    def finish(self, totals: Array) -> float:
        """By default, the first total over the second. A score that is not finite is left out."""
        return float(totals[0] / totals[1])

    def is_possible(self, totals: Array) -> bool:
        """Whether any examples could give these finite totals. A device that sends others is not believed."""
        return True


def measure_mean(mean: Array, rows: Any) -> tuple[Any, Any]:
    """Return the sum behind a batch's `mean` over so many `rows`, and that sum's weight."""
    return mean.astype(np.float64) * rows, rows


def measure_loss(label: Label | None, args: Mapping[str, Any], loss: Array, labels: Any, rows: Any) -> tuple[Any, Any]:
    """Return a batch's summed loss and that sum's weight, from the `loss` that a criterion with these `args` gave.

    The weight is what a mean was divided by, up to a constant, so that batching cannot change the total.
    """
    loss = loss.astype(np.float64)
    if args.get("reduction") == "sum":
        return loss, rows
    if label is None or label.kind != "index":
        return measure_mean(loss, rows)
    truth, counts = judged(label, labels)
    if isinstance(class_weights := args.get("weight"), list):
        weight = (_tally(truth, counts, len(class_weights)) * np.array(class_weights, np.float64)).sum()
    else:
        weight = counts.sum()
    return np.where(weight == 0, 0, loss * weight), weight  # A mean of nothing is NaN.


class LabelMetric(Metric):
    """The base of the built-in metrics, which reads a batch as its label's kind says. Ignored labels do not count."""

    kinds: ClassVar[tuple[str, ...]] = ("index", "distribution", "binary")
    """The kinds of label that it can score."""
    ceiling = 1.0
    """The highest score that is possible."""
    summary_columns: ClassVar[int | None] = LOG_PROBABILITY + 1
    """How many columns of a summary it needs in place of the predictions, or None if no summary will do."""
    is_summarised = False
    """Whether it is given summaries."""

    def __init__(self, label: Label) -> None:
        self.label = label

    @property
    def columns(self) -> int:
        """The number of classes, or of entries in a vector of targets. The entries of an image are pooled into one."""
        if self.label.kind in ("index", "distribution"):
            return self.label.class_count or 1
        return math.prod(self.label.shape) if len(self.label.shape) == 1 else 1

    def is_possible(self, totals: Array) -> bool:
        return bool(totals.min() >= 0) and not self.finish(totals) > self.ceiling + 1e-9

    def classes(self, predictions: Array, targets: Array) -> tuple[Array, Array, Array]:
        """Return, for every target, the predicted class, the true class, and whether the target counts."""
        label = self.label
        if label.kind == "binary":
            truth = targets > 0.5
            return predictions.reshape(targets.shape) > label.threshold, truth, np.ones_like(truth)
        if self.is_summarised:
            return self.numbers(predictions[..., GUESS]), *judged(label, targets)
        return predictions.argmax(label.class_axis), *judged(label, targets)

    def numbers(self, shares: Array) -> Array:
        """Return the classes or the ranks for which a summary has these shares."""
        is_share = (shares > 0) & (shares < 1)
        return np.where(is_share, shares.astype(np.float64) * self.columns, self.columns - 1).astype(np.int64)

    def scores(self, predictions: Array, targets: Array) -> tuple[Array, Array, Array]:
        """Return a row for every target: the classes' scores, the true class, and whether the target counts.

        The label must not be binary.
        """
        truth, counts = (each.reshape(-1, 1) for each in judged(self.label, targets))
        return np.moveaxis(predictions, self.label.class_axis, -1).reshape(truth.shape[0], -1), truth, counts


class Accuracy(LabelMetric):
    def measure(self, predictions: Array, targets: Array) -> ArrayLike:
        guess, truth, counts = self.classes(predictions, targets)
        return ((guess == truth) & counts).sum(), counts.sum()


class TopK(LabelMetric):
    """The share of targets among the `k` highest scores. A tie goes to the lower class, so top 1 is the accuracy."""

    kinds = ("index", "distribution")
    summary_columns = RANK + 1

    def __init__(self, label: Label, k: int) -> None:
        super().__init__(label)
        if type(k) is not int or not 1 <= k < self.columns:
            raise ConfigError(f"k should be a whole number from 1 to {self.columns - 1}, not {k!r:.60}")
        self._k = k

    def measure(self, predictions: Array, targets: Array) -> ArrayLike:
        if self.is_summarised:
            ranks, counts = self.numbers(predictions[..., RANK]) + 1, judged(self.label, targets)[1]
        else:
            scores, truth, counts = self.scores(predictions, targets)
            ranks = _ranks(scores, truth)
        return ((ranks <= self._k) & counts).sum(), counts.sum()


class _Macro(LabelMetric):
    """A ratio for each class that was present or predicted, and the plain mean of those. 0/0 counts as 0."""

    def __init__(self, label: Label) -> None:
        super().__init__(label)
        self.size = 3 * self.columns

    def measure(self, predictions: Array, targets: Array) -> ArrayLike:
        guess, truth, counts = self.classes(predictions, targets)
        if self.label.kind == "binary":
            return [each.reshape(-1, self.columns).sum(axis=0) for each in (guess & truth, guess, truth)]
        tallied = (truth, counts & (guess == truth)), (guess, counts), (truth, counts)
        return [_tally(classes, among, self.columns) for classes, among in tallied]

    def finish(self, totals: Array) -> float:
        right, predicted, present = totals.reshape(3, -1)
        divisor = self.divisor(predicted, present)
        return float(np.sum(right[divisor > 0] / divisor[divisor > 0]) / np.count_nonzero(predicted + present))

    def divisor(self, predicted: Array, present: Array) -> Array:
        raise NotImplementedError


class Precision(_Macro):
    def divisor(self, predicted: Array, present: Array) -> Array:
        return predicted


class Recall(_Macro):
    def divisor(self, predicted: Array, present: Array) -> Array:
        return present


class F1(_Macro):
    def divisor(self, predicted: Array, present: Array) -> Array:
        return (predicted + present) / 2


class AUC(LabelMetric):
    """The area under the ROC curve of each class against the rest, averaged over those that have both.

    Ranks do not add up, but histograms do. The bins are even in asinh(10 × log-odds): 0.003 wide where a model is
    unsure, and 3% of the log-odds where it is sure. Two scores in one bin count as a tie.
    """

    summary_columns = None
    BINS = 512
    _EDGES = np.sinh(np.arange(1 - BINS // 2, BINS // 2) / 32) / 10 - 1e-12
    """Where each bin but the first begins. They are a little low, so that rounding cannot move even odds."""

    def __init__(self, label: Label) -> None:
        super().__init__(label)
        self.size = 2 * self.columns * self.BINS

    def measure(self, predictions: Array, targets: Array) -> ArrayLike:
        log_odds, is_positive, counts = self._one_against_rest(predictions, targets)
        bins = np.searchsorted(self._EDGES, log_odds, side="right")
        places = (is_positive * self.columns + np.arange(self.columns)) * self.BINS + bins
        histograms = _tally(places, np.broadcast_to(counts, places.shape), self.size)
        return np.where((np.isnan(log_odds) & counts).any(), np.nan, histograms)

    def finish(self, totals: Array) -> float:
        negatives, positives = totals.reshape(2, self.columns, self.BINS)
        in_order = (positives * (negatives.cumsum(axis=1) - negatives / 2)).sum(axis=1)
        pairs = positives.sum(axis=1) * negatives.sum(axis=1)
        return float(np.sum(in_order[pairs > 0] / pairs[pairs > 0]) / np.count_nonzero(pairs))

    def _one_against_rest(self, predictions: Array, targets: Array) -> tuple[Array, Array, Array]:
        """Return, for every target and class, the log-odds, whether it is the target's, and whether that counts."""
        if self.label.kind == "binary":
            scores = predictions.reshape(-1, self.columns).astype(np.float64)
            log_odds = scores if self.label.threshold == 0 else np.log(scores / (1 - scores))
            is_positive = targets.reshape(scores.shape) > 0.5
            return log_odds, is_positive, np.ones_like(is_positive)
        scores, truth, counts = self.scores(predictions, targets)
        log_p = _log_softmax(scores)
        return log_p - np.log(1 - np.exp(log_p)), truth == np.arange(self.columns), counts


class SequenceAccuracy(LabelMetric):
    """The share of examples with every token right, among those that have any."""

    def measure(self, predictions: Array, targets: Array) -> ArrayLike:
        guess, truth, counts = self.classes(predictions, targets)
        tokens = tuple(range(1, counts.ndim))
        is_judged, has_mistake = counts.any(axis=tokens), ((guess != truth) & counts).any(axis=tokens)
        return (is_judged & ~has_mistake).sum(), is_judged.sum()


class Perplexity(LabelMetric):
    """The perplexity of the predictions. It is not taken from the loss, which may be smoothed or weighted."""

    kinds = ("index",)
    higher_is_better = False
    ceiling = np.finfo(float).max

    def measure(self, predictions: Array, targets: Array) -> ArrayLike:
        if self.is_summarised:
            log_p, counts = predictions[..., LOG_PROBABILITY].astype(np.float64), judged(self.label, targets)[1]
        else:
            scores, truth, counts = self.scores(predictions, targets)
            log_p = np.take_along_axis(_log_softmax(scores), truth, axis=1)
        return -np.where(counts, log_p, 0).sum(), counts.sum()

    def finish(self, totals: Array) -> float:
        return float(np.exp(super().finish(totals)))


class _Error(LabelMetric):
    """A measure of how far a model's numbers are from the targets."""

    kinds = ("value",)
    higher_is_better = False
    ceiling = np.finfo(float).max

    def errors(self, predictions: Array, targets: Array) -> Array:
        if not can_reshape(predictions.shape[1:], targets.shape[1:]):
            raise ConfigError(
                f"it needs a prediction for each target, and the model gives {list(predictions.shape[1:])} for "
                f"{list(targets.shape[1:])}; write a Metric of your own"
            )
        return (predictions.reshape(targets.shape).astype(np.float64) - targets).reshape(-1, self.columns)


class MAE(_Error):
    def measure(self, predictions: Array, targets: Array) -> ArrayLike:
        return np.abs(self.errors(predictions, targets)).sum(), targets.size


class RMSE(_Error):
    def measure(self, predictions: Array, targets: Array) -> ArrayLike:
        return np.square(self.errors(predictions, targets)).sum(), targets.size

    def finish(self, totals: Array) -> float:
        return float(np.sqrt(super().finish(totals)))


class R2(_Error):
    """The share of each target's variance that the model explains, averaged over the targets that vary."""

    higher_is_better = True

    def __init__(self, label: Label) -> None:
        super().__init__(label)
        self.size = 4 * self.columns

    def measure(self, predictions: Array, targets: Array) -> ArrayLike:
        errors, y = self.errors(predictions, targets), targets.astype(np.float64).reshape(-1, self.columns)
        return [each.sum(axis=0) for each in (np.ones_like(y), y, np.square(y), np.square(errors))]

    def finish(self, totals: Array) -> float:
        count, y, squares, residual = totals.reshape(4, -1)
        spread = squares - y**2 / count
        varies = spread > _ROUNDING * squares
        return float(1 - np.sum(residual[varies] / spread[varies]) / np.count_nonzero(varies))

    def is_possible(self, totals: Array) -> bool:
        count, y, squares, residual = totals.reshape(4, -1)
        return bool(np.min([count, squares, residual]) >= 0 and np.all(y**2 <= count * squares * (1 + 1e-6)))


@np.errstate(all="ignore")
def summarise(label: Label, predictions: Array, targets: Array, columns: int) -> Array:
    """Return, for each target, all that the metrics of classes would take from its scores, along a last axis.

    That is the predicted class, the log-probability of the true one, and its rank. A class or a rank `n` is given as
    the share `(n + 0.5) / classes`, so that its size does not hide an error in the other column from the self-test.
    """
    scores, truth, _ = Accuracy(label).scores(predictions, targets)
    parts = []
    for each, true in zip(np.array_split(scores, 16), np.array_split(truth, 16), strict=True):  # To save memory.
        log_p = np.maximum(np.take_along_axis(_log_softmax(each), true, axis=1), -3e38)
        guess, rank = ((x + 0.5) / scores.shape[1] for x in (each.argmax(axis=1)[:, None], _ranks(each, true) - 1))
        parts.append(np.hstack([guess, log_p, rank])[:, :columns])
    return np.concatenate(parts).astype(np.float32).reshape(*targets.shape, columns)


def _ranks(scores: Array, truth: Array) -> Array:
    """Return the place of each row's true class, from 1. A tie goes to the lower class, and NaN comes last."""
    own, classes = np.take_along_axis(scores, truth, axis=1), scores.shape[1]
    beaten = (scores < own) | ((scores == own) & (truth <= np.arange(classes)))
    return classes + 1 - beaten.sum(axis=1, keepdims=True)


def judged(label: Label, targets: Array) -> tuple[Array, Array]:
    """Return the true class at each position, and whether it counts. The class is 0 where the label is ignored.

    A shifted label is the next position's.
    """
    truth = targets.argmax(label.class_axis) if label.kind == "distribution" else targets
    if label.shift:
        truth = np.roll(truth, -1, axis=-1)
    counts = np.ones_like(truth, bool) if label.ignore_index is None else truth != label.ignore_index
    if label.shift:
        counts = counts & (np.roll(np.arange(truth.shape[-1], like=truth), -1, axis=-1) != 0)  # The last has none.
    return np.where(counts, truth, 0), counts


def _tally(places: Array, counts: Array, size: int) -> Array:
    """Return how often each number below `size` is among the `places` that count."""
    return np.bincount(places.reshape(-1), weights=counts.reshape(-1), minlength=size)


def _log_softmax(scores: Array) -> Array:
    """Return the log-softmax of each row, in float64. Log-probabilities pass unchanged."""
    shifted = scores.astype(np.float64) - scores.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


BUILT_IN: dict[str, type[LabelMetric]] = {
    "accuracy": Accuracy,
    "top_k": TopK,
    "precision": Precision,
    "recall": Recall,
    "f1": F1,
    "auc": AUC,
    "mae": MAE,
    "rmse": RMSE,
    "r2": R2,
    "token_accuracy": Accuracy,
    "sequence_accuracy": SequenceAccuracy,
    "perplexity": Perplexity,
}
