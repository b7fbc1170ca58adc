"""The symbolic batch size.

A model is traced on tensors that have no data and `BATCH` rows. That number is a prime which no real layer has for a
size, so every size that it divides depends on the batch, and shapes stay plain integers throughout the compiler.
Unlike torch's symbolic integers this survives `len(x)`, and it costs nothing to compute with. Where a model's use of
the batch size cannot be read back, the check against PyTorch at several real sizes refuses the program.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

BATCH = 611_953

_MAX_OFFSET = 2  # Enough for Bessel's correction.


def is_batched(size: int) -> bool:
    return size != 0 and size % BATCH == 0


def at(size: int, rows: int) -> int:
    """What `size` comes to when the batch has `rows` rows."""
    return at(size // BATCH, rows) * rows if is_batched(size) else size


def shape_at(shape: Iterable[int], rows: int) -> tuple[int, ...]:
    return tuple(at(size, rows) for size in shape)


class Count(NamedTuple):
    """The number `size + offset`, where `size` depends on the batch."""

    size: int
    offset: int


def as_count(number: float) -> Count | None:
    """Recognise a number that Python or autograd worked out from the batch size, such as the divisor of a mean."""
    if not BATCH - _MAX_OFFSET <= abs(number) < 2**46 or not math.isclose(number, round(number), rel_tol=1e-15):
        return None
    size = round(number / BATCH) * BATCH
    offset = round(number) - size
    return Count(size, offset) if abs(offset) <= _MAX_OFFSET else None
