"""A column of text: finding its common values, which nobody has listed, from noised counts alone.

The first pass counts hashes, and so finds the buckets that hold a common value. In the second, each device spells its
values that fall in those buckets, and the noised sum shows the commonest letter at each place. The last pass counts
each spelling that came out, and a value is shown only if enough devices hold exactly that.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations
from statistics import NormalDist

import numpy as np

from device_runtime.cells import category_key
from device_runtime.components.tally import NIBBLES, Spelling
from device_runtime.data.encoding import cell_hash
from device_runtime.tensors import Array
from edge_sdk.analytics.answers import Answer
from edge_sdk.analytics.statistics import Estimate, TextStatistics, Value

BUCKETS = 4096
MAX_BYTES = 48
"""A value is found only if it takes fewer bytes than this."""
MAX_VALUES = 64
"""The most values that are looked for in one column."""

_GUESSES = 24
"""How many spellings of each length are tried. A wrong one has the right bucket once in `BUCKETS` times."""


def spelling_for(hashes: Answer, at: int, most: int) -> Spelling | None:
    """Return the question that spells up to `most` common buckets, or None if there are none.

    A device has only so much norm to give. The commoner a value, the less of it each of its devices need spend.
    """
    hashes = hashes._replace(counts=hashes.counts - max(np.median(hashes.counts), 0))  # Ids fill all buckets alike.
    common = np.flatnonzero(hashes.stands_out(4))
    if not len(common := common[np.argsort(-hashes.counts[common])][:most]):
        return None
    gains = np.sqrt(hashes.counts[common[-1]] / hashes.counts[common]).round(4)
    return Spelling(at=at, buckets=BUCKETS, wanted=common.tolist(), gains=gains.tolist(), bytes=MAX_BYTES)


def values_in(question: Spelling, answer: Answer) -> list[str]:
    """Return the spellings that can be read, each of which hashes to its own bucket."""
    marks = answer.counts.reshape(len(question.wanted), -1, NIBBLES)
    readings = (
        next((text for text in _readings(each) if cell_hash(text) % question.buckets == bucket), None)
        for bucket, each in zip(question.wanted, marks, strict=True)
    )
    return [text for text in readings if text]


def _readings(marks: Array) -> Iterator[str]:
    """Yield the likeliest texts first: the strongest mark at each place, and then the runners-up at the least sure."""
    level = marks[:4].max(axis=1).mean()  # Every value has a byte and the 0 that ends it.
    places = np.arange(len(marks))
    letters = marks.copy()
    letters[0::2, :2] = -np.inf  # No value has a control character.
    best, second = np.argsort(-letters, axis=1)[:, :2].T
    strongest, margins = letters[places, best], letters[places, best] - letters[places, second]
    # A place that is in use has about the level, and any other about nothing. So this is how likely each length is.
    spelt = np.cumsum(strongest - level / 2)[1:-2:2] + marks[2::2, 0] + marks[3::2, 0]
    for length in 2 + 2 * np.argsort(-spelt)[:2]:
        unsure = np.argsort(margins[:length])[:8].tolist()
        changes = [list(each) for count in range(4) for each in combinations(unsure, count)]
        for changed in heapq.nsmallest(_GUESSES, changes, key=lambda each: margins[each].sum()):
            nibbles = best[:length].copy()
            nibbles[changed] = second[changed]
            with suppress(UnicodeDecodeError):
                if category_key(text := bytes((nibbles[::2] * NIBBLES + nibbles[1::2]).tolist()).decode()) == text:
                    yield text


def deviations_for(delta: float, candidates: int) -> float:
    """Return how many deviations noise passes, in any of so many counts, with a chance of at most `delta`."""
    return -NormalDist().inv_cdf(delta / max(candidates, 1))


def statistics_of(
    values: Sequence[str], examples: Array, records: Answer, holders: Answer | None, deviations: float
) -> TextStatistics:
    """Return a column's statistics. Without `holders` the values are the job's own, and so all are shown.

    The counts are of other values, of gaps, and then of each of the `values`.
    """
    counts = records.draws(examples)
    is_shown = holders.stands_out(deviations)[2:] if holders else np.ones(len(values), bool)
    shown = [at for at in np.argsort(-counts[0, 2:], kind="stable") if is_shown[at]]
    return TextStatistics(
        count=Estimate.of((examples - counts[:, 1]).clip(0)),
        missing=Estimate.of(counts[:, 1].clip(0)),
        values=[Value(value=values[at], count=Estimate.of(counts[:, 2 + at].clip(0))) for at in shown],
        other=Estimate.of((counts[:, 0] + counts[:, 2:][:, ~is_shown].sum(axis=1)).clip(0)),
        threshold=math.ceil(holders.threshold(deviations)) if holders else 0,
    )
