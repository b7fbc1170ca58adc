"""The model's own `forward`, as a bundle stores it for `export`: each output, and nothing of the objective."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from device_runtime.bundle.manifest import Manifest
from device_runtime.engines.self_test import Stream, synthetic_batch
from device_runtime.interfaces import by_name
from exporters.eager import EagerModel
from exporters.errors import CompileError
from exporters.formats import prediction
from exporters.formats.programs import fault_against
from exporters.ir import Graph, Value
from exporters.models.isolation import plain_kernels
from exporters.models.step import BoundModel, Objective, Outcome, TorchBatch, TrainStep
from exporters.torch_internals import array_of
from exporters.tracing.step import Trace, trace_evaluation
from host.packager import probe
from host.packager.objectives import ReturnedLoss, UsersObjective

logger = logging.getLogger(__name__)

_Path = tuple[str | int, ...]
"""The keys and indices that lead to one tensor in what `forward` returns."""
_Outputs = dict[_Path, Value]


def stored(step: TrainStep, evaluation: Trace, manifest: Manifest) -> dict[str, bytes]:
    """Return the bundle's files for `forward`, or none if it gives nothing without a label.

    The prediction, if there is one, comes first. Training never fails for the sake of another output.
    """
    if (signature := step.network.signature) is None:
        return {}
    trace, outputs = _named_outputs(step, evaluation, manifest)
    if needs_label := bool(signature.labels and not outputs):
        # With no label ArcFace gives its embeddings in place of its scores, whereas a translator fails.
        network = replace(step.network, signature=signature._replace(labels={}), predicts=False)
        with suppress(CompileError):
            trace, outputs = _named_outputs(replace(step, network=network, objective=Objective()), evaluation, manifest)
    return prediction.store(trace, signature.features, outputs, omits_prediction=needs_label) if outputs else {}


def _named_outputs(step: TrainStep, evaluation: Trace, manifest: Manifest) -> tuple[Trace, list[tuple[str, Value]]]:
    """Return the outputs that read no label, with their trace. There are none if the prediction reads one."""
    network = step.network
    returned = probe.call(network, rows := probe.few_rows(network))
    leaves, trace, outputs = dict(_leaves(returned)), evaluation, _Outputs()
    picked = network.pick(returned, rows) if network.predicts else None
    own = next((path for path, tensor in leaves.items() if tensor is picked), None)
    if own is not None:
        outputs[own] = evaluation.graph.outputs[[slot.role for slot in evaluation.outputs].index("prediction")]
    loss = (step.objective.key,) if isinstance(step.objective, ReturnedLoss) else None
    if others := [path for path in leaves if path not in (own, loss)]:
        try:
            trace, outputs = _traced(replace(step, objective=_Forward([*outputs, *others])), manifest)
        except CompileError as error:
            logger.warning("An exported model will lack some of the outputs of `forward`: %s", error)
    labels = {value for value, slot in zip(trace.graph.inputs, trace.inputs, strict=True) if slot.role == "label"}
    kept = {path: value for path, value in outputs.items() if labels.isdisjoint(Graph((), (value,)).nodes())}
    if not kept or (own is not None and own not in kept):
        return trace, []
    names = [_key(path) or f"output_{place}" for place, path in enumerate(kept)]
    if own is not None and not (_key(own) and isinstance(step.objective, UsersObjective)):
        names[0] = "prediction"
    return trace, list(zip(names, kept.values(), strict=True))


def _leaves(returned: Any, path: _Path = ()) -> Iterator[tuple[_Path, Tensor]]:
    """Yield each tensor in order, however it is nested. Anything else, such as a cache of keys, is passed over."""
    if isinstance(returned, Tensor):
        yield path, returned
    elif isinstance(returned, Mapping | tuple | list) or is_dataclass(returned):
        for key, part in _parts(returned):
            yield from _leaves(part, (*path, key))


def _parts(whole: Any) -> list[tuple[Any, Any]]:
    if isinstance(whole, Mapping):
        return list(whole.items())
    if is_dataclass(whole):
        return [(field.name, getattr(whole, field.name)) for field in fields(whole)]
    return list(zip(getattr(whole, "_fields", range(len(whole))), whole, strict=True))


def _key(path: _Path) -> str | None:
    return "_".join(map(str, path)) if path and isinstance(path[0], str) else None


class _Forward(Objective):
    """Calls the model, and gives the outputs at these paths where an objective gives its scalars, by their places."""

    def __init__(self, paths: list[_Path]) -> None:
        super().__init__()
        self.paths = paths

    def forward(self, network: BoundModel, batch: TorchBatch) -> Outcome:
        leaves = dict(_leaves(network.call(batch)))
        return Outcome(torch.zeros(()), None, {str(place): leaves[path] for place, path in enumerate(self.paths)})


def _traced(step: TrainStep, manifest: Manifest) -> tuple[Trace, _Outputs]:
    """Trace the outputs, and hold each against the model's own at two sizes of batch and at each end of any length."""
    assert isinstance(step.objective, _Forward)
    trace, paths = trace_evaluation(step), step.objective.paths
    graph = Graph(trace.graph.inputs, trace.graph.outputs[1:])  # The first is the loss, which here is a constant.
    own = step.network.tensors() | dict(step.network.placeholders)
    weights = {name: array_of(tensor) for name, tensor in own.items()}
    unset = {name: weights[name] for name in step.network.placeholders}
    parts = {name: array for each in step.network.stored.values() for name, array in each.arrays.items()}
    for rows, end in (2, "min"), (3, "max"):
        lengths = {name: getattr(limits, end) for name, limits in manifest.train.lengths.items()}
        batch, draws = synthetic_batch(manifest, Stream(0), rows, lengths), Stream(1)
        arrays = {
            "weight": weights | parts,
            "feature": batch.get_input(),
            "label": by_name(batch.get_label(), step.labels),
        }
        inputs = {
            value: draws.random(slot.shape_for(rows, lengths))
            if slot.role == "random"
            else arrays[slot.role][slot.name]
            for value, slot in zip(graph.inputs, trace.inputs, strict=True)
        }
        reference = EagerModel(step.copy())
        with plain_kernels(), torch.no_grad():
            answers = reference.score(reference.as_tensors(unset), batch, Stream(1), training=False).scalars.values()
        if fault := fault_against(graph, inputs, rows, [answer.numpy(force=True) for answer in answers]):
            raise CompileError(f"they do not compile to what PyTorch computes ({fault})")
    return trace, dict(zip(paths, graph.outputs, strict=True))
