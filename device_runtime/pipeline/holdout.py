"""The examples that a device keeps out of training, to score versions on.

An example is held back if a hash of its features falls below the job's share. So it stays on its side when other rows
or its label change, and its first few copies are on the same side. Further copies count as new observations of a
common input, and are split like any others. Otherwise, where features take few values, some would never be
trained on.

A stored bundle whose `holdout_by` is `row` splits by row number instead, since its devices have already trained by that
rule. There a device records the examples that it trains on, so that it never scores them even if its rows move.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from device_runtime.bundle.manifest import Manifest
from device_runtime.data.examples import ArrayDataset, all_examples
from device_runtime.interfaces import Batch, Context, Dataset, DataSource, rows_in, take
from device_runtime.pipeline.state import DeviceState
from device_runtime.ragged import Ragged
from device_runtime.tensors import Array, Tensors

_OWNER = "holdout"
_TRAINED, _TRAINED_ON_ALL = "trained", "trained_on_all"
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
        self._source, self._share, self._by_row = source, manifest.holdout or 0.0, manifest.holdout_by == "row"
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
        hashes = fingerprints(examples)
        draws = np.arange(1, len(hashes) + 1, dtype=np.uint32) * _GOLDEN if self._by_row else _spread_copies(hashes)
        is_held, trained = draws / 2**32 < self._share, self._notes.get(_TRAINED, np.empty(0, np.int64))
        if dataset_type == "test":
            is_unseen = ~np.isin(hashes, trained) & (_TRAINED_ON_ALL not in self._notes)
            return ArrayDataset(take(examples, is_held & is_unseen))
        if self._by_row:
            self._new_notes[_TRAINED] = np.union1d(trained, hashes[~is_held])
        return ArrayDataset(take(examples, ~is_held))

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
