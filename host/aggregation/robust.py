"""Aggregators that need a round's updates one by one: the median, the trimmed mean, and a user's own.

The two built-in rules work coordinate by coordinate (Yin, Chen, Ramchandran and Bartlett, 2018). While no more updates
are hostile than a side drops, each value of the result lies within the range of the honest ones.

The updates wait on disk, in an `UpdateSpool`, and are reduced a slice of columns at a time. So memory is bounded
whatever the cohort.
"""

import logging
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from io import FileIO
from pathlib import Path
from typing import Self, cast

import numpy as np

from device_runtime.config.plugins import Components, PluginFailed, build_own, calling
from device_runtime.errors import EdgeError, TemporaryError
from device_runtime.tensors import Array, Tensors, is_finite
from host.aggregation.layout import VECTOR, UpdateLayout, bounded
from host.aggregation.mean import Contribution
from host.settings import AGGREGATORS, AggregatorSettings

logger = logging.getLogger(__name__)

_PLACE = "federation.aggregator"

VALUE = np.dtype("<f4")
"""The type of each value in a spool's file."""

SLICE = 1 << 22
"""About how many values are read at a time, unless one column alone has more."""


class Aggregator:
    """From a round's updates to the one that steps the model. Keep nothing between calls: a restart would lose it."""

    by_coordinate: bool = False
    """Whether each value of the result follows from its own column alone. `reduce` is then given a few columns at a
    time, and memory is bounded whatever the cohort."""

    def reduce(self, updates: Array) -> Array:
        """Reduce `[updates, values]` of finite float32 to `[values]`. It may overwrite `updates`.

        There is at least one row, in no promised order. Each is an update's tensors end to end, in order of name.
        """
        raise NotImplementedError("an Aggregator needs a reduce(updates); add one")


class Median(Aggregator):
    by_coordinate = True

    def reduce(self, updates: Array) -> Array:
        return _mean_of_the_middle(updates, dropped=(len(updates) - 1) // 2)


@dataclass(frozen=True)
class TrimmedMean(Aggregator):
    fraction: float
    by_coordinate = True

    def reduce(self, updates: Array) -> Array:
        return _mean_of_the_middle(updates, dropped=int(self.fraction * len(updates)))


def _mean_of_the_middle(updates: Array, dropped: int) -> Array:
    updates.sort(axis=0)  # NumPy sorts with vector instructions, and sooner than it selects.
    middle: Array = updates[dropped : len(updates) - dropped].mean(axis=0, dtype=np.float64)
    return middle


class _CheckedAggregator(Aggregator):
    """A user's own aggregator. Its faults are blamed on the user's file, and never reach the model."""

    def __init__(self, own: Aggregator) -> None:
        self._own, self.by_coordinate = own, own.by_coordinate

    def reduce(self, updates: Array) -> Array:
        shape = updates.shape
        with calling(self._own, _PLACE):
            answer = self._own.reduce(updates)
            update = np.asarray(answer)
        if update.shape != shape[1:] or update.dtype.kind not in "fiu":
            found = f"{update.dtype} {list(update.shape)}" if update.ndim else f"{answer!r:.60}"
            raise self._failure(f"{found} for updates of {list(shape)}; return one number for each column")
        if not is_finite(update):
            raise self._failure("NaN or infinity for finite updates; look for an overflow or a division by zero")
        return update

    def _failure(self, problem: str) -> PluginFailed:
        return PluginFailed(f"{_PLACE}: {type(self._own).__name__}.reduce gave {problem}")


def aggregator_for(settings: AggregatorSettings, cohort: int, components: Components) -> Aggregator:
    if settings.type == "median":
        return Median()
    if settings.type == "trimmed_mean":
        assert settings.fraction is not None
        if settings.fraction and not int(settings.fraction * cohort):
            logger.warning(
                f"{_PLACE}.fraction is {settings.fraction:g}, which drops none of a round's {cohort:,} updates, "
                "so one device can move the model at will; raise it, or devices_per_round"
            )
        return TrimmedMean(settings.fraction)
    return own_aggregator(settings, components)


def own_aggregator(settings: AggregatorSettings, components: Components) -> Aggregator:
    own = build_own(Aggregator, settings.type, settings.args, components, place=_PLACE, built_in=AGGREGATORS)
    return _CheckedAggregator(own)


class UpdateSpool:
    """A round's updates on disk, as the rows of one matrix. It is written by rows, and read by columns.

    The file is opened when first needed. Whatever it holds past `weight` rows is ignored, and overwritten.
    """

    def __init__(self, width: int, open_file: Callable[[], FileIO], weight: int = 0) -> None:
        self.width, self._open_file = width, open_file
        self._row_bytes = width * VALUE.itemsize
        self.weight = weight
        """The number of rows. It is the total's weight, since each update counts once."""

    @classmethod
    def temporary(cls, width: int, folder: Path | None = None) -> Self:
        """Return a spool whose file goes with the last reference to it, or with the process, however that ends."""
        return cls(width, cast(Callable[[], FileIO], partial(tempfile.TemporaryFile, buffering=0, dir=folder)))

    def emptied(self) -> "UpdateSpool":
        """Return an empty spool on the same file. This one stays readable until that one is added to."""
        return UpdateSpool(self.width, self._open_file)

    @cached_property
    def file(self) -> FileIO:
        file = self._open_file()
        weakref.finalize(self, file.close)
        return file

    def append(self, row: Array) -> None:
        unwritten = np.ascontiguousarray(row, VALUE).data.cast("B")
        with self._explaining_faults():
            self._seek(self.weight, 0)
            while unwritten:
                unwritten = unwritten[self.file.write(unwritten) :]
        self.weight += 1

    def rows(self, start: int = 0) -> Iterator[Array]:
        for row in range(start, self.weight):
            with self._explaining_faults():
                values = self._read(row, 0, np.empty(self.width, VALUE))
            yield values

    def columns(self, start: int, stop: int) -> Array:
        block = np.empty((self.weight, stop - start), VALUE)
        with self._explaining_faults():
            if stop - start == self.width:
                return self._read(0, 0, block)
            for row, values in enumerate(block):
                self._read(row, start, values)
        return block

    def mapped(self) -> Array:
        """Return the whole matrix, paged in as it is used. Writing to the array leaves the file as it is."""
        try:
            return np.asarray(np.memmap(self.file, VALUE, "c", shape=(self.weight, self.width)))
        except OSError as error:
            raise PluginFailed(
                f"{_PLACE}: this round's {self.weight * self._row_bytes:,} bytes of updates cannot be mapped at once "
                f"({error.strerror}); lower devices_per_round, or set by_coordinate if the rule allows"
            ) from error

    def require_room(self, rows: int, folder: Path) -> None:
        """Raise unless the disk can hold that many `rows` in all, so that no round is trained for nothing."""
        needed, free = (rows - self.weight) * self._row_bytes, shutil.disk_usage(folder).free
        if needed > free:
            raise TemporaryError(
                f"{_PLACE} keeps a round's {rows:,} updates on disk, which takes {needed:,} more bytes, and {folder} "
                f"has {free:,}; free some, choose another folder, or lower federation.devices_per_round"
            )

    def _seek(self, row: int, column: int) -> None:
        self.file.seek(row * self._row_bytes + column * VALUE.itemsize)

    def _read(self, row: int, column: int, values: Array) -> Array:
        unread = values.data.cast("B")
        self._seek(row, column)
        while unread:
            if not (count := self.file.readinto(unread)):
                raise OSError("their file has been cut short")
            unread = unread[count:]
        return values

    @contextmanager
    def _explaining_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise EdgeError(
                f"{_PLACE} cannot keep a round's updates in the run's folder: {error.strerror or error}. "
                f"Each takes {self._row_bytes:,} bytes; free some of its disk"
            ) from error


@dataclass(frozen=True)
class SpoolingAccumulator:
    """The `Accumulator` of an `Aggregator`. It appends each update to a spool, and reduces them all at the end."""

    rule: Aggregator
    layout: UpdateLayout
    least_weight: int = 1
    """A round of fewer updates than this takes a shorter step, as under `Mean`."""
    clip_norm: float | None = None
    buffer_layout: UpdateLayout | None = None

    def init(self) -> UpdateSpool:
        return UpdateSpool.temporary(self.layout.size)

    def add(self, spool: UpdateSpool, update: Tensors, examples: int | None, scale: float = 1.0) -> UpdateSpool:
        """Append a validated update. `examples` is only the device's word, so it counts for nothing."""
        row = bounded({VECTOR: self.layout.vector(update)}, self.clip_norm, self.buffer_layout)[VECTOR]
        spool.append(row if scale == 1 else scale * row)
        return spool

    def fold(self, contributions: Iterable[Contribution], most: int, folder: Path) -> UpdateSpool:
        """Spool up to `most` updates. The file is in `folder`, since the system's temporary folder is often memory."""
        spool = UpdateSpool.temporary(self.layout.size, folder)
        spool.require_room(most, folder)
        for update, examples, scale in contributions:
            self.add(spool, update, examples, scale)
        return spool

    def merge(self, left: UpdateSpool, right: UpdateSpool) -> UpdateSpool:
        if not left.weight:
            return right
        for row in right.rows():
            left.append(row)
        return left

    def finish(self, spool: UpdateSpool) -> Tensors:
        """Return the aggregator's update, in float64. It is empty if the spool is."""
        if not spool.weight:
            return {}
        rule = self.rule
        update = self._by_slices(spool) if rule.by_coordinate else np.array(rule.reduce(spool.mapped()), np.float64)
        if spool.weight < self.least_weight:
            update *= spool.weight / self.least_weight
        return self.layout.split(update)

    def _by_slices(self, spool: UpdateSpool) -> Array:
        update = np.empty(spool.width)
        step = (SLICE // spool.weight) | 1  # Odd, or a column's values could all contend for one set of the cache.
        for start in range(0, spool.width, step):
            stop = min(start + step, spool.width)
            update[start:stop] = self.rule.reduce(spool.columns(start, stop))
        return update
