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
        self._places: dict[int, int] = {}
        """Each such row's place in the small table, in the order of those places."""
        for place, slot in holders.items():
            slots[place] = self._fresh(slot, [])

    def places_of(self, indices: Array) -> Array:
        """Return where these rows lie in the small table, after adding those that it lacks."""
        rows, places = indices.ravel().tolist(), self._places
        if new := [row for row in dict.fromkeys(rows) if row not in places]:
            if wrong := [row for row in new if not 0 <= row < len(self._table)]:
                count = len(self._table)
                raise DataError(f"an example looks up row {wrong[0]} of {self._name!r}, which has {count:,} rows")
            places.update({row: place for place, row in enumerate(new, len(places))})
            for place, slot in self._holders.items():
                self._slots[place] = np.concatenate([self._slots[place], self._fresh(slot, new)])
        return np.array([places[row] for row in rows], np.int64).reshape(indices.shape)

    def rewind(self) -> None:
        self._slots[self._weight] = self._table[list(self._places)]

    def whole(self) -> Array:
        """Return the whole table as it has been trained."""
        table = self._table.copy()
        table[list(self._places)] = self._slots[self._weight]
        return table

    def change(self) -> Rows:
        """Return the trained table minus the one that the task began with."""
        indices = np.fromiter(self._places, np.int64)
        order = indices.argsort()
        moved = Rows.of((self._slots[self._weight] - self._table[indices])[order])
        return Rows(indices[order[moved.indices]], moved.values)

    def _fresh(self, slot: Slot, indices: list[int]) -> Array:
        if slot.role == "weight":
            return self._table[indices]
        return np.full((len(indices), *self._table.shape[1:]), slot.initial, slot.dtype)
