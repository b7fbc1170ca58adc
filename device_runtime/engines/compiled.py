"""A bundle's programs as a model that trains. This is the only code that knows how a program's slots are filled.

A task keeps one list of values. Each step fills in its batch, and each stage reads its inputs from the list, and puts
its activations and the new weights and state back.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from device_runtime import mapping
from device_runtime.bundle.archive import Bundle
from device_runtime.bundle.manifest import CARRIED, Lengths, Program, Slot, SplitStep, Stage, with_mu
from device_runtime.engines import ENGINES, import_engine
from device_runtime.engines.interface import NO_PREDICTIONS, Draws, InferenceSession, StepOutput
from device_runtime.engines.self_test import Stream
from device_runtime.engines.tables import TouchedRows
from device_runtime.errors import BundleError, DataError
from device_runtime.interfaces import Batch, by_name, rows_in
from device_runtime.machine import usable_cores
from device_runtime.tensors import Array, Tensors, size_in_bytes

Outputs = dict[tuple[str, str], Array]
"""What a call gives beside new weights and state, by role and name."""

_PASSED = (*CARRIED, "activation")
_MAX_RESIDENT_BYTES = 8_000_000
"""Frozen weights that take more are given back to the system after each stage of a program that is cut."""


class LoadedProgram:
    """One program on an engine, and where each input of each stage comes from."""

    def __init__(
        self, program: Program, sessions: Sequence[InferenceSession], release: Callable[[], None] | None = None
    ) -> None:
        """`release` is called after each stage."""
        self.spec, self._release = program, release
        every = (slot for stage in program.stages for slot in (*stage.inputs, *stage.outputs) if slot.role in _PASSED)
        keys = dict.fromkeys(slot.key for slot in (*program.inputs, *every))
        places = {key: index for index, key in enumerate(keys)}
        last_uses = {slot.key: stage for stage in program.stages for slot in (*stage.inputs, *stage.outputs)}
        self._size = len(places)
        self._stages = [
            _LoadedStage(stage, session, places, last_uses)
            for stage, session in zip(program.stages, sessions, strict=True)
        ]
        self._optimizer = self._stages.pop() if program.accumulation_steps > 1 else None
        self._per_task: list[tuple[int, _Input]] = []
        self._per_batch: list[tuple[int, _Input]] = []
        self._tables: dict[str, dict[int, Slot]] = {}
        for slot in program.inputs:
            if slot.table:
                self._tables.setdefault(slot.table, {})[places[slot.key]] = slot
                continue
            group = self._per_batch if slot.role in ("feature", "label", "random") else self._per_task
            group.append((places[slot.key], _Input(slot)))
        whole = (slot for slot in program.outputs if slot.role == "weight" and not slot.table)
        self.trained = {slot.name: (places[slot.key], slot) for slot in whole}

    def start(self, weights: Tensors, lr: float = 0.0) -> list[Any]:
        """Return a task's list of values, in which those that change with every batch are still empty."""
        slots: list[Any] = [None] * self._size
        for index, slot in self._per_task:
            if slot.role == "weight":
                slots[index] = fitted(weights.get(slot.name), slot, 0)
            elif slot.role == "state":
                slots[index] = np.full(slot.shape_for(0), slot.initial, slot.dtype)
            elif slot.role == "hyperparameter":
                slots[index] = np.array({"lr": lr}[slot.name], slot.dtype)
        return slots

    def start_tables(self, weights: Tensors, slots: list[Any]) -> dict[str, TouchedRows]:
        """Return the tables that the program trains by row, of which `slots` then holds no row yet."""
        return {name: TouchedRows(name, weights[name], holders, slots) for name, holders in self._tables.items()}

    def call(self, slots: list[Any], batch: Batch, draws: Draws, tables: Mapping[str, TouchedRows] = {}) -> StepOutput:
        self.fill(slots, batch, draws)
        return _outcome(self.run(slots, tables))

    def fill(self, slots: list[Any], batch: Batch, draws: Draws) -> None:
        """Put a batch, and fresh random draws, into `slots`."""
        features, labels = batch.get_input(), batch.get_label()
        if not 0 < (rows := rows_in(batch)) <= self.spec.max_batch:
            raise DataError(f"a batch has {rows} rows, but the program takes 1 to {self.spec.max_batch}")
        lengths = lengths_in(self.spec, {"feature": features, "label": labels})
        for index, slot in self._per_batch:
            if slot.role == "random":
                slots[index] = draws.random(slot.shape_for(rows, lengths), np.float32)
            else:
                slots[index] = fitted_part(labels if slot.role == "label" else features, slot, rows, lengths)

    def fill_role(
        self, slots: list[Any], role: str, arrays: Mapping[str, Any], rows: int = 0, lengths: Lengths | None = None
    ) -> None:
        """Put into `slots` the inputs of a role that the caller supplies by name, such as gradients."""
        for index, slot in (*self._per_task, *self._per_batch):
            if slot.role == role:
                slots[index] = fitted(arrays.get(slot.name), slot, rows, lengths)

    def run(self, slots: list[Any], tables: Mapping[str, TouchedRows] = {}) -> Outputs:
        """Run the stages in turn, and carry the new weights and state over into `slots`."""
        outputs: Outputs = {}
        for stage in self._stages:
            stage.run(slots, outputs)
            for place, table in stage.lookups:
                slots[place] = tables[table].places_of(slots[place])
            if self._release:
                self._release()
        return outputs

    def descend(self, slots: list[Any]) -> None:
        """Run the optimizer's stage, if calls only accumulate gradients for it."""
        if self._optimizer:
            self._optimizer.run(slots, {})

    def weights(self, slots: list[Any], start: Tensors) -> Tensors:
        """Return `start` with each weight that the program changes as it stands in `slots`, in its own dtype."""
        return start | {name: slots[at].astype(start[name].dtype, copy=False) for name, (at, _) in self.trained.items()}


class _LoadedStage:
    """A stage's session, and the places in a task's list that it reads and writes."""

    def __init__(
        self,
        stage: Stage,
        session: InferenceSession,
        places: Mapping[tuple[str, str], int],
        last_uses: Mapping[tuple[str, str], Stage],
    ) -> None:
        self._session, outputs = session, list(enumerate(stage.outputs))
        self._reads = [places[slot.key] for slot in stage.inputs]
        self._writes = [(index, places[slot.key]) for index, slot in outputs if slot.role in _PASSED]
        self._gives = [(index, slot.key) for index, slot in outputs if slot.role not in _PASSED]
        self.lookups = [(places[x.key], x.table) for x in stage.outputs if x.table and x.role == "activation"]
        activations = (slot.key for slot in (*stage.inputs, *stage.outputs) if slot.role == "activation")
        self._drops = [places[key] for key in activations if last_uses[key] is stage]

    def run(self, slots: list[Any], given: Outputs) -> None:
        outputs = self._session.run([slots[place] for place in self._reads])
        for index, place in self._writes:
            slots[place] = outputs[index]
        for index, key in self._gives:
            given[key] = outputs[index]
        for place in self._drops:
            slots[place] = None


def _outcome(outputs: Outputs) -> StepOutput:
    scalars = {name: float(value) for (role, name), value in outputs.items() if role == "loss"}
    return StepOutput(scalars.pop("loss"), outputs.get(("prediction", "prediction"), NO_PREDICTIONS), scalars)


class _Input:
    """A slot, with its NumPy type and its shapes worked out once, since every step needs them."""

    def __init__(self, slot: Slot) -> None:
        self.role, self.name, self.initial, self.dtype = slot.role, slot.name, slot.initial, np.dtype(slot.dtype)
        self._free, self._fixed = slot.shape_for, lru_cache(slot.shape_for)

    def shape_for(self, rows: int, lengths: Lengths | None = None) -> tuple[int, ...]:
        return self._free(rows, lengths) if lengths else self._fixed(rows)


def lengths_in(program: Program, parts: Mapping[str, Any]) -> Lengths:
    """Return each free length's size, from the first input that has it. `parts` has each role's array or arrays."""
    lengths: dict[str, int] = {}
    for slot in program.inputs if program.lengths else ():
        part = parts.get(slot.role)
        for name, size in zip(slot.shape, np.shape(_named(part, slot.name)), strict=False):
            if isinstance(name, str) and name not in lengths and (limits := program.lengths.get(name)):
                if not limits.min <= size <= limits.max:
                    raise DataError(
                        f"the {slot.role} {slot.name!r} has length {size:,}, "
                        f"but the program takes {limits.min} to {limits.max:,}"
                    )
                lengths[name] = size
    return lengths


def fitted(data: Any, slot: Slot | _Input, rows: int, lengths: Lengths | None = None) -> Array:
    """Return `data` as an array that fits the slot in a batch of so many `rows`, or raise a DataError."""
    if data is None:
        raise DataError(f"the {slot.role} {slot.name!r} is missing")
    array = np.asarray(data, order="C")
    if array.shape != (shape := slot.shape_for(rows, lengths)) and not _is_one_of(array.shape, shape):
        raise DataError(f"the {slot.role} {slot.name!r} has shape {array.shape}, not {shape}")
    if array.dtype == slot.dtype:
        return array
    if not np.can_cast(array.dtype, slot.dtype, "same_kind"):
        raise DataError(f"the {slot.role} {slot.name!r} is {array.dtype}, but the program takes {slot.dtype}")
    return array.astype(slot.dtype)


def _is_one_of(shape: tuple[int, ...], pattern: tuple[int, ...]) -> bool:
    return len(shape) == len(pattern) and all(wanted in (size, -1) for size, wanted in zip(shape, pattern, strict=True))


def fitted_part(part: Any, slot: Slot | _Input, rows: int, lengths: Lengths | None = None) -> Array:
    """Return the slot's array, fitted. `part` is a batch's input or label: a dict of arrays, or the only one."""
    return fitted(_named(part, slot.name), slot, rows, lengths)


def _named(part: Any, name: str) -> Any:
    return part.get(name) if isinstance(part, Mapping) else part


class CompiledModel:
    """A bundle's model on an engine. It loads each program on first use, and is for one thread at a time."""

    def __init__(self, bundle: Bundle, engine: str = "onnx", threads: int = 1) -> None:
        if engine not in ENGINES or engine not in bundle.manifest.engines:
            raise BundleError(f"{bundle.path} has no program for {engine}; package it with --engines {engine}")
        self.bundle, self.manifest, self.engine = bundle, bundle.manifest, engine
        self.threads = min(threads, usable_cores())

    def train(self, weights: Tensors, lr: float, draws: Draws) -> "CompiledTraining":
        """Begin a task from `weights`, which are left untouched, with fresh optimizer state."""
        slots = self._train.start(self.bundle.completed(weights), lr)
        return CompiledTraining(self._train, self.bundle.local | weights, slots, draws)

    def train_split(self, weights: Tensors, lr: float, draws: Draws) -> "SplitTraining":
        """Begin a task as `train` does, for a caller that comes between the examples' gradients and the optimizer."""
        return SplitTraining(self._gradient, self._descend, self.bundle.local | weights, self.bundle.frozen, lr, draws)

    def evaluate(self, weights: Tensors, batch: Batch, draws: Draws | None = None) -> StepOutput:
        """Score up to `manifest.evaluate.max_batch` rows, by default with the same draws in every call."""
        return self._evaluate.call(self._evaluate.start(self.bundle.completed(weights)), batch, draws or Stream(0))

    def score(self, inputs: Mapping[str, Any], rows: int) -> Tensors:
        """Return the totals of so many `rows`, from the `inputs` of each role. The bundle must have a `score`."""
        slots, inputs = self._score.start({}), {**inputs, "rows": rows}
        lengths = lengths_in(self._score.spec, inputs)
        for slot in self._score.spec.inputs:
            self._score.fill_role(slots, slot.role, by_name(inputs[slot.role], [slot.name]), rows, lengths)
        return {name: total for (_, name), total in self._score.run(slots).items()}

    def with_proximal_mu(self, mu: float) -> "CompiledModel":
        other = CompiledModel(self.bundle, self.engine, self.threads)
        other.manifest = with_mu(self.manifest, mu)
        return other

    @property
    def runtime(self) -> str:
        """The name and version of the library that runs the programs."""
        return self._module.RUNTIME

    @property
    def _module(self) -> Any:
        return import_engine(self.engine)

    @cached_property
    def _train(self) -> LoadedProgram:
        return self._load(self.manifest.train)

    @cached_property
    def _evaluate(self) -> LoadedProgram:
        return self._load(self.manifest.evaluate)

    @cached_property
    def _score(self) -> LoadedProgram:
        assert self.manifest.score
        return self._load(self.manifest.score)

    @cached_property
    def _gradient(self) -> LoadedProgram:
        return self._load(self._split.gradient, forgetful=True)

    @cached_property
    def _descend(self) -> LoadedProgram:
        return self._load(self._split.descend)

    @property
    def _split(self) -> SplitStep:
        if self.manifest.split is None:
            raise BundleError(f"{self.bundle.path} has no programs for DP-SGD; package it with privacy.mode dp_sgd")
        return self.manifest.split

    def _load(self, program: Program, *, forgetful: bool = False) -> LoadedProgram:
        """Load each file once, however many stages share it."""
        load = partial(self._module.load_forgetful if forgetful else self._module.load, is_frugal=program.is_cut)
        files = [stage.files[self.engine] for stage in program.stages]
        sessions = {file: load(bytes(self.bundle.read(file)), self.threads) for file in dict.fromkeys(files)}
        frozen = size_in_bytes(self.bundle.frozen) if program.is_cut else 0
        release = self.bundle.release if frozen > _MAX_RESIDENT_BYTES else None
        return LoadedProgram(program, [sessions[file] for file in files], release)


class CompiledTraining:
    """The training steps of one task."""

    def __init__(self, program: LoadedProgram, start: Tensors, slots: list[Any], draws: Draws) -> None:
        self._program, self._start, self._slots, self._draws = program, start, slots, draws
        self.accumulated = 0
        self.tables = program.start_tables(start, slots)
        self._has_stepped = False

    def step(self, batch: Batch) -> StepOutput | None:
        """Train on up to `max_batch` rows. A batch under `min_batch` is skipped, and gives None."""
        if rows_in(batch) < self._program.spec.min_batch:
            return None
        outcome = self._program.call(self._slots, batch, self._draws, self.tables)
        self.accumulated += 1
        if self.accumulated == self._program.spec.accumulation_steps:
            self.flush()
        return outcome

    def flush(self) -> None:
        """Make a step of the batches that wait, if any do."""
        if self.accumulated:
            self._program.descend(self._slots)
            if not self._has_stepped:  # No later step reads the weights that the task began with.
                mapping.release(self._start.values())
            self.accumulated, self._has_stepped = 0, True

    def rewind(self, names: Iterable[str]) -> None:
        """Put the named tensors back as they were when the task began."""
        for name in names:
            if name in self.tables:
                self.tables[name].rewind()
            elif name in self._program.trained:
                place, slot = self._program.trained[name]
                self._slots[place] = fitted(self._start[name], slot, 0)

    def weights(self) -> Tensors:
        """Flush, and return every tensor that is not frozen."""
        return self.weights_beside_tables() | {name: table.whole() for name, table in self.tables.items()}

    def weights_beside_tables(self) -> Tensors:
        """Do as `weights` does, but leave out `tables`, each of which it would have to copy whole."""
        self.flush()
        weights = self._program.weights(self._slots, self._start)
        return {name: tensor for name, tensor in weights.items() if name not in self.tables}


class SplitTraining:
    """The training steps of one task, each in two halves: the gradients, and then the optimizer."""

    def __init__(
        self, gradient: LoadedProgram, descend: LoadedProgram, start: Tensors, frozen: Tensors, lr: float, draws: Draws
    ) -> None:
        self._gradient, self._descend, self._start, self._frozen, self._draws = gradient, descend, start, frozen, draws
        self._optimizer = descend.start(frozen | start, lr)
        self._model = gradient.start(frozen | start)

    def gradient(self, example: Batch) -> tuple[StepOutput, Tensors]:
        """Return one example's output and gradients. The slots are copied, so no output can feed the next call."""
        slots = self._model.copy()
        self._gradient.fill(slots, example, self._draws)
        outputs = self._gradient.run(slots)
        return _outcome(outputs), {name: array for (role, name), array in outputs.items() if role == "gradient"}

    def descend(self, gradients: Tensors) -> None:
        self._descend.fill_role(self._optimizer, "gradient", gradients)
        self._descend.run(self._optimizer)
        self._model = self._gradient.start(self._frozen | self.weights())

    def weights(self) -> Tensors:
        return self._descend.weights(self._optimizer, self._start)
