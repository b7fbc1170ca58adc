"""Training an embedding table on the rows that a task looks up, so that a step costs nothing for the rest.

A program's first stage gives the indices that the batch looks up. Each is replaced by its place in a small table, which
gains the rows that it does not have yet, and the later stages train that small table. The result is the same as for the
whole table, since the packager allows this only if the optimizer leaves alone a row that has had no gradient.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from device_runtime.bundle.manifest import Slot
from device_runtime.errors import DataError
from device_runtime.rows import Rows
from device_runtime.tensors import Array


class TouchedRows:
    """The rows of one table that a task has looked up so far."""

    def __init__(self, name: str, table: Array, holders: Mapping[int, Slot], slots: list[Any]) -> None:
        """`holders` are the weight and the optimizer's states that hold those rows, by their places in `slots`."""
        self._name, self._table, self._holders, self._slots = name, table, holders, slots
        [self._weight] = (place for place, slot in holders.items() if slot.role == "weight")
        self._indices = np.empty(0, np.int64)
        self._ranks = np.zeros(len(table), np.int32)
        """Each row's place in the small table, counted from 1. It is 0 for a row that is not there."""
        for place, slot in holders.items():
            slots[place] = self._fresh(slot, self._indices)

    def places_of(self, indices: Array) -> Array:
        """Return where these rows lie in the small table, after adding those that it lacks."""
        if indices.min() < 0 or indices.max() >= len(self._table):
            wrong = indices[(indices < 0) | (indices >= len(self._table))][0]
            raise DataError(f"an example looks up row {wrong} of {self._name!r}, which has {len(self._table):,} rows")
        if (lacking := indices[self._ranks[indices] == 0]).size:
            new, count = np.unique(lacking), len(self._indices)
            self._indices = np.concatenate([self._indices, new])
            self._ranks[new] = np.arange(count, len(self._indices)) + 1
            for place, slot in self._holders.items():
                self._slots[place] = np.concatenate([self._slots[place], self._fresh(slot, new)])
        return np.asarray(self._ranks[indices] - 1, np.int64, order="C")

    def rewind(self) -> None:
        self._slots[self._weight] = self._table[self._indices]

    def whole(self) -> Array:
        """Return the whole table as it has been trained."""
        table = self._table.copy()
        table[self._indices] = self._slots[self._weight]
        return table

    def change(self) -> Rows:
        """Return the trained table minus the one that the task began with."""
        indices = np.sort(self._indices)
        moved = Rows.of(self._slots[self._weight][self._ranks[indices] - 1] - self._table[indices])
        return Rows(indices[moved.indices], moved.values)

    def _fresh(self, slot: Slot, indices: Array) -> Array:
        if slot.role == "weight":
            return self._table[indices]
        return np.full((len(indices), *self._table.shape[1:]), slot.initial, slot.dtype)
