"""What a bundle holds: the programs that are traced and emitted for each engine, the weights, and the manifest."""

import json
import math
from collections.abc import Collection, Mapping, Sequence

import torch

from device_runtime.bundle import archive
from device_runtime.bundle.manifest import Manifest, Program, Slot, SplitStep, Stage
from device_runtime.bundle.plan import Plan
from device_runtime.bundle.planning import plan_of
from device_runtime.data.examples import StoredLabel
from device_runtime.specs import Feature, Label, Weight
from device_runtime.tensors import Tensors, matching
from exporters.eager import EagerModel
from exporters.errors import CompileError, Uncompilable
from exporters.formats import transforms
from exporters.ir import Value, is_batched
from exporters.keras.layout import store as store_layers
from exporters.models.step import BoundModel, TrainStep
from exporters.staging.planning import Planner
from exporters.torch_internals import array_of
from exporters.tracing.quantisation import unhandled_ranges
from exporters.tracing.recorder import dtype_of
from exporters.tracing.step import (
    Trace,
    batch_slots,
    trace_accumulation,
    trace_descent,
    trace_evaluation,
    trace_gradient,
    trace_training,
)
from exporters.tracing.tables import on_touched_rows
from host.packager import adapters, budget, domain, dp_sgd, forward, lengths, prepacking, probe, tables
from host.packager.programs import Programs
from host.packager.spec import Analysis, BundleSpec
from host.packager.totals import Totals

Files = dict[str, archive.Content]


def compiled(
    spec: BundleSpec, analysis: Analysis, engines: Sequence[str], drafting: budget.Drafting
) -> tuple[Manifest, Files, EagerModel]:
    """Return the manifest, the files, and the reference that the programs must agree with."""
    if analysis.obstacle:
        raise Uncompilable(f"cannot compile {analysis.obstacle}")
    step = probe.with_warm_caches(analysis.step, analysis.min_batch)
    training, descent = (
        trace_accumulation(step) if step.optimizer.accumulation_steps > 1 else (trace_training(step), None)
    )
    evaluation = trace_evaluation(step)
    if unset := unhandled_ranges(step.network.module, step.network.placeholders):
        raise Uncompilable(
            f"cannot compile {min(unset)!r}, a range that starts unset; run some typical inputs in `build`"
        )
    programs = Programs(tuple(engines), predicts_in_training=analysis.reads_predictions)
    stages = {"train": training} | ({"descend": descent} if descent else {})
    weights = _weights(spec, step.network, set().union(*map(_changed_by, stages.values())))
    frozen = _frozen_arrays(step.network, weights) if spec.device.max_memory is None else {}
    stages = {name: prepacking.with_frozen_kernels(trace, frozen) for name, trace in stages.items()}
    by_row = tables.by_row(spec, analysis, training, weights)
    if by_row and spec.device.max_memory is None and not Planner(training, analysis.batch_size).is_too_large(None):
        stages = on_touched_rows(stages, by_row)
    train = programs.add_stages(stages, analysis.min_batch, analysis.batch_size)
    train = train.replace(accumulation_steps=step.optimizer.accumulation_steps)
    summary = budget.summary_of(evaluation, spec, analysis)
    evaluate = programs.add(
        "evaluate", prepacking.with_frozen_kernels(summary or evaluation, frozen), 1, analysis.batch_size
    )
    manifest, files = _describe(spec, analysis, tables.marked(weights, by_row), train, evaluate)
    if spec.is_dp_sgd:
        manifest = manifest.replace(split=_split(step, programs))
    manifest = manifest.replace(features=_with_limits(manifest.features, training), summarised=bool(summary))
    if spec.asks_devices:
        score = programs.add("score", Totals(spec, manifest).trace(), 1, analysis.batch_size)
        manifest = manifest.replace(score=score)
    manifest, emitted = budget.fit(programs, manifest, lambda draft, more: drafting(draft, files | more))
    return manifest, files | emitted | forward.stored(step, evaluation, manifest), EagerModel(step, manifest=manifest)


def uncompiled(spec: BundleSpec, analysis: Analysis) -> tuple[Manifest, Files]:
    """Return the manifest and the files of a bundle that has no programs."""
    train = _without_files(analysis.step, analysis.min_batch, analysis.batch_size, training=True)
    evaluate = _without_files(analysis.step, 1, analysis.batch_size, training=False)
    return _describe(spec, analysis, _weights(spec, analysis.step.network, analysis.may_change), train, evaluate)


def _split(step: TrainStep, programs: Programs) -> SplitStep:
    """Compile the step cut in two, for DP-SGD."""
    gradient = trace_gradient(step)
    dp_sgd.refuse_written(_changed_by(gradient))
    descent = trace_descent(step, [slot.name for slot in gradient.outputs if slot.role == "gradient"])
    return SplitStep(
        gradient=programs.add("gradient", gradient, 1, 1),
        descend=programs.add("descend", descent, 1, 1),
    )


def _describe(
    spec: BundleSpec, analysis: Analysis, weights: tuple[Weight, ...], train: Program, evaluate: Program
) -> tuple[Manifest, Files]:
    """Return the manifest, and all the files that need no compiler."""
    network, plan = analysis.step.network, plan_of(spec.train_config, spec.components)
    manifest = Manifest(
        name=spec.name,
        features=domain.with_ranges(spec.features, network.features),
        labels={name: _as_stored(label, spec.stored.get(name)) for name, label in analysis.labels.items()},
        weights=weights,
        train=train,
        evaluate=evaluate,
        plan=plan,
        lr=analysis.lr,
        component_types=_device_types(spec, plan),
        privacy=spec.privacy,
        compression=spec.compression,
        holdout=spec.holdout,
        holdout_by=spec.holdout_by if spec.holdout else "row",
        holdout_time=spec.holdout_time,
        metrics=spec.metrics,
        eligibility=spec.eligibility,
        device=spec.device,
    )
    if spec.private_scores:
        manifest = manifest.replace(private_scores=spec.private_scores(manifest))
    if manifest.replace(exact_buffers=True).unclipped:  # It asks an ability of devices, so set it only if needed.
        manifest = manifest.replace(exact_buffers=True)
    files: Files = {archive.TRAIN_CONFIG: json.dumps(spec.train_config, indent=2).encode()}
    files |= _arrays(network, manifest)
    files |= transforms.store(spec.train_config, spec.components)
    files |= adapters.describe(network, {weight.name for weight in weights if weight.kind != "frozen"})
    return manifest, files | store_layers(analysis.layers)


def _device_types(spec: BundleSpec, plan: Plan) -> tuple[str, ...]:
    types = {component.type for component in plan.components}
    types |= {f"Metric.{metric.type}" for metric in spec.metrics} & spec.components.keys()
    return tuple(sorted(name for name in types if not name.startswith(("Loss.", "Optimizer."))))


def _arrays(network: BoundModel, manifest: Manifest) -> dict[str, Tensors]:
    """Return the model's tensors as arrays, by the file that holds them."""
    own = network.tensors() | dict(network.placeholders)
    files: dict[str, Tensors] = {archive.WEIGHTS: {}, archive.FROZEN: {}}
    for weight in manifest.weights:
        file = archive.WEIGHTS if weight.is_downloaded else archive.LOCAL if weight.local else archive.FROZEN
        if weight.stored_as:
            files[file] |= network.stored[weight.name].arrays
            continue
        files.setdefault(file, {})[weight.name] = array_of(own[weight.name].to(getattr(torch, weight.dtype)))
    return files


def _frozen_arrays(network: BoundModel, weights: Sequence[Weight]) -> Tensors:
    """Return the float32 tensors that are the same on every device throughout the job."""
    names = {each.name for each in weights if each.kind == "frozen" and not each.stored_as}
    tensors = (network.tensors() | dict(network.placeholders)).items()
    return {name: array_of(tensor) for name, tensor in tensors if name in names and tensor.dtype == torch.float32}


def _weights(spec: BundleSpec, network: BoundModel, changing: Collection[str]) -> tuple[Weight, ...]:
    return _mark_local(_describe_weights(network, changing), spec.local)


def _describe_weights(network: BoundModel, changing: Collection[str]) -> tuple[Weight, ...]:
    """Describe each tensor. One that no step changes is frozen, whether it is untrained, unused or a constant."""
    aliases = network.aliases()
    return tuple(
        network.stored[name].spec.replace(aliases=aliases[name])
        if name in network.stored
        else Weight(
            name=name,
            shape=tuple(network.placeholders.get(name, tensor).shape),
            dtype=dtype_of(tensor),
            kind="frozen" if name not in changing else "shared" if tensor.requires_grad else "buffer",
            aliases=aliases[name],
            non_negative=name.rpartition(".")[2] == "running_var",
        )
        for name, tensor in network.tensors().items()
    )


def _changed_by(training: Trace | Program) -> set[str]:
    return {slot.name for slot in training.outputs if slot.role == "weight"}


def _without_files(step: TrainStep, min_batch: int, max_batch: int, *, training: bool) -> Program:
    """Describe a program that was not compiled. Its only slots are those of the batch and of the outcome."""
    inputs = (*batch_slots("feature", step.network.features), *batch_slots("label", step.labels))
    outcome = probe.score(step.copy(), probe.batch(step), training=training)
    outputs = [Slot(role="loss", name=name, shape=(), dtype="float32") for name in ("loss", *outcome.scalars)]
    if outcome.predictions is not None:
        shape = ("batch", *lengths.predicted_shape(step, outcome.predictions.shape, training=training)[1:])
        outputs.insert(1, Slot(role="prediction", name="prediction", shape=shape, dtype="float32"))
    stage = Stage(files={}, inputs=inputs, outputs=tuple(outputs))
    return Program(stages=(stage,), min_batch=min_batch, max_batch=max_batch, lengths=dict(step.lengths))


def _with_limits(features: Mapping[str, Feature], training: Trace) -> dict[str, Feature]:
    """Give each feature that indexes a table the size of that table, so that a bad id is caught in the data."""
    limits: dict[Value, int] = {}
    for node in training.graph.nodes():
        if node.op == "take" and not is_batched(node.args[0].shape[node.attrs["axis"]]):
            index, size = node.args[1], node.args[0].shape[node.attrs["axis"]]
            while index.op in ("reshape", "permute", "expand"):
                index = index.args[0]
            limits[index] = min(size, limits.get(index, size))
    slots = zip(training.inputs, training.graph.inputs, strict=True)
    found = {slot.name: limits.get(value) for slot, value in slots if slot.role == "feature"}
    return {
        name: each.replace(limit=found.get(name)) if each.dtype == "int64" else each for name, each in features.items()
    }


def _as_stored(label: Label, stored: StoredLabel | None) -> Label:
    """Return the label with its columns and classes. A column holds one of its values, or one class's number."""
    columns, classes = stored or StoredLabel()
    size = math.prod(label.shape)
    if columns and size not in (len(columns), len(columns) * (label.class_count or 1)):
        raise CompileError(
            f"the job lists {len(columns)} labels, but for each example the loss takes {list(label.shape)}; "
            "give the model an output for each label, or give the job an objective"
        )
    return label.replace(columns=columns, classes=classes)


def _mark_local(weights: Sequence[Weight], globs: Sequence[str]) -> tuple[Weight, ...]:
    """Apply `model.local`, to all of a tied tensor's names or none. A frozen tensor never travels, and stays frozen."""
    owners = {name: weight for weight in weights for name in (weight.name, *weight.aliases)}
    local: set[str] = set()
    for glob in globs:
        matched = {owners[name] for name in matching([glob], owners, "model.local", CompileError)}
        if all(weight.kind == "frozen" for weight in matched):
            raise CompileError(f"model.local: {glob!r} matches only tensors that are frozen or unused; remove it")
        local |= {weight.name for weight in matched if weight.kind != "frozen"}
    marked = tuple(weight.replace(local=weight.name in local) for weight in weights)
    if local and not any(weight.is_uploaded for weight in marked):
        raise CompileError("model.local leaves nothing for devices to share; narrow it")
    return marked
