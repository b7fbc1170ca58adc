"""Private evaluation: a device's scores as one more tensor of its update.

Before it trains, a device scores the version that it was given on the examples that it holds back. The scores become a
vector of bounded norm, which takes a share of the update's clip norm. From there on they are part of the update: they
are masked, summed and noised with it, so they cost nothing beyond the ε that the update is charged.

DP-SGD clips no whole update. There each held-back example gives a vector of its own, and the device noises their sum.
"""

import math
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from device_runtime.privacy.mechanism import clip
from device_runtime.schema import Schema
from device_runtime.tensors import Array, Tensors

SCORES = ".scores"
"""The tensor's name, which no `state_dict` can have."""

MAX_SIZE = 1 << 16
COUNTS_PER_EXAMPLE = 3
"""An example adds one to at most so many of a metric's counts: those of right, predicted and true classes."""


class BoundedScore(Schema):
    """How the totals of one metric are bounded."""

    name: str
    bounds: tuple[float, float] | None = None
    """If the totals are a sum and its weight, the range to which their ratio is clamped."""
    size: Annotated[int, Field(gt=0, le=MAX_SIZE)] = 1
    """The number of its coordinates. Without `bounds`, each total is a count, and has one."""

    @model_validator(mode="after")
    def _is_a_ratio_or_counts(self) -> Self:
        if self.bounds and not (self.size == 1 and self.bounds[0] < self.bounds[1]):
            raise ValueError("a ratio has one coordinate, and bounds that rise")
        return self

    def coordinates(self, totals: Array, examples: int) -> Array:
        """Return coordinates of norm at most 1. A ratio that is NaN is taken for the top of its range."""
        if self.bounds is None:
            return clip({"": totals / (examples * math.sqrt(COUNTS_PER_EXAMPLE))}, 1.0)[""]
        low, high = self.bounds
        ratio = np.fmax(np.fmin(totals[0] / totals[1], high), low)
        return np.array([2 * (ratio - low) / (high - low) - 1])


class PrivateScores(Schema):
    """The terms of a job's private evaluation."""

    share: Annotated[float, Field(ge=0.001, le=0.9)]
    """The scores' share of the squared clip norm, and so of the budget."""
    metrics: Annotated[tuple[BoundedScore, ...], Field(min_length=1, max_length=64)]
    """The loss comes first."""

    @property
    def size(self) -> int:
        return 1 + sum(metric.size for metric in self.metrics)

    @np.errstate(all="ignore")
    def vector(self, totals: Tensors, examples: int) -> Array:
        """Return a vector of norm at most 1: a mark that the device has scored, and then each metric's coordinates.

        It is all zeros if no example counted towards the loss.
        """
        if not (examples and totals[self.metrics[0].name][1] > 0):
            return np.zeros(self.size, np.float32)
        parts = [np.ones(1), *(metric.coordinates(totals[metric.name], examples) for metric in self.metrics)]
        return (np.concatenate(parts) / math.sqrt(len(parts))).astype(np.float32)

    def clip(self, update: Tensors, clip_norm: float) -> Tensors:
        """Clip the scores and the rest of an update apart, so that together they lie within the norm."""
        rest = {name: tensor for name, tensor in update.items() if name != SCORES}
        scores = clip({SCORES: update[SCORES]}, clip_norm * math.sqrt(self.share))
        return clip(rest, clip_norm * math.sqrt(1 - self.share)) | scores
