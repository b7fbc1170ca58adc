"""Tracing the functions that a bundle holds, as graphs with named slots.

    train(weights, optimizer state, batch, learning rate, random draws) -> outcome, new weights, new state
    evaluate(weights, batch) -> outcome

An outcome is the loss, the objective's further scalars, and the predictions if there are any. For DP-SGD, the first
function is also cut in two:

    gradient(weights, example, random draws) -> loss, prediction, gradients
    descend(weights, optimizer state, gradients, learning rate) -> new weights, new state
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from device_runtime.bundle.manifest import Slot
from device_runtime.specs import DType, Feature, Label
from exporters import ir
from exporters.errors import Unsupported
from exporters.ir import Graph, Shape, Value
from exporters.ir.batch import counts_rows, free_lengths, named_shape, symbolic_shape
from exporters.models.isolation import plain_kernels, preserving_attributes
from exporters.models.step import TorchBatch, TrainStep
from exporters.tracing.ctc import ctc_stand_in
from exporters.tracing.items import item_stand_ins
from exporters.tracing.length_stand_ins import length_stand_ins
from exporters.tracing.optimizer import OptimizerTracer
from exporters.tracing.recorder import Recorder, dtype_of
from exporters.tracing.recurrent import recurrent_stand_ins
from exporters.tracing.selections import Selecting
from exporters.tracing.sites import Locator
from exporters.tracing.stand_ins import stand_ins_for


@dataclass(frozen=True)
class Trace:
    """A graph, with a slot for each of its inputs and outputs."""

    graph: Graph
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]

    def without(self, role: str) -> "Trace":
        """Return the same function with no output of this role."""
        kept = {slot: value for slot, value in zip(self.outputs, self.graph.outputs, strict=True) if slot.role != role}
        return Trace(Graph(self.graph.inputs, tuple(kept.values())), self.inputs, tuple(kept))

    def without_booleans(self) -> "Trace":
        """Return the same function with `int64` slots for `bool` ones, which ExecuTorch's Android API cannot fill."""
        flags = (value for value in self.graph.inputs if value.dtype == "bool")
        wide = {value: ir.placeholder(value.attrs["name"], value.shape, "int64") for value in flags}
        outputs = self.graph.substitute({value: ir.cast(number, "bool") for value, number in wide.items()}).outputs
        graph = Graph(
            tuple(wide.get(value, value) for value in self.graph.inputs),
            tuple(ir.cast(value, "int64") if value.dtype == "bool" else value for value in outputs),
        )
        return Trace(graph, tuple(map(_widened, self.inputs)), tuple(map(_widened, self.outputs)))


def _widened(slot: Slot) -> Slot:
    return slot.replace(dtype="int64") if slot.dtype == "bool" else slot


def trace_training(step: TrainStep) -> Trace:
    optimizer = OptimizerTracer(step)
    with _tracing(step, training=True) as tracer:
        tensors = tracer.weights(trainable=True)
        optimizer.step(tracer, tensors, step.gradients(tracer.score(tensors), tensors))
        return tracer.finish()


def trace_accumulation(step: TrainStep) -> tuple[Trace, Trace]:
    """Trace a batch that only adds its gradients to the state, and then the optimizer's step on them."""
    optimizer = OptimizerTracer(step)
    with _tracing(step, training=True) as tracer:
        tensors = tracer.weights(trainable=True)
        gradients = step.gradients(tracer.score(tensors), tensors)
        optimizer.accumulate(tracer, tensors, gradients)
        batch = tracer.finish()
    with _tracing(step, training=True) as tracer:
        optimizer.step_on_accumulated(tracer, tracer.weights(trainable=True), list(gradients))
        return batch, tracer.finish()


def trace_gradient(step: TrainStep) -> Trace:
    with _tracing(step, training=True) as tracer:
        tensors = tracer.weights(trainable=True)
        for name, gradient in step.gradients(tracer.score(tensors, with_scalars=False), tensors).items():
            tracer.output("gradient", name, gradient)
        for name, tensor in tensors.items():
            tracer.output("weight", name, tensor)
        return tracer.finish()


def trace_descent(step: TrainStep, names: Sequence[str]) -> Trace:
    """Trace the optimizer alone, on the weights with these names."""
    optimizer = OptimizerTracer(step)
    with _tracing(step, training=True) as tracer:
        tensors = tracer.weights(trainable=True)
        optimizer.step(tracer, tensors, {name: tracer.input("gradient", name, tensors[name].shape) for name in names})
        return tracer.finish()


def trace_evaluation(step: TrainStep) -> Trace:
    with _tracing(step, training=False) as tracer, torch.no_grad():
        tracer.score(tracer.weights())
        return tracer.finish()


@contextmanager
def _tracing(step: TrainStep, *, training: bool) -> Iterator["_Tracer"]:
    step.set_mode(training=training)
    module = step.network.module
    is_free = step.trims_packed or any(each.min < each.max for each in step.lengths.values())
    recorder = Recorder(Locator(step.network, step.objective), has_free_lengths=is_free)
    tracer = _Tracer(step, recorder, training=training)
    with (
        preserving_attributes(step.network.layers().values()),  # What a layer caches during a trace has no data.
        plain_kernels(),
        tracer.recorder.recording(),
        stand_ins_for(module),
        ctc_stand_in(tracer.recorder),
        recurrent_stand_ins(module, tracer.recorder, trims=step.trims_packed),
        length_stand_ins() if is_free else nullcontext(),
    ):
        yield tracer


class _Tracer:
    """Names the inputs and outputs of a recording."""

    def __init__(self, step: TrainStep, recorder: Recorder, *, training: bool) -> None:
        self._step, self.recorder, self._is_training = step, recorder, training
        self._own = step.network.tensors() | dict(step.network.placeholders)
        self._inputs: dict[tuple[str, str], tuple[Slot, Value]] = {}
        self._outputs: dict[tuple[str, str], tuple[Slot, Value]] = {}
        self._widened: dict[str, Value] = {}

    def input(self, role: Any, name: str, shape: Shape, dtype: DType = "float32", initial: float = 0.0) -> Tensor:
        return self.recorder.tensor(self._placeholder(role, name, shape, dtype, initial))

    def _placeholder(self, role: Any, name: str, shape: Shape, dtype: ir.DType, initial: float = 0.0) -> Value:
        if (role, name) not in self._inputs:
            value = ir.placeholder(f"{role}.{name}", shape, dtype)
            self._inputs[role, name] = _slot(role, name, value, initial), value
        return self._inputs[role, name][1]

    def _weight(self, name: str, own: Tensor) -> Tensor:
        if name not in self._step.network.stored:
            return self.input("weight", name, own.shape, dtype_of(own))
        parts = (self._placeholder("weight", *part) for part in self._step.network.stored[name].spec.parts)
        self._widened[name] = ir.reshape(ir.widen(*parts, dtype=dtype_of(own)), own.shape)
        return self.recorder.tensor(self._widened[name])

    def output(self, role: Any, name: str, tensor: Tensor) -> None:
        """Add an output, unless it is a weight or a state that has not changed."""
        value = self.recorder.value(tensor)
        if role == "weight" and name in self._widened:
            if value is not self._widened[name]:
                raise Unsupported(f"it writes to {name}, which is frozen", "list it in model.local or model.shared")
            return
        before = self._inputs[role, name][1] if (role, name) in self._inputs else None
        if before and (value.shape, value.dtype) != (before.shape, before.dtype):
            raise Unsupported(f"it changes the shape or the type of {name}", "keep a buffer as it was registered")
        if value is not before:
            self._outputs[role, name] = _slot(role, name, value), value

    def weights(self, trainable: bool = False) -> dict[str, Tensor]:
        return {
            name: self._weight(name, own).requires_grad_(trainable and own.requires_grad)
            for name, own in self._own.items()
            if name not in self._step.network.constants
        }

    def score(self, tensors: dict[str, Tensor], *, with_scalars: bool = True) -> Tensor:
        """Add a batch as inputs, and its outcome as outputs. Return the loss."""
        batch = TorchBatch(self._rows("feature", self._step.network.features), self._rows("label", self._step.labels))
        with item_stand_ins(self.recorder), Selecting(self.recorder):
            loss, predictions, scalars = self._step.score(tensors, batch)
        self.recorder.refuse_strays(loss)
        self.output("loss", "loss", loss)
        if predictions is not None:
            self.output("prediction", "prediction", predictions)
        for name, scalar in scalars.items() if with_scalars else ():
            self.output("loss", name, scalar)
        return loss

    def _rows(self, role: Any, specs: Mapping[str, Feature | Label]) -> dict[str, Tensor]:
        lengths, slots = free_lengths(self._step.lengths), batch_slots(role, specs)
        return {
            slot.name: self.input(role, slot.name, symbolic_shape(slot, lengths), specs[slot.name].dtype)
            for slot in slots
        }

    def finish(self) -> Trace:
        for index, draws in enumerate(self.recorder.draws):
            self._inputs["random", str(index)] = _slot("random", str(index), draws), draws
        outputs = self._outputs.values()
        graph = Graph((), tuple(value for _, value in outputs)).deduplicate()
        if self._is_training and self._step.optimizer.kind is not torch.optim.SGD:
            graph = graph.map(_keeping_zeros)
        needed = set(graph.nodes())
        inputs = [
            (slot, value)
            for key, (slot, value) in self._inputs.items()
            if slot.role != "weight" or value in needed or key in self._outputs
        ]
        graph = Graph(tuple(value for _, value in inputs), graph.outputs)
        return Trace(graph, tuple(slot for slot, _ in inputs), tuple(slot for slot, _ in outputs))


def _keeping_zeros(node: Value, args: tuple[Value, ...]) -> Value:
    """Mark a convolution's gradient whose zeros must be exact, as Adam would turn rounding into a whole step."""
    if node.op not in ("conv_input_grad", "conv_weight_grad"):
        return node.with_args(args)
    return replace(node, args=args, attrs=node.attrs | {"keeps_zeros": True})


def batch_slots(role: Any, specs: Mapping[str, Feature | Label]) -> list[Slot]:
    """Return the slots for a batch of these features or labels."""
    shapes = {name: (spec.length, *spec.shape[1:]) if spec.length else spec.shape for name, spec in specs.items()}
    return [Slot(role=role, name=name, shape=("batch", *shapes[name]), dtype=x.dtype) for name, x in specs.items()]


def _slot(role: Any, name: str, value: Value, initial: float = 0.0) -> Slot:
    if any(counts_rows(size) and size != ir.BATCH for size in value.shape):
        raise Unsupported(f"its {role} merges the batch with another axis", "give one row for each example")
    return Slot(role=role, name=name, shape=named_shape(value.shape), dtype=value.dtype, initial=initial)
