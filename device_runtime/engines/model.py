"""A bundle's programs as a model that trains: the only code that knows how slots are filled."""

import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from device_runtime.bundle.archive import Bundle
from device_runtime.bundle.manifest import Program, Slot
from device_runtime.engines.session import Session
from device_runtime.errors import BundleError, DataError
from device_runtime.pipeline.interfaces import Batch
from device_runtime.tensors import Array, Tensors


class Outcome(NamedTuple):
    """What the model made of one batch, before any update."""

    loss: float
    predictions: Array


class CompiledModel:
    """Loads each program on first use. Not safe to share between threads."""

    def __init__(self, bundle: Bundle, engine: str = "onnx") -> None:
        if engine not in bundle.manifest.engines:
            raise BundleError(f"{bundle.path} has no program for {engine}; package it with --engines {engine}")
        self.bundle, self.manifest, self.engine = bundle, bundle.manifest, engine
        self._sessions: dict[str, Session] = {}

    def train(self, weights: Tensors, lr: float, draws: np.random.Generator) -> "Training":
        """Begin a task from `weights`, which are left untouched, with fresh optimizer state."""
        return Training(self._session(self.manifest.train), self.manifest.train, self._with_frozen(weights), lr, draws)

    def evaluate(self, weights: Tensors, batch: Batch) -> Outcome:
        """Score up to `manifest.evaluate.max_batch` rows."""
        raise NotImplementedError


class Training:
    """One task's run of steps."""

    def step(self, batch: Batch) -> Outcome | None:
        """Train on up to `max_batch` rows. A batch under `min_batch` is skipped, and gives None."""
        raise NotImplementedError

    def weights(self) -> Tensors:
        """Each tensor that is not frozen, as it stands. Valid until the model next trains."""
        raise NotImplementedError
