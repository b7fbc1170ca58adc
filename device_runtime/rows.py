"""Embedding tables by row. An update to a table is zero but in the rows that were looked up, so only those are kept.

Among named tensors, a table that is given by row has only those rows under its own name, and their indices under
`.rows.<name>`. An update has that form in a device's pipeline, on the network and in the host's sum.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from device_runtime.tensors import Array, Tensors

_INDICES = ".rows."  # No name in a `state_dict` begins with a dot.


class Rows(NamedTuple):
    """Some rows of a table that is zero elsewhere."""

    indices: Array
    """Their places in the table, as int64, each larger than the last."""
    values: Array

    @classmethod
    def of(cls, table: Array) -> Self:
        """Return the rows that are not all zeros."""
        indices = np.flatnonzero(table.any(axis=tuple(range(1, table.ndim)))).astype(np.int64)
        return cls(indices, table[indices])

    @property
    def nbytes(self) -> int:
        return self.indices.nbytes + self.values.nbytes

    def named(self, name: str) -> Tensors:
        return {name: self.values, indices_key(name): self.indices}

    def whole(self, shape: tuple[int, ...]) -> Array:
        table = np.zeros(shape, self.values.dtype)
        table[self.indices] = self.values
        return table

    def plus(self, other: "Rows") -> "Rows":
        """Return the sum of both tables, in this one's type. It may overwrite this one's values."""
        indices, values = self
        is_new = indices.searchsorted(other.indices) == indices.searchsorted(other.indices, "right")
        if is_new.any():
            indices = np.sort(np.concatenate([indices, other.indices[is_new]]), kind="stable")
            values = np.zeros((len(indices), *values.shape[1:]), values.dtype)
            values[indices.searchsorted(self.indices)] = self.values
        values[indices.searchsorted(other.indices)] += other.values
        return Rows(indices, values)

    def misfit(self, shape: tuple[int, ...]) -> str | None:
        """Say why these are not rows of a float32 table of this shape, if they are not."""
        indices, values = self
        if indices.dtype != np.int64 or indices.ndim != 1:
            return f"has indices of {indices.dtype} {list(indices.shape)}, and not a vector of int64"
        if (values.dtype, values.shape) != (np.float32, (len(indices), *shape[1:])):
            return f"is {values.dtype} {list(values.shape)}, not float32 {[len(indices), *shape[1:]]}"
        if len(indices) and (indices[0] < 0 or indices[-1] >= shape[0] or (indices[1:] <= indices[:-1]).any()):
            return f"has indices that repeat, are out of order, or lie outside the table's {shape[0]:,} rows"
        return None


def indices_key(name: str) -> str:
    return _INDICES + name


def rows_of(tensors: Mapping[str, Array], name: str) -> Rows | None:
    """Return the tensor of this name, if it is given by row."""
    return Rows(tensors[key], tensors[name]) if (key := indices_key(name)) in tensors and name in tensors else None


def indices_in(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if name.startswith(_INDICES)}


def values_in(tensors: Tensors) -> Tensors:
    """Return the tensors without any indices, which is all that it takes to measure or to scale them."""
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(_INDICES)}


def with_whole_tables(tensors: Tensors, shapes: Mapping[str, tuple[int, ...]]) -> Tensors:
    return {
        name: rows.whole(shapes[name]) if (rows := rows_of(tensors, name)) else tensor
        for name, tensor in values_in(tensors).items()
    }
