"""A column of numbers: finding its range from noised counts, and then reading its statistics off them.

The first pass counts in powers of two, which suits any unit. The second divides the powers that are in use. The last
asks for a histogram and two moments within the range that this leaves.
"""

import math
from typing import NamedTuple

import numpy as np

from device_runtime.columns import NO_AMOUNT
from device_runtime.tensors import Array
from edge_sdk.analytics.answers import Answer
from edge_sdk.analytics.statistics import Bin, Estimate, NumberStatistics

_POWERS = 2.0 ** np.arange(-30, 64)
_TINY = float(_POWERS[0])
_ANY_NUMBER = NO_AMOUNT / 2
"""The first edge of every histogram. Only a cell with no number lies below it."""

POWERS_OF_TWO = (_ANY_NUMBER, *(-_POWERS[::-1]).tolist(), *_POWERS.tolist())
_ZERO = POWERS_OF_TWO.index(_TINY)

_FINE_BINS, _SPARE_PIECES = 48, 4
_BINS, _MOST_WHOLE_BINS = 16, 24
_SKEW = 32
"""A histogram's bins grow by a factor if its range ends this many times beyond its middle value."""
_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)


class Scale(NamedTuple):
    """What is known of a column's numbers before they are measured."""

    low: float
    high: float
    is_whole: bool = False
    has_zeros: bool = False
    middle: float = math.inf
    """Roughly the median of the numbers above zero."""

    @property
    def cuts(self) -> list[float]:
        """The edges of the histogram's bins, from the first bin's low to the last one's high."""
        low, high = self.low, self.high + self.is_whole
        if self.is_whole and high - low <= _MOST_WHOLE_BINS:
            return np.arange(low, high + 1).tolist()
        if low >= 0 and high > _SKEW * self.middle:
            inner = _round_numbers(self.middle / _SKEW, high)
        else:
            step = _round_numbers((high - low) / _BINS, high - low)[0]
            step = math.ceil(step) if self.is_whole else step
            inner = [float(f"{step * each:.12g}") for each in range(math.floor(low / step), math.ceil(high / step))]
        inner += [1.0 if self.is_whole else _TINY] if self.has_zeros and low == 0 else []
        return [low, *sorted({cut for cut in inner if low < cut < high and not (self.is_whole and cut % 1)}), high]

    @property
    def edges(self) -> tuple[float, ...]:
        """The edges to ask with. A device's numbers are float32, and the top of the range belongs to the last bin."""
        cuts = np.array(self.cuts, np.float32)
        cuts[-1] = cuts[-1] if self.is_whole else np.nextafter(cuts[-1], np.float32(np.inf))
        return (_ANY_NUMBER, *cuts.tolist())

    @property
    def bounds(self) -> tuple[float, float]:
        """The range of the moments, which has a width even if the column has one value."""
        return self.low, self.high if self.high > self.low else self.low + max(abs(self.low), 1)


def _round_numbers(low: float, high: float) -> list[float]:
    """Return the numbers such as 1, 2, 5 and 10 that lie from `low` to `high`."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    return [number for power in powers for digit in (1, 2, 5) if low <= (number := float(f"{digit}e{power}")) <= high]


def finer_edges(powers: Answer) -> tuple[float, ...] | None:
    """Return edges that divide the powers of two which stand out, and their neighbours more coarsely, or None."""
    if not (used := (2 + np.flatnonzero(powers.stands_out(4.5)[2:-1])).tolist()):
        return None
    # Between 0 and the least power in use lie dozens of empty ones, whose noise would only hide a tail.
    spare = {at + side for at in used if at != _ZERO for side in (-1, 1) if 1 < at + side < len(POWERS_OF_TWO)}
    pieces = dict.fromkeys(spare, _SPARE_PIECES) | dict.fromkeys(used, max(_FINE_BINS // len(used), 1))
    cuts = (
        np.linspace(POWERS_OF_TWO[at - 1], POWERS_OF_TWO[at], 2 if at == _ZERO else count + 1)
        for at, count in pieces.items()
    )
    return (_ANY_NUMBER, *np.unique(np.concatenate(list(cuts))).tolist())


def _first_in_use(fine: Answer) -> int | None:
    """Return the first bin of the range, or None if all could be noise.

    From the first bin that is surely in use, the range reaches back over as many as hold more than noise on average.
    """
    before = np.cumsum(fine.counts)
    noise = fine.floor + 3 * fine.deviation * np.sqrt(np.arange(1, len(before) + 1))
    if not len(sure := np.flatnonzero((before > noise) | fine.stands_out(4))):
        return None
    # Where the noise is too small to hide them, the range stops short of a tail that too few devices could have given.
    least = 0 if fine.floor < fine.deviation else int(np.argmax(np.cumsum(fine.counts.clip(0)) > fine.floor))
    gains = np.cumsum(fine.counts[least : sure[0]][::-1] - 0.8 * fine.deviation)
    return int(sure[0] - np.argmax([0, *gains]))


def scale_of(powers: Answer, edges: tuple[float, ...], fine: Answer, *, is_whole: bool) -> Scale | None:
    """Return the range that leaves out only tails which cannot be told from noise, or None if all of it could be."""
    cuts, counts = edges[1:], fine.counts[2:-1]
    rising, falling = (_first_in_use(fine._replace(counts=each)) for each in (counts, counts[::-1]))
    if rising is None or falling is None:
        return None
    first, last = sorted((rising, len(counts) - 1 - falling))
    low, high = (0.0 if abs(cut) <= _TINY else cut for cut in (cuts[first], cuts[last + 1]))
    in_use = powers.counts * powers.stands_out(4.5)
    if is_whole := is_whole or low == high:
        low, high = math.ceil(low), max(math.ceil(high) - 1, math.ceil(low))
    positive = np.cumsum(in_use[_ZERO + 1 : -1])
    middle = POWERS_OF_TWO[_ZERO + 1 + int(np.searchsorted(positive, positive[-1] / 2))] if positive[-1] else math.inf
    return Scale(low, max(high, low), is_whole, bool(in_use[_ZERO]), middle)


def statistics_of(scale: Scale, examples: Array, histogram: Answer, moments: Answer) -> NumberStatistics:
    """Return a column's statistics. `examples` has the draws of the number of records."""
    counts, cuts = histogram.draws(examples), np.array(scale.cuts)
    missing, numbers = counts[:, 0], counts[:, 1:]
    present = np.maximum(examples - missing, 1)
    first, second = (moments.draws() * math.sqrt(2) / present[:, None]).T
    mean, half = first.clip(-1, 1), (scale.bounds[1] - scale.bounds[0]) / 2
    variance = ((second + 1) / 2 - mean**2).clip(0, 1) if scale.high > scale.low else np.zeros(len(mean))
    tops = np.where(cuts[1:] == _TINY, 0, cuts[1:] - scale.is_whole)
    lows = np.where(cuts[:-1] == _TINY, 0, cuts[:-1])
    below = np.maximum.accumulate(np.cumsum(numbers, axis=1)[:, :-1] / present[:, None], axis=1)
    return NumberStatistics(
        count=Estimate.of(present),
        missing=Estimate.of(missing.clip(0)),
        range=(scale.low, scale.high),
        outside=Estimate.of((numbers[:, 0] + numbers[:, -1]).clip(0)),
        mean=Estimate.of(np.minimum(scale.low + half * (mean + 1), scale.high)),
        std=Estimate.of(half * np.sqrt(variance)),
        quantiles={f"{share:g}": _quantile(share, below, lows, tops, scale) for share in _QUANTILES},
        histogram=[
            Bin(low=low, high=top, count=Estimate.of(draws.clip(0)))
            for low, top, draws in zip(lows, tops, numbers[:, 1:-1].T, strict=True)
        ],
    )


def _quantile(share: float, below: Array, lows: Array, tops: Array, scale: Scale) -> Estimate:
    """`below` has, for each draw, the share of the numbers that lie below each cut."""
    bins = ((below < share).sum(axis=1) - 1).clip(0, len(lows) - 1)
    least, most = np.percentile(bins[1:], [2.5, 97.5], method="nearest")
    at = bins[0]
    value = np.interp(share, below[0, at : at + 2], (lows[at], tops[at]))
    value = round(value) if scale.is_whole else float(f"{value:.8g}")
    return Estimate(value=value, low=lows[min(least, at)], high=tops[max(most, at)])
