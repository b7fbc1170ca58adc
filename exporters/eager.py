"""A training step run by PyTorch itself, behind the interface of a compiled model.

`EagerModel` is the reference, whose answers every program must give. `TorchModel` is the emulator's `torch` engine: it
wraps the reference, and holds the user's module to what a program promises, that no task affects another.
"""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from device_runtime import narrow
from device_runtime.bundle.archive import Bundle
from device_runtime.bundle.manifest import Lengths, Manifest, Program
from device_runtime.engines.compiled import fitted_part, lengths_in
from device_runtime.engines.interface import NO_PREDICTIONS, Draws, StepOutput
from device_runtime.engines.self_test import Stream
from device_runtime.errors import EdgeError, first_line
from device_runtime.interfaces import Batch, by_name, rows_in
from device_runtime.mapping import release
from device_runtime.metrics.metric import summarise
from device_runtime.specs import Feature, Label
from device_runtime.tensors import Array, Tensors
from exporters.errors import CompileError
from exporters.models.isolation import plain_kernels, seeded
from exporters.models.step import BoundModel, Outcome, TorchBatch, TrainStep
from exporters.models.writes import WriteTracker, are_equal
from exporters.torch_internals import write_count
from exporters.tracing.recurrent import drops_out_between_layers, recurrent_stand_ins
from exporters.tracing.sites import Locator
from exporters.tracing.stand_ins import GivenDraws

_MAX_COMPARED = 1 << 20
"""A frozen tensor of up to this many elements is compared by value after each step of an uncompiled model."""


@dataclass(frozen=True)
class EagerModel:
    """The reference. For a tensor that the given `weights` lack, such as a frozen one, it uses the module's own."""

    step: TrainStep
    device: str = "cpu"
    """The device that the step's modules are on already."""
    manifest: Manifest | None = None
    """With a manifest, a step takes as many random numbers as its programs do, which may be more than it uses."""

    def train(self, weights: Tensors, lr: float, draws: Draws | None) -> "EagerTraining":
        """Start a task. Without `draws`, random operators use torch's own generator, which is quicker."""
        return EagerTraining(self, weights, lr, draws)

    train_split = train

    def with_proximal_mu(self, mu: float) -> "EagerModel":
        return replace(self, step=replace(self.step, proximal_mu=mu))

    def evaluate(self, weights: Tensors, batch: Batch, draws: Draws | None = None) -> StepOutput:
        tensors = self.as_tensors(weights)
        with plain_kernels(), torch.no_grad():
            output = _output(self.score(tensors, batch, draws or Stream(0), training=False))
        return output._replace(predictions=as_evaluated(self.manifest, output.predictions, batch))

    def as_tensors(self, weights: Tensors) -> dict[str, Tensor]:
        """Copy weights into the module's own types. An observer with only its placeholders starts as it was built."""
        network, own = self.step.network, self.step.network.tensors()
        tensors = {}
        for name, array in weights.items():
            like = own[name]
            tensors[name] = torch.tensor(array, dtype=like.dtype, device=self.device, requires_grad=like.requires_grad)
            release([array])
        return tensors | {name: own[name].clone() for name in _layers_holding(tensors, network.placeholders, network)}

    def score(self, tensors: dict[str, Tensor], batch: Batch, draws: Draws | None, *, training: bool = True) -> Outcome:
        """Run the objective, with the random numbers that a program would take from `draws`."""
        step, device, module = self.step, self.device, self.step.network.module
        step.set_mode(training=training)
        features = _as_inputs(batch.get_input(), step.network.features, device)
        given = TorchBatch(features, _as_inputs(batch.get_label(), step.labels, device))
        draws = draws if step.allows_stand_ins and self._may_draw(training) else None
        pads = step.allows_stand_ins and drops_out_between_layers(module)
        with (
            _keeping_data_out(step.unlisted, step.network.tensors() | tensors, given.tensors())
            if step.unlisted
            else nullcontext(),
            GivenDraws(partial(_draw, draws, self._slots(batch, training), device)) if draws else nullcontext(),
            recurrent_stand_ins(module, trims=step.trims_packed) if pads else nullcontext(),
        ):
            return step.score(tensors, given)

    def _may_draw(self, training: bool) -> bool:
        """Whether to watch for random operators, which slows every other. A compiled program shows if there are any."""
        if not (self.manifest and self.manifest.engines):
            return True
        program = self.manifest.train if training else self.manifest.evaluate
        return any(slot.role == "random" for stage in program.stages for slot in stage.inputs)

    def _slots(self, batch: Batch, training: bool) -> Iterator[tuple[int, ...]]:
        """Yield the shape of each slot in which a program takes random numbers for this batch."""
        if self.manifest:
            program = self.manifest.train if training else self.manifest.evaluate
            rows, lengths = rows_in(batch), _lengths(program, batch)
            yield from (slot.shape_for(rows, lengths) for slot in program.inputs if slot.role == "random")


class EagerTraining:
    """One task's weights and optimizer state."""

    def __init__(self, model: EagerModel, weights: Tensors, lr: float, draws: Draws | None) -> None:
        self._model, self._step, self._draws = model, model.step, draws
        self._weights, self._tensors = weights, model.as_tensors(weights)
        trained = {name: tensor for name, tensor in self._tensors.items() if tensor.requires_grad}
        self._optimizer = model.step.optimizer.build(trained, lr)
        self._start: dict[str, Tensor] = {}
        self._waiting: dict[str, Tensor] = {}
        self.accumulated = self._rows = 0

    def step(self, batch: Batch) -> StepOutput:
        with plain_kernels():
            outcome = self._model.score(self._tensors, batch, self._draws)
            self._accumulate(self._step.gradients(outcome.loss, self._tensors), rows_in(batch))
        if self.accumulated == self._step.optimizer.accumulation_steps:
            self.flush()
        return _output(outcome)

    def flush(self) -> None:
        if self.accumulated:
            gradients, rows, self._waiting, self.accumulated, self._rows = self._waiting, self._rows, {}, 0, 0
            self._descend({name: total / rows for name, total in gradients.items()} if rows else gradients)

    def can_step(self, batch: Batch) -> bool:
        """Whether PyTorch takes this batch. Trying it changes nothing."""
        copies = {name: tensor.detach().clone() for name, tensor in self._tensors.items()}
        with plain_kernels(), torch.no_grad(), suppress(Exception):
            self._model.score(copies, batch, None)
            return True
        return False

    def gradient(self, example: Batch) -> tuple[StepOutput, Tensors]:
        with plain_kernels():
            outcome = self._model.score(self._tensors, example, self._draws)
            found = self._step.gradients(outcome.loss, self._tensors)
        gradients = {
            name: (found[name] if name in found else torch.zeros_like(tensor)).numpy(force=True)
            for name, tensor in self._tensors.items()
            if tensor.requires_grad
        }
        return _output(outcome._replace(scalars={})), gradients

    def descend(self, gradients: Tensors) -> None:
        self._descend({name: torch.tensor(array, device=self._model.device) for name, array in gradients.items()})

    def weights(self) -> Tensors:
        self.flush()
        network = self._step.network
        unset = _layers_holding(self._tensors, network.tensors() if network.placeholders else {}, network)
        return {
            name: start if name in unset else self._tensors[name].numpy(force=True).astype(start.dtype, copy=False)
            for name, start in self._weights.items()
        }

    def _accumulate(self, gradients: dict[str, Tensor], rows: int) -> None:
        """Add a batch's gradients to those that wait for a step. `_rows` stays 0 unless they need to be weighted."""
        spec = self._step.optimizer
        if spec.accumulation_steps > 1 and not spec.sums_batches:
            gradients = {name: gradient * rows for name, gradient in gradients.items()}
            self._rows += rows
        for name, gradient in gradients.items():
            self._waiting[name] = self._waiting[name] + gradient if name in self._waiting else gradient
        self.accumulated += 1

    def _descend(self, gradients: dict[str, Tensor]) -> None:
        if mu := self._step.proximal_mu:
            # A weight stays put until its first gradient. From then on it is pulled back, even if a batch skips it.
            self._start |= {name: self._tensors[name].detach().clone() for name in gradients if name not in self._start}
            gradients = {
                name: gradients.get(name, 0) + mu * (self._tensors[name].detach() - start)
                for name, start in self._start.items()
            }
        self._step.set_gradients(self._tensors, gradients)
        self._optimizer.step()
        for tensor in self._tensors.values():
            tensor.grad = None  # It would take memory all through the next backward pass.


def as_evaluated(manifest: Manifest | None, predictions: Array, batch: Batch) -> Array:
    """Return a batch's predictions as the manifest's `evaluate` gives them, which may be as a summary."""
    if not (manifest and manifest.summarised):
        return predictions
    (targets,) = by_name(batch.get_label(), manifest.labels).values()
    return summarise(manifest.label, predictions, np.asarray(targets), manifest.summary_columns)


def _layers_holding(tensors: Mapping[str, Tensor], values: Mapping[str, Tensor], network: BoundModel) -> set[str]:
    """Return the names that have placeholders, for each layer in which all such tensors equal their `values`."""
    layers = {name: name.rpartition(".")[0] for name in network.placeholders}
    others = {layer for name, layer in layers.items() if not tensors[name].cpu().equal(values[name].cpu())}
    return {name for name, layer in layers.items() if layer not in others}


def _as_inputs(part: Any, specs: Mapping[str, Feature | Label], device: str) -> dict[str, Tensor]:
    """Return a batch's input or label as tensors. Booleans may come as the integers that fill a program's slot."""
    arrays = by_name(part, specs)
    return {
        name: torch.tensor(arrays[name], dtype=torch.bool if spec.dtype == "bool" else None, device=device)
        for name, spec in specs.items()
    }


def _output(outcome: Outcome) -> StepOutput:
    loss, predictions, scalars = outcome
    arrays = NO_PREDICTIONS if predictions is None else predictions.numpy(force=True)
    return StepOutput(loss.item(), arrays, {name: scalar.item() for name, scalar in scalars.items()})


@contextmanager
def _keeping_data_out(names: frozenset[str], tensors: Mapping[str, Tensor], batch: list[Tensor]) -> Iterator[None]:
    """Refuse a step that writes anything derived from the `batch` to the tensors with these `names`."""
    with WriteTracker() as writes:
        writes.taint(batch)
        yield
    if reached := [name for name in names if writes.has_data(tensors[name])]:
        raise CompileError(
            f"the model writes to {min(reached)!r} from its examples on some batches; list it in model.local, "
            "to keep it on each device, or in model.shared, to upload it"
        )


def _lengths(program: Program, batch: Batch) -> Lengths:
    return lengths_in(program, {"feature": batch.get_input(), "label": batch.get_label()})


def _draw(draws: Draws, slots: Iterator[tuple[int, ...]], device: str, shape: Sequence[int]) -> Tensor:
    count = math.prod(shape)
    drawn = draws.random((max(count, math.prod(next(slots, shape))),), np.float32)
    return torch.from_numpy(drawn[:count].reshape(tuple(shape))).to(device)


class ModelFailed(EdgeError):
    """The user's module raised, or did something that would make one device's task depend on another's."""


class TorchModel:
    """The `torch` engine. It takes over `step` and moves it to `device`, and is not safe to share between threads."""

    engine = "torch"

    def __init__(self, bundle: Bundle, step: TrainStep, device: str = "cpu") -> None:
        self.bundle, self.manifest = bundle, bundle.manifest
        self._module = _GuardedModule(bundle, step, device)
        step = replace(step, unlisted=frozenset()) if self.manifest.engines else step
        self._eager = EagerModel(step, device, self.manifest)
        # Only a trace can show that no branch draws. Watching for draws costs a call to Python for each operator.
        self._may_draw = not self.manifest.engines or any(slot.role == "random" for slot in self.manifest.train.inputs)

    def train(self, weights: Tensors, lr: float, draws: Draws) -> "TorchTraining":
        eager = self._eager.train(self._changing(weights), lr, draws if self._may_draw else None)
        # The seeds come from a copy of `draws`, since one draw more than a program makes would change the shuffle.
        seeds = np.random.default_rng(copy.deepcopy(draws).random((4,), np.float32).view(np.uint32))
        return TorchTraining(eager, self._module, self.manifest.train, seeds)

    train_split = train

    def evaluate(self, weights: Tensors, batch: Batch, draws: Draws | None = None) -> StepOutput:
        batch = _fit(batch, self.manifest.evaluate)
        with self._module.running(seed=0):
            return self._eager.evaluate(self._changing(weights), batch, draws)

    def with_proximal_mu(self, mu: float) -> "TorchModel":
        other = copy.copy(self)
        other._eager = self._eager.with_proximal_mu(mu)  # noqa: SLF001
        return other

    def _changing(self, weights: Tensors) -> Tensors:
        given = self.bundle.local | weights
        return {spec.name: given[spec.name] for spec in self.manifest.weights if spec.kind != "frozen"}


class TorchTraining:
    """One task on the `torch` engine, which fits each batch and skips a short one as a program would."""

    def __init__(
        self, eager: EagerTraining, module: "_GuardedModule", program: Program, seeds: np.random.Generator
    ) -> None:
        self._eager, self._module, self._program, self._seeds = eager, module, program, seeds

    def step(self, batch: Batch) -> StepOutput | None:
        batch = _fit(batch, self._program)
        if rows_in(batch) < self._program.min_batch and not self._takes_one_row(batch):
            return None
        with self._module.running(int(self._seeds.integers(2**32))):
            return self._eager.step(batch)

    @property
    def accumulated(self) -> int:
        return self._eager.accumulated

    def flush(self) -> None:
        self._eager.flush()

    def _takes_one_row(self, batch: Batch) -> bool:
        """Whether an uncompiled model trains on this row, as a BatchNorm over a sequence of two steps or more can."""
        with self._module.running(seed=0):
            return not self._program.engines and self._eager.can_step(batch)

    def gradient(self, example: Batch) -> tuple[StepOutput, Tensors]:
        example = _fit(example, self._program)
        with self._module.running(int(self._seeds.integers(2**32))):
            return self._eager.gradient(example)

    def descend(self, gradients: Tensors) -> None:
        self._eager.descend(gradients)

    def weights(self) -> Tensors:
        return self._eager.weights()


class _GuardedModule:
    """Keeps constant what stays in the module between tasks: frozen tensors, and buffers outside the `state_dict`."""

    def __init__(self, bundle: Bundle, step: TrainStep, device: str) -> None:
        network = step.network
        for root in network.roots().values():
            root.to(device)
        self._locator, self._arrays = Locator(network, step.objective), bundle.frozen
        self._frozen = {spec.name: spec for spec in bundle.manifest.weights if spec.kind == "frozen"}
        changing = network.caches | {spec.name for spec in bundle.manifest.weights if spec.kind != "frozen"}
        self._fixed = {name: own for name, own in network.all_tensors().items() if name not in changing}
        self._places = {name: network.owner(name) for name in self._fixed}
        for tensor in self._fixed.values():
            tensor.requires_grad_(False)
        self._values = {name: own.clone() for name, own in self._fixed.items() if name not in self._frozen}
        self._versions = {name: self._restore(name) for name in self._fixed if name in self._frozen}
        if not bundle.manifest.engines:  # A write through `.data` or NumPy leaves a tensor's version as it was.
            self._values |= {name: own.clone() for name, own in self._fixed.items() if own.numel() <= _MAX_COMPARED}

    @contextmanager
    def running(self, seed: int) -> Iterator[None]:
        """Run the user's code under `seed`. Undo and refuse any write to a constant, and say where an error arose."""
        try:
            with seeded(seed):
                yield
        except EdgeError:
            raise
        except (Exception, SystemExit) as error:
            reason = first_line(error)
            raise ModelFailed(f"{self._locator.of_error(error)} fails with {type(error).__name__}: {reason}") from error
        finally:
            written = [name for name in self._fixed if self._is_written(name)]
            self._versions |= {name: self._restore(name) for name in written}
        if written:
            raise ModelFailed(
                f"the model writes to {written[0]!r} on some batches only, so it was taken for a constant; "
                "name it in model.local, to keep it on each device, or in model.shared, to upload it"
            )

    def _is_written(self, name: str) -> bool:
        tensor = self._fixed[name]
        if getattr(*self._places[name]) is not tensor:
            return True
        if name in self._values:
            return not are_equal(tensor, self._values[name])
        return write_count(tensor) != self._versions[name]

    def _restore(self, name: str) -> int:
        tensor = self._fixed[name]
        value = self._values.get(name)
        value = torch.tensor(narrow.tensor_of(self._frozen[name], self._arrays)) if value is None else value
        (tensor if tensor.shape == value.shape else tensor.resize_(value.shape)).copy_(value)
        setattr(*self._places[name], tensor)
        return write_count(tensor)


def _fit(batch: Batch, program: Program) -> Batch:
    """Give a batch the shapes and types that a program would insist on."""
    rows, lengths = rows_in(batch), _lengths(program, batch)
    features, labels = (
        {slot.name: fitted_part(part, slot, rows, lengths) for slot in program.inputs if slot.role == role}
        for role, part in (("feature", batch.get_input()), ("label", batch.get_label()))
    )
    return Batch(features, labels)
