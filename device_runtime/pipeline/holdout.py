"""The examples that a device keeps out of training, to score versions on.

An example is held back if a hash of its features falls below the job's share. So it stays on its side when other rows
or its label change, and its first few copies are on the same side. Further copies count as new observations of a
common input, and are split like any others. Otherwise, where features take few values, some would never be
trained on.

By time, a device holds back its latest examples, but for any that tie with one that trains. A missing time is the
earliest. The device notes the latest time that it has trained on, and scores only later examples. Examples that have no
times at all are taken to be in order.

A stored bundle whose `holdout_by` is `row` splits by row number instead, since its devices have already trained by that
rule. Wherever the order of rows decides, a device records the examples that it trains on, so that it never scores them
even if its rows move.
"""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from device_runtime.bundle.manifest import Manifest
from device_runtime.data.examples import ArrayDataset, ArraySource, all_examples
from device_runtime.interfaces import Batch, Context, Dataset, DataSource, rows_in, take
from device_runtime.pipeline.state import DeviceState
from device_runtime.ragged import Ragged
from device_runtime.tensors import Array, Tensors

_OWNER = "holdout"
_TRAINED, _TRAINED_ON_ALL, _TRAINED_UNTIL = "trained", "trained_on_all", "trained_until"
_GOLDEN = np.uint32(2654435761)
_COPIES_KEPT_TOGETHER = 4


def fingerprints(examples: Batch) -> Array:
    """Return 32 bits for each example: the sum, over its features, of the first four bytes of each one's SHA-256."""
    inputs, total = examples.get_input(), np.zeros(rows_in(examples), np.uint32)
    for feature in inputs.values() if isinstance(inputs, Mapping) else [inputs]:
        total += np.frombuffer(b"".join(hashlib.sha256(row).digest()[:4] for row in _bytes_of(feature)), "<u4")
    return total


def held_by_content(examples: Batch, share: float) -> Array:
    return fingerprints(examples) / 2**32 < share


def _spread_copies(hashes: Array) -> Array:
    """Return the hashes, with each copy past the first few moved on by the golden ratio, to spread them evenly."""
    order = np.argsort(hashes, kind="stable")
    copy = np.empty(len(hashes), np.int64)
    copy[order] = np.arange(1, len(hashes) + 1) - np.searchsorted(hashes[order], hashes[order])
    return hashes + np.maximum(copy - _COPIES_KEPT_TOGETHER, 0).astype(np.uint32) * _GOLDEN


def _bytes_of(feature: Any) -> Any:
    """Return the bytes to hash for each example. Numbers become float32 and -0 becomes 0, however they were stored."""
    if isinstance(feature, Ragged):
        return (_bytes_of(steps[None])[0] for steps in feature)
    values = np.asarray(feature)
    if values.dtype.kind not in "biuf":  # An app's own transform may take text.
        return (repr(row).encode() for row in values.tolist())
    return np.add(values, 0, dtype=np.float32, order="C").astype("<f4", copy=False).reshape(len(values), -1)


class HoldoutSource(DataSource):
    """Splits a device's data into training and test examples for one task, unless it has test examples already."""

    def __init__(self, source: DataSource, manifest: Manifest, state: DeviceState) -> None:
        self._source, self._share, self._rule = source, manifest.holdout or 0.0, manifest.holdout_by
        self._notes = state.kept_by(_OWNER)
        self._new_notes: Tensors = {}
        self._is_strict = bool(manifest.privacy and manifest.privacy.noises_steps)
        """Under DP-SGD no example may move another, so neither copies nor the app's test examples count."""

    def get_dataset(self, dataset_type: str, ctx: Context) -> Dataset:
        if dataset_type not in ("train", "test"):
            return self._source.get_dataset(dataset_type, ctx)
        dataset = self._source.get_dataset("train", ctx)
        if self._is_strict and (examples := _whole(dataset)) is not None:
            is_held = held_by_content(examples, self._share)
            return ArrayDataset(take(examples, is_held if dataset_type == "test" else ~is_held))
        if self._is_strict:
            return ArrayDataset(None)
        if (test := self._own_test(dataset, ctx)) is not None:
            if _TRAINED_ON_ALL not in self._notes:  # If the test examples are removed, no other is fit to score.
                self._new_notes[_TRAINED_ON_ALL] = np.ones((), bool)
            return test if dataset_type == "test" else dataset
        if (examples := _whole(dataset)) is None:
            return ArrayDataset(None)
        is_held, is_unseen, notes = self._split(examples)
        if dataset_type == "test":
            return ArrayDataset(take(examples, is_held & is_unseen & (_TRAINED_ON_ALL not in self._notes)))
        self._new_notes |= notes
        return ArrayDataset(take(examples, ~is_held))

    def _split(self, examples: Batch) -> tuple[Array, Array, Tensors]:
        """Return which examples are held back, which were never trained on, and what to note if the others now are."""
        times = self._source.times if self._rule == "time" and isinstance(self._source, ArraySource) else None
        if times is not None:
            # A device's state holds no float64, so the note has that number's bits.
            noted = self._notes.get(_TRAINED_UNTIL, np.array([-np.inf])).view(np.float64)
            until = np.maximum(noted, np.sort(times)[self._trainable(len(times)) - 1])
            return times > until, times > until, {_TRAINED_UNTIL: until.view(np.int64)}
        hashes, trained = fingerprints(examples), self._notes.get(_TRAINED, np.empty(0, np.int64))
        numbers = np.arange(1, len(hashes) + 1, dtype=np.uint32)
        if self._rule == "time":
            is_held = numbers > self._trainable(len(hashes))
        else:
            is_held = (numbers * _GOLDEN if self._rule == "row" else _spread_copies(hashes)) / 2**32 < self._share
        notes = {} if self._rule == "content" else {_TRAINED: np.union1d(trained, hashes[~is_held])}
        return is_held, ~np.isin(hashes, trained), notes

    def _trainable(self, count: int) -> int:
        """Return how many of `count` examples in order of time are not among the latest."""
        return max(count - math.floor(self._share * count + 0.5), 1)

    def kept_in(self, state: DeviceState) -> DeviceState:
        """Return `state` with the record of what this task has trained on."""
        return state.keeping(_OWNER, self._notes | self._new_notes) if self._new_notes else state

    def _own_test(self, train: Dataset, ctx: Context) -> Dataset | None:
        try:
            test = self._source.get_dataset("test", ctx)
            size = test.size()
        except Exception:  # Raising is an app's only way to say that it has no test examples.
            return None
        # A source may give the same examples whichever it is asked for.
        is_same = test is train or (size == train.size() and _contents(test) == _contents(train))
        return test if size and not is_same else None


def _whole(dataset: Dataset) -> Batch | None:
    return all_examples(dataset) if dataset.size() else None


def _contents(dataset: Dataset) -> list[int]:
    return [] if (examples := _whole(dataset)) is None else sorted(fingerprints(examples).tolist())
