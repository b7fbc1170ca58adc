"""The devices' answers to one question, summed and noised. All that an analysis finds is worked out from these."""

from typing import NamedTuple

import numpy as np

from device_runtime.tensors import Array

DRAWS = 400


class Answer(NamedTuple):
    counts: Array
    """In records, or else in devices, each of which has added at most 1 to any count."""
    deviation: float
    """The standard deviation of the noise in each count."""
    floor: int
    """The most that too few devices could have added to a count."""
    random: np.random.Generator

    def threshold(self, deviations: float) -> float:
        return self.floor + deviations * self.deviation

    def stands_out(self, deviations: float) -> Array:
        """Return which counts are so many deviations above what too few devices could give."""
        return self.counts > self.threshold(deviations)

    def draws(self, totals: Array | None = None) -> Array:
        """Return the counts, and below them rows that have the noise once more. Each row adds up to its `totals`."""
        draws = self.random.normal(self.counts, self.deviation, (1 + DRAWS, len(self.counts)))
        draws[0] = self.counts
        return draws if totals is None else draws + ((totals - draws.sum(axis=1)) / len(self.counts))[:, None]
