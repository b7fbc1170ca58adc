"""Reading and accumulating at computed positions. Indices are never negative."""

from exporters.ir.movement import resized
from exporters.ir.value import Value


def take(x: Value, index: Value, axis: int) -> Value:
    """Whole slices of `x`, as `numpy.take` gives them."""
    axis %= x.rank
    return Value("take", (x, index), resized(x.shape, axis, *index.shape), x.dtype, {"axis": axis})


def add_rows(x: Value, index: Value, rows: Value) -> Value:
    """`x`, with each of `rows` added to the row that the vector `index` names."""
    return Value("add_rows", (x, index, rows), x.shape, x.dtype)


def gather(x: Value, index: Value, axis: int) -> Value:
    """Single elements, as `torch.gather` gives them."""
    return Value("gather", (x, index), index.shape, x.dtype, {"axis": axis % x.rank})


def scatter(x: Value, index: Value, source: Value, axis: int, *, add: bool) -> Value:
    """As `torch.scatter` or `torch.scatter_add`, with `source` the shape of `index`."""
    return Value("scatter", (x, index, source), x.shape, x.dtype, {"axis": axis % x.rank, "add": add})
