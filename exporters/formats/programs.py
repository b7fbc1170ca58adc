"""A trained model as an inference program for an engine, checked on that engine against PyTorch.

The model's code may be long gone, so the bundle's stored graph, run by PyTorch's operators, stands in for it. That
graph is first held against the real model's answers, which the bundle's self-test kept.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

from device_runtime.bundle.archive import PREDICTION, Bundle
from device_runtime.bundle.manifest import Lengths, Manifest, Slot
from device_runtime.columns import METADATA_KEY, as_json
from device_runtime.engines import import_engine, self_test
from device_runtime.engines.self_test import (
    Trial,
    disagreement,
    lasting_fault,
    read_self_test,
    root_mean_square,
    sample,
)
from device_runtime.errors import first_line
from device_runtime.specs import Label
from device_runtime.tensors import Array, Tensors
from exporters import ir
from exporters.backends import backend_for
from exporters.bundle_json import unusable
from exporters.eager import as_evaluated
from exporters.errors import CompileError
from exporters.formats.folding import WeightedGraph, fold, quantize
from exporters.formats.interpreter import interpret
from exporters.formats.prediction import Prediction, load
from exporters.formats.transforms import Transforms
from exporters.ir import Graph, Value
from exporters.ir.batch import named_shape, size_at, symbolic_shape
from exporters.ir.lengths import lengths_in

MAX_ACTIVATION_BYTES = 2 << 30
MAX_WEIGHT_BYTES = 2_000_000_000
"""An ONNX file is one protocol buffer, which ends at 2 GiB."""

_DEFAULT_ROWS, _DEFAULT_BYTES = 1024, 64 << 20
_SMALL_BATCHES = (1, 2, 7)
_LARGE_BATCH = 64
_TOLERANCE = 1e-4
"""The error that an export may have, relative to the root mean square of the predictions."""
_MARGIN = 10
"""How many times PyTorch's own rounding error is allowed on top of that."""

_Inputs = dict[Value, Array]


class Exported(NamedTuple):
    """An exported program, and what an app must know of it."""

    content: bytes
    inputs: list[Slot]
    """The inputs as an app names them, in the order in which the program takes them."""
    outputs: list[Slot]
    max_batch: int | None
    checked_batches: tuple[int, ...]
    drift: dict[str, float | None] | None


def as_program(
    bundle: Bundle,
    state: Tensors,
    transforms: Transforms,
    metadata: dict[str, str],
    engine: str,
    *,
    int8: bool,
    max_batch: int | None,
) -> Exported:
    """Export the weights in `state` as a program. `max_batch` is for ExecuTorch, which plans its memory ahead."""
    load = import_engine(engine).load
    reference = CheckedPrediction(bundle, transforms)
    prediction, weights = reference.prediction, reference.weights(state | bundle.frozen)
    given = prediction.inputs("feature") | prediction.inputs("random")
    folded = fold(WeightedGraph(Graph(tuple(given), prediction.graph.outputs), weights))
    graph = quantize(folded) if int8 else folded.bound()
    if stored_bytes(graph) > MAX_WEIGHT_BYTES:
        raise CompileError("the weights are past the 2 GB that one program holds; use --int8, or --format pytorch")
    bound, sizes = batch_sizes(graph, bundle.manifest, engine, max_batch)
    named_inputs, named_outputs = signature_of(given.values(), prediction)
    emit = backend_for(engine).emit
    if engine == "onnx":
        content = name_onnx(emit(graph, bound), named_inputs, named_outputs, bundle.manifest, metadata)
    else:
        content = emit(graph, bound, metadata)

    session = load(content)
    for rows, inputs in reference.batches(sizes):
        answers = session.run([inputs[value] for value in graph.inputs])
        unrounded = interpret(folded.graph, folded.weights | inputs, rows) if int8 else answers
        fault = fault_against(prediction.graph, weights | inputs, rows, unrounded)
        if fault := fault or (fault_against(graph, inputs, rows, answers) if int8 else None):
            raise CompileError(
                f"the {engine} model does not predict as PyTorch does, so it was not written: {fault}; "
                "export another format"
            )
    labels = bundle.manifest.labels.values() if reference.is_scored else ()
    drift = _drift(answers, unrounded, next(iter(labels)) if len(labels) == 1 else None) if int8 else None
    return Exported(content, named_inputs, named_outputs, bound if engine == "executorch" else None, sizes, drift)


def batch_sizes(graph: Graph, manifest: Manifest, engine: str, max_batch: int | None) -> tuple[int, tuple[int, ...]]:
    """Return the batch size for which a program is planned, and those at which it is checked."""
    bound = max_batch or _default_max_batch(graph, manifest.train.max_batch)
    largest = bound if engine == "executorch" else min(bound, _LARGE_BATCH)
    _check_bound(graph, largest)
    return bound, tuple(sorted({min(rows, largest) for rows in (*_SMALL_BATCHES, largest)}))


def signature_of(inputs: Collection[Slot], prediction: Prediction) -> tuple[list[Slot], list[Slot]]:
    """Name the inputs and the outputs. Features keep the job's names, and any other name gives way to them."""
    taken = {slot.name for slot in inputs if slot.role == "feature"}
    named = [
        slot if slot.role == "feature" else slot.replace(name=_unused_name(f"random_{slot.name}", taken))
        for slot in inputs
    ]
    outputs: list[Slot] = []
    for wanted, value in zip(prediction.names, prediction.graph.outputs, strict=True):
        name = _unused_name(wanted or "output", {slot.name for slot in (*named, *outputs)})
        outputs.append(Slot(role="prediction", name=name, shape=named_shape(value.shape), dtype=value.dtype))
    return named, outputs


def name_onnx(
    program: bytes, inputs: Sequence[Slot], outputs: Sequence[Slot], manifest: Manifest, metadata: dict[str, str]
) -> bytes:
    """Give the program's first inputs and its outputs these slots' names, and add the `metadata`.

    To that it adds the classes, and the columns of a table that make each input.
    """
    import onnx

    from exporters.backends.onnx import graphs_in

    model = onnx.load_model_from_string(program)
    graph = model.graph
    ends = [*graph.input[: len(inputs)], *graph.output]
    public = {end.name: slot.name for end, slot in zip(ends, (*inputs, *outputs), strict=True)}
    taken = set(public.values())

    def renamed(name: str) -> str:
        return public.get(name) or _unused_name(name, taken)

    named: list[Any] = [*graph.initializer, *(end for each in graphs_in(graph) for end in (*each.input, *each.output))]
    for value in named:
        value.name = renamed(value.name)
    for node in (node for each in graphs_in(graph) for node in each.node):
        node.input[:], node.output[:] = map(renamed, list(node.input)), map(renamed, list(node.output))
    graph.name = manifest.name or "model"
    columns = {name: feature.columns for name, feature in manifest.features.items() if feature.columns}
    names = {"classes": manifest.all_classes, "columns": columns}
    metadata = ({METADATA_KEY: as_json(manifest.encodings)} if manifest.encodings else {}) | metadata
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in names.items() if value} | metadata)
    return model.SerializeToString()


def _unused_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _activation_bytes(graph: Graph, rows: int) -> int:
    """Return the peak memory of the tensors that grow with the batch."""
    nodes = [node for node in graph.nodes() if node.is_batched]
    readers = Counter(arg for node in nodes for arg in node.args)
    sizes = {node: size_at(node.size, rows) * np.dtype(node.dtype).itemsize for node in nodes}
    live = peak = 0
    for node in nodes:
        live += sizes[node]
        peak = max(peak, live)
        for arg in node.args:
            readers[arg] -= 1
            live -= 0 if readers[arg] else sizes.get(arg, 0)
    return peak


def _default_max_batch(graph: Graph, trained_on: int) -> int:
    rows = _DEFAULT_ROWS
    while rows > 1 and _activation_bytes(graph, rows) > _DEFAULT_BYTES:
        rows //= 2
    return max(rows, min(trained_on, _DEFAULT_ROWS))


def _check_bound(graph: Graph, rows: int) -> None:
    if (needed := _activation_bytes(graph, rows)) > MAX_ACTIVATION_BYTES:
        raise CompileError(
            f"a batch of {rows:,} needs {needed / 2**30:,.1f} GiB, past the limit of {MAX_ACTIVATION_BYTES >> 30} GiB; "
            "choose a smaller --max-batch"
        )


def stored_bytes(graph: Graph) -> int:
    """Return the size of the constants that a program of `graph` would hold."""
    stored = (attr for node in graph.nodes() for attr in node.attrs.values() if isinstance(attr, np.ndarray))
    return sum(array.nbytes for array in stored)


def _drift(rounded: Sequence[Array], exact: Sequence[Array], label: Label | None) -> dict[str, float | None]:
    """Measure what int8 changed: the worst output's relative error, and the share of predicted classes that stayed."""
    errors = [0.0]
    for ours, theirs in (pair for pair in zip(rounded, exact, strict=True) if pair[0].dtype.kind == "f"):
        finite = np.isfinite(theirs) & np.isfinite(ours)
        errors.append(root_mean_square(ours[finite] - theirs[finite]) / (root_mean_square(theirs[finite]) or 1))
    if label is None or label.kind == "value":
        return {"error": max(errors), "agreement": None}
    ours, theirs = (
        each > label.threshold if label.kind == "binary" else each.argmax(min(label.class_axis, each.ndim - 1))
        for each in (rounded[0], exact[0])
    )
    return {"error": max(errors), "agreement": float(np.mean(ours == theirs))}


class CheckedPrediction:
    """A bundle's prediction graph, which is refused unless it gives the answers in the bundle's self-test."""

    def __init__(self, bundle: Bundle, transforms: Transforms) -> None:
        self._bundle, self._transforms, self._model = bundle, transforms, load(bundle)
        self.is_scored = bundle.manifest.predicts and not self._model.omits_prediction
        """Whether the first output is the job's prediction."""
        # The trials of DP-SGD's split step evaluate nothing, so they have no predictions to compare.
        cases = [case for case in read_self_test(bundle).cases if not any(trial.split for trial in case)]
        compared = cases if self.is_scored else []  # The packager has checked every other output.
        try:
            faults = (lasting_fault({"predictions": self._fault(trial)} for trial in case) for case in compared)
            fault = next(filter(None, faults), None) if cases else "there is no self-test to hold it against"
        except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            fault = f"PyTorch cannot run it ({first_line(error):.200})"
        if fault:
            raise unusable(bundle, PREDICTION, fault)
        self._seed = cases[0][0].seed  # This seed's masks are known to suit the model.
        self.prediction = _with_transforms(transforms, self._model, bundle.manifest)
        """The graph from raw features to the predictions that the run's metrics were given."""

    def weights(self, tensors: Tensors) -> _Inputs:
        return {value: tensors[slot.name] for value, slot in self._model.inputs("weight").items()}

    def batches(self, sizes: Sequence[int]) -> Iterator[tuple[int, _Inputs]]:
        """Yield a batch of each size. Where lengths are free, yield one each of the shortest, some and the longest."""
        ranges = self._bundle.manifest.evaluate.lengths
        for rows, share in product(sizes, (0, 0.4, 1) if ranges else (1,)):
            lengths = {name: each.min + round(share * (each.max - each.min)) for name, each in ranges.items()}
            yield rows, self._inputs(rows, lengths)

    def _inputs(self, rows: int, lengths: Lengths) -> _Inputs:
        """Make a synthetic batch of raw features, with draws for a model that stays random when it is evaluated."""
        stream, specs, features = self_test.Stream(self._seed), self._bundle.manifest.features, {}
        made = self_test.synthetic_batch(self._bundle.manifest, self_test.Stream(self._seed), rows, lengths).get_input()
        for value, slot in self.prediction.inputs("feature").items():
            if specs[slot.name].made_from:
                features[value] = made[slot.name].astype(slot.dtype)
                continue
            draws = self_test.feature(stream, slot.shape_for(rows, lengths), slot.dtype, specs[slot.name])
            features[value] = self._transforms.typical(draws)
        return features | self._draws(rows, lengths)

    def _draws(self, rows: int, lengths: Lengths) -> _Inputs:
        draws, randoms = self_test.evaluation_draws(self._bundle), self._model.inputs("random").items()
        return {value: draws.random(slot.shape_for(rows, lengths), np.float32) for value, slot in randoms}

    def _fault(self, trial: Trial) -> str | None:
        rows, expected = trial.rows[0], trial.expected["predictions"]
        batch, lengths = trial.batches(self._bundle.manifest)[0], {name: at[0] for name, at in trial.lengths.items()}
        slots = self._model.inputs("feature").items()
        features = {value: batch.get_input()[slot.name].astype(slot.dtype, copy=False) for value, slot in slots}
        weights = self.weights(self._bundle.completed(self._bundle.starting_weights))
        given, *_ = interpret(self._model.graph, weights | features | self._draws(rows, lengths), rows)
        given = as_evaluated(self._bundle.manifest, given, batch)
        picked = sample(np.where(np.isinf(given), 0, given), len(expected.sample))
        return disagreement("predictions", picked, np.array(expected.sample), expected.tolerance)


def _with_transforms(transforms: Transforms, model: Prediction, manifest: Manifest) -> Prediction:
    """Put the `model` between its `pre` and `post` transforms."""
    own, raw = model.inputs("feature"), {}
    for value, slot in own.items():
        if transforms.pre:
            spec = manifest.features[slot.name]
            shape = (slot.shape[1], *spec.shape[1:]) if spec.length else spec.shape
            slot = slot.replace(shape=("batch", *shape), dtype=spec.dtype)
        raw[ir.placeholder(value.attrs["name"], symbolic_shape(slot, lengths_in(*value.shape)), slot.dtype)] = slot
    prepared = transforms.prepare({slot.name: value for value, slot in raw.items()})
    outputs = model.graph.substitute({value: prepared[slot.name] for value, slot in own.items()}).outputs
    slots = raw | {value: slot for value, slot in model.slots.items() if value not in own}
    return Prediction(
        Graph(tuple(slots), tuple(transforms.conclude(prepared, each) for each in outputs)), slots, model.names
    )


def fault_against(graph: Graph, inputs: Mapping[Value, Array], rows: int, given: Sequence[Array]) -> str | None:
    """Say how `given` differs from PyTorch's answers for `graph`, or return None if it differs only by rounding."""
    exact = cache(partial(interpret, graph, inputs, rows, torch.float64))
    for place, (ours, expected) in enumerate(zip(given, interpret(graph, inputs, rows), strict=True)):
        name = f"{f'values of output {place}' if place else 'predictions'} for a batch of {rows}"
        if ours.shape != expected.shape:
            return f"the shape of the {name} is {list(ours.shape)}, not {list(expected.shape)}"
        if not (finite := np.isfinite(expected)).any() and expected.size:
            return f"PyTorch itself has no finite {name}, so training may have diverged"
        if not np.array_equal(ours[~finite], expected[~finite], equal_nan=True):
            return f"it is finite where PyTorch's {name} are not"
        ours, expected = ours[finite], expected[finite].astype(np.float64)
        tolerance = _TOLERANCE * root_mean_square(expected) + 1e-7
        if disagreement(name, ours, expected, tolerance):
            tolerance += _MARGIN * root_mean_square(exact()[place][finite] - expected)
        if fault := disagreement(name, ours, expected, tolerance):
            return fault
    return None
