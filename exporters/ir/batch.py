"""The symbolic batch size.

A model is traced on tensors that have no data and `BATCH` rows. That number is a prime which no real layer has for a
size, so every size that it divides depends on the batch, and shapes stay plain integers throughout the compiler. Unlike
torch's symbolic integers this survives `len(x)`, and it costs nothing to compute with. If a model uses the batch size
in a way that cannot be recognised, the check against PyTorch at several real sizes refuses the program.

A size that also depends on a free length is a polynomial (`exporters.ir.lengths`), with the batch in its coefficients.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from device_runtime.bundle import manifest
from device_runtime.bundle.manifest import FreeLength, Lengths, Slot
from exporters.ir.lengths import Length, evaluate, extremes, is_free, lengths_in, terms_of

BATCH = 611_953
_MAX_OFFSET = 2
"""A count may differ from a multiple of the batch by this much, which is enough for Bessel's correction."""


def is_batched(size: int) -> bool:
    """Whether a size may differ from batch to batch, with the number of rows or with a free length."""
    return is_free(size) or (size != 0 and size % BATCH == 0)


def counts_rows(size: int) -> bool:
    """Whether a size depends on the number of rows."""
    return any(is_batched(count) for _, count in terms_of(size))


def size_at(size: int, rows: int, lengths: Lengths | None = None) -> int:
    """Return the real value of a symbolic `size` in a batch of so many `rows`. Without `lengths`, return its most."""
    if not is_free(size):
        return size_at(size // BATCH, rows) * rows if is_batched(size) else size
    values = lengths or {each.name: each.size for each in lengths_in(size)}
    return extremes(evaluate(size, values, number=lambda count: size_at(count, rows)))[1]


def shape_at(shape: Iterable[int], rows: int, lengths: Lengths | None = None) -> tuple[int, ...]:
    return tuple(size_at(size, rows, lengths) for size in shape)


def computed(size: int, part: Callable[[int], Any], **operations: Callable[..., Any]) -> Any:
    """Compute a size in a program, by its `operations`. `part` gives a simpler size, such as the batch or a length."""
    if not is_free(size):
        return operations["mul"](part(BATCH), part(size // BATCH))
    return evaluate(size, {each.name: part(each.size) for each in lengths_in(size)}, number=part, **operations)


def enclosing_shape(count: int) -> tuple[int, ...]:
    """Return a shape that a slot can declare, `[batch, *lengths, n]` or part of it, with at least `count` elements."""
    rows = (BATCH,) if counts_rows(count) else ()
    count //= math.prod(rows)
    lengths = [each.size for factor in terms_of(count)[0][0] for each in factor.lengths if not each.is_measured]
    unit = math.prod(lengths)
    return (*rows, *lengths, extremes((count + unit - 1) // unit)[1])


def free_lengths(ranges: Mapping[str, FreeLength]) -> list[Length]:
    return [Length(name, each.min, each.max) for name, each in ranges.items()]


def symbolic_shape(slot: Slot, lengths: Iterable[Length] = ()) -> tuple[int, ...]:
    """Return the shape of the value in a slot, whose free lengths are among `lengths`."""
    return slot.shape_for(BATCH, {each.name: each.size for each in lengths})


def named_shape(shape: Iterable[int]) -> tuple[int | str, ...]:
    """Return a shape as a slot declares it, with names for the batch size and the free lengths."""
    shape = tuple(shape)
    names = {BATCH: manifest.BATCH} | {each.size: each.name for each in lengths_in(*shape) if not each.is_measured}
    return tuple(names.get(size, manifest.ANY if is_batched(size) else size) for size in shape)


class BatchCount(NamedTuple):
    """The number `size + offset`, where `size` depends on the batch."""

    size: int
    offset: int


def as_count(number: float) -> BatchCount | None:
    """Recognise a number that Python or autograd worked out from the batch size, such as the divisor of a mean."""
    if not BATCH - _MAX_OFFSET <= abs(number) < 2**46 or not math.isclose(number, round(number), rel_tol=1e-15):
        return None
    size = round(number / BATCH) * BATCH
    offset = round(number) - size
    return BatchCount(size, offset) if abs(offset) <= _MAX_OFFSET else None
