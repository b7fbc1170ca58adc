"""Binding a copy of the user's model to the job's features, so that it is called as its own training loop would.

Features go by name if `forward` has their names, and otherwise in order, unless the order visibly mixes them up. An
objective calls the model itself, and so it is watched, to learn which features `forward` takes.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, jit, nn

from device_runtime.components import DLTrainer
from device_runtime.errors import ConfigError, EdgeError
from device_runtime.interfaces import Context, ContextKey, Signal, batch_of, by_name
from device_runtime.randomness import SeededRandomness
from device_runtime.specs import Feature, Label
from exporters import ir
from exporters.errors import CompileError
from exporters.models.isolation import copy_module, keep_in_eval_mode, plain_kernels, preserving_attributes
from exporters.models.observed import ObservedLabel
from exporters.models.step import BoundModel, Signature, TrainStep
from exporters.models.wrappers import OnOneDevice, unwrapped
from exporters.models.writes import WriteTracker, are_equal
from exporters.torch_internals import MISSING_FORWARD, has_gradient_hooks
from host.packager import domain, labels, padding, probe
from host.packager.components import ResolvedConfig
from host.packager.objectives import NamedLoss, TrainingStep, UsersObjective
from host.packager.spec import BundleSpec
from host.packager.tensor_types import refuse_quantised

_LIKELY_LABELS = ("label", "targets", "target", "y")
"""Optional parameters that are for the label if the model then returns a loss, and may otherwise be anything."""

_LIGHTNING = ("lightning.", "pytorch_lightning.")


class Binding(NamedTuple):
    """A step whose model runs on the job's features, and what is known so far of the labels.

    Its objective is final only if it runs the model itself.
    """

    step: TrainStep
    observed: dict[str, ObservedLabel | None]
    """The labels as the `pre` transforms leave them. One that the job neither has nor declares is None."""
    label_keywords: dict[str, str]
    """The label that each parameter of `forward` may be for, if the model's own loss is wanted."""


def bind(spec: BundleSpec, config: ResolvedConfig) -> Binding:
    trainer = config.trainer
    features, observed = _after_transforms(spec, trainer)
    _check_copyable(spec.model)
    network = BoundModel(_own_copy(spec.model), features, spec.output)
    # Only the labels' names are known yet.
    unknown = {name: Label(name=name, shape=(), dtype="float32", kind="value") for name in observed}
    step = TrainStep(
        network, unknown, NamedLoss(config.loss), config.optimizer, trainer.max_grad_norm, trainer.proximal_mu
    )
    wants_own_loss = spec.objective == "model" or not config.names_loss
    is_implied = any(label and label.is_implied for label in observed.values())
    if callable(spec.objective):
        step = _with_function(step, spec.objective)
        observed = {} if is_implied and not _uses_labels(step, observed) else observed
        return Binding(_as_called([step], observed), observed, {})
    if wants_own_loss and defines(network.module, "training_step"):
        try:
            return _with_training_step(step, observed)
        except CompileError:
            with suppress(CompileError):
                if is_implied:
                    return _with_training_step(step, {})
            raise
    if wants_own_loss:
        _refuse_joined_labels(network, spec)
    keywords = _label_keywords(network, list(observed)) if wants_own_loss else {}
    observed = {} if is_implied and not keywords else observed
    network = _with_inputs(replace(network, loss=_copy_of_loss(config.loss)), keywords, observed)
    return Binding(_with_lazy_weights(replace(step, network=network)), observed, keywords)


def defines(module: nn.Module, method: str) -> bool:
    """Whether the user's class defines this method. Lightning's base classes have every one, and do not count."""
    found = getattr(unwrapped(module), method, None)
    return inspect.ismethod(found) and not found.__module__.startswith(_LIGHTNING)


def _with_training_step(step: TrainStep, observed: dict[str, ObservedLabel | None]) -> Binding:
    if not getattr(unwrapped(step.network.module), "automatic_optimization", True):
        raise CompileError(
            "the model's training_step steps its own optimizers, and a device's trainer has only one; "
            "return the loss from it, and leave automatic_optimization on"
        )
    ways = [TrainingStep("tensor")] if len(step.network.features) + len(observed) == 1 else []
    ways += [TrainingStep("list"), TrainingStep("dict")]
    return Binding(_as_called([replace(step, objective=way) for way in ways], observed), observed, {})


def _refuse_joined_labels(network: BoundModel, spec: BundleSpec) -> None:
    columns = {column for label in spec.stored.values() for column in label.columns or ()}
    if columns and columns <= _parameters(network.module).keys():
        raise CompileError(
            f"the model takes {' and '.join(sorted(columns))} apart, but a job without an objective joins its labels "
            "into one vector; set `objective: model` to train on the model's own loss, or name a loss"
        )


def _with_function(step: TrainStep, function: Callable[..., Any]) -> TrainStep:
    """Make the user's function the step's objective, once it is known to take the model and a batch."""
    objective = UsersObjective(function)
    if inspect.isclass(function):
        raise CompileError(f"objective: {function.__name__} is a class; name an instance of it, or a function")
    if shared := step.network.features.keys() & step.labels.keys():
        raise CompileError(f"objective: {min(shared)!r} names both a feature and a label in its batch; rename one")
    try:
        inspect.signature(function.forward if isinstance(function, nn.Module) else function).bind("model", "batch")
    except (TypeError, ValueError) as error:
        raise objective.refusal(f"cannot be called on the model and a batch ({error}); give it those two") from None
    loss = _copy_of_loss(function) if isinstance(function, nn.Module) else None
    return replace(step, network=replace(step.network, loss=loss), objective=objective)


def _uses_labels(step: TrainStep, observed: Mapping[str, ObservedLabel | None]) -> bool:
    """Whether the objective fails without the labels, or gives another result, as it may after `"y" in batch`."""
    try:
        without = _as_called([step], {})
    except CompileError:
        return True
    with suppress(CompileError):
        labelled = labels.first_that_runs([without], {name: label for name, label in observed.items() if label})
        first, second = (probe.score_both_modes(each.copy(), probe.batch(each)) for each in (without, labelled))
        return len(first) != len(second) or not all(map(are_equal, first, second))
    return False


def _as_called(ways: Sequence[TrainStep], observed: Mapping[str, ObservedLabel | None]) -> TrainStep:
    """Return the first of these ways to run the model that PyTorch can take, with the signature of `forward`."""
    known = {name: label or labels.class_numbers(name) for name, label in observed.items()}
    step = _with_lazy_weights(labels.first_that_runs(ways, known))
    for signature in (*_observed_signatures(step), *_likely_signatures(step.network)):
        with suppress(CompileError):
            probe.call(network := replace(step.network, signature=signature))
            return replace(step, network=network)
    return step


def _observed_signatures(step: TrainStep) -> Iterator[Signature]:
    """Yield each way in which the objective calls the model on its batch's own arrays: without labels, and with."""
    trial, calls = step.copy(), []
    module, batch = trial.network.module, trial.shaped(probe.batch(trial))
    module.register_forward_pre_hook(lambda _, args, kwargs: calls.append((args, kwargs)), with_kwargs=True)
    with probe.stepping(trial, training=False, backward=False):
        trial.objective(trial.network, batch)
    features, known_labels = ({id(tensor): name for name, tensor in part.items()} for part in batch)
    for args, kwargs in calls:
        in_order = tuple(features[id(each)] for each in takewhile(lambda each: id(each) in features, args))
        named = dict(list(zip(_parameters(module), args, strict=False))[len(in_order) :]) | kwargs
        by_keyword, labelled = (
            {keyword: names[id(each)] for keyword, each in named.items() if id(each) in names}
            for names in (features, known_labels)
        )
        if (in_order or by_keyword) and len(in_order) + len(by_keyword) + len(labelled) == len(args) + len(kwargs):
            yield from (Signature(in_order, by_keyword), Signature(in_order, by_keyword, labelled))


def _likely_signatures(network: BoundModel) -> Iterator[Signature]:
    """Yield the features that `forward` names, and then the first one, if any others are only further views of it."""
    if named := {name: name for name in network.features if name in _parameters(network.module)}:
        yield Signature(by_keyword=named)
    if len({(each.shape, each.dtype) for each in network.features.values()}) == 1:
        yield Signature((next(iter(network.features)),))


def _check_copyable(model: nn.Module) -> None:
    """Refuse what a copy would lose. The check against PyTorch runs the copy too, so it would see nothing amiss."""
    for name, layer in model.named_modules():
        if isinstance(layer, jit.ScriptModule):
            place = f"layer {name!r}" if name else "the model"
            raise CompileError(f"{place} is TorchScript; give the nn.Module itself, without torch.jit")
    owners: dict[int, str] = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad or nn.parameter.is_lazy(parameter):
            continue
        if has_gradient_hooks(parameter):
            raise CompileError(
                f"{name!r} has a gradient hook, which a program would not run; "
                "register it in `forward`, on a tensor computed from the parameter"
            )
        if (address := parameter.data_ptr()) and owners.setdefault(address, name) != name:
            raise CompileError(
                f"{owners[address]!r} and {name!r} are two parameters in the same memory; to tie them, use one "
                "Parameter in both places, and to part them, clone one"
            )


def _own_copy(model: nn.Module) -> nn.Module:
    """Copy the model onto the CPU, in float32."""
    refuse_quantised(model)
    own = copy_module(model).cpu().float()
    for layer in own.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            layer.sparse = False  # A program computes the same gradient, but dense.
        elif isinstance(layer, nn.DataParallel):
            layer.__class__ = OnOneDevice  # type: ignore[assignment]
    return own


def _copy_of_loss(loss: nn.Module) -> nn.Module:
    """Copy a loss. No training loop calls its `train()`, so a teacher in it stays in evaluation mode."""
    own = _own_copy(loss)
    for layer in own.modules():
        if not layer.training:
            keep_in_eval_mode(layer)
    return own


def _after_transforms(
    spec: BundleSpec, trainer: DLTrainer
) -> tuple[dict[str, Feature], dict[str, ObservedLabel | None]]:
    """Return the features and the labels as the `pre` transforms leave them."""
    if not trainer.pre:
        return dict(spec.features), dict(spec.labels)
    arrays = probe.synthetic_features(spec.features)
    forms = {name: labels.form_of(label or labels.class_numbers(name)) for name, label in spec.labels.items()}
    batch = batch_of(arrays, {name: np.zeros((probe.ROWS, *form.shape), form.dtype) for name, form in forms.items()})
    try:
        batch = trainer.prepare(batch, Context({ContextKey.RANDOMNESS: SeededRandomness(0)}), Signal())
    except EdgeError:
        raise
    except Exception as error:
        raise ConfigError(f"a `pre` transform fails on a made-up batch with {error!r}; mend it") from error
    inputs = batch.get_input()
    inputs = inputs if isinstance(inputs, Mapping) else {next(iter(arrays)): inputs}
    features = {name: Feature(shape=np.shape(x)[1:], dtype=ir.constant(x).dtype) for name, x in inputs.items()}
    features = {name: padding.still_padded(x, spec.features.get(name), name, trainer) for name, x in features.items()}
    features = domain.with_ranges(features, spec.features)
    changed = by_name(batch.get_label(), spec.labels)
    return features, {name: y and y._replace(shape=np.shape(changed[name])[1:]) for name, y in spec.labels.items()}


def stored_label(label: Label, spec: BundleSpec, features: Mapping[str, Feature]) -> Label:
    """Return the label as a device stores it. One that is an image has the stored input's size, before any crop."""
    stored, given = (next(iter(each.values())).shape[-2:] for each in (spec.features, features))
    is_image = len(given) == len(stored) == 2 and label.shape[-2:] == given
    return label.replace(shape=label.shape[:-2] + stored) if is_image else label


def _with_inputs(
    network: BoundModel, keywords: Mapping[str, str], observed: Mapping[str, ObservedLabel | None]
) -> BoundModel:
    """Find how the model takes its features, and the labels too if, like a translator, it cannot run without them."""
    model = unwrapped(network.module)
    if getattr(model.forward, "__qualname__", "") in ("LightningModule.forward", MISSING_FORWARD):
        raise CompileError(
            f"{type(model).__name__} has no forward; add one that gives its prediction, or name an objective"
        )
    try:
        return _passing_features(network, {})
    except CompileError as error:
        if keywords:
            forms = {name: labels.form_of(observed[name] or labels.class_numbers(name)) for name in keywords.values()}
            with suppress(CompileError):
                return _passing_features(replace(network, labels=forms), keywords)
        elif _unfilled(network) and _label_keywords(network, list(observed)):
            raise CompileError(f"{error}. If `forward` computes the loss, set `objective: model`") from error
        raise


def _passing_features(network: BoundModel, label_keywords: Mapping[str, str]) -> BoundModel:
    """Return the model bound by name or else in order, once it has run that way."""
    named = replace(network, signature=Signature((), {name: name for name in network.features}, label_keywords))
    has_names = network.features.keys() <= _parameters(network.module).keys()
    if has_names or (_takes_keywords(network.module) and _reads_all(named)):
        probe.call(named)
        return named
    network = replace(network, signature=Signature(tuple(network.features), {}, label_keywords))
    trial = network.copy()
    batch = probe.arguments(trial)

    def run() -> None:
        with suppress(CompileError), probe.running(trial, training=False):
            trial.call(batch)

    given = batch.features | {keyword: batch.labels[name] for keyword, name in label_keywords.items()}
    if mix_up := find_mix_up(run, given, "forward", "call"):
        raise CompileError(
            f"the model takes its features in order, and would get {mix_up}; list data.features, or `inputs`, in the "
            "order of its parameters, or name each feature after its parameter and pass **kwargs through any wrapper"
        )
    probe.call(network)
    return network


def _parameters(layer: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(unwrapped(layer).forward).parameters


def _takes_keywords(layer: nn.Module) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in _parameters(layer).values())


def _reads_all(network: BoundModel) -> bool:
    """Whether the model runs on its features by name, and loses none of them among its `**kwargs`."""
    trial, writes = network.copy(), WriteTracker()
    given = probe.arguments(trial)
    try:
        with probe.running(trial, training=False), writes:
            trial.call(given)
    except CompileError:
        return False
    return all(map(writes.has_read, given.features.values()))


def find_mix_up(run: Callable[[], object], given: Mapping[str, Tensor], function: str, moment: str) -> str | None:
    """Call `run`, and describe a tensor that the first `function` to hold any of them holds under another's name.

    `moment` is the profiler's event at which that function's variables are read: "call" or "return".
    """
    first: dict[str, str] = {}
    names = {id(tensor): name for name, tensor in given.items()}

    def see(frame: FrameType, event: str, _: Any) -> None:
        if event == moment and frame.f_code.co_name == function and not first:
            scope = {local: names.get(id(value), "") for local, value in frame.f_locals.items()}
            if any(scope.values()):
                first.update(scope)

    probe.run_hooked(run, sys.setprofile, see)
    for local, name in first.items():
        if name and first.get(name) != name and (name in first or local in given):
            return f"{name!r} as {local!r}"
    return None


def _label_keywords(network: BoundModel, names: Sequence[str]) -> dict[str, str]:
    """Return the label for each parameter of `forward` that takes one: by its name, or else in order."""
    if len(names) == 1 and (keyword := _label_keyword(network, names[0])):
        return {keyword: names[0]}
    takes_any = len(names) > 1 and _takes_keywords(network.module)
    named = {name: name for name in names if takes_any or name in _parameters(network.module)}
    keywords, others = ([name for name in each if name not in named] for each in (_unfilled(network), names))
    found = named | dict(zip(keywords, others, strict=False))
    return found if len(keywords) == len(others) and found.keys().isdisjoint(network.features) else {}


def _unfilled(network: BoundModel) -> list[str]:
    """Return the parameters that `forward` requires, beyond those that the features fill."""
    own = _parameters(network.module)
    filled = network.features if network.features.keys() <= own.keys() else list(own)[: len(network.features)]
    plain = (each for each in own.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return [each.name for each in plain if each.default is each.empty and each.name not in filled]


def _label_keyword(network: BoundModel, label_name: str) -> str | None:
    """Return the parameter of `forward` that is for the label, in the model or in one that it wraps."""
    layers = list(network.module.modules()) if _takes_keywords(network.module) else [network.module]
    own = _parameters(network.module)
    found = [name for name in (label_name, "labels") if name in own]
    found += ["labels"] if any("labels" in _parameters(layer) for layer in layers) else []
    found += [name for name in _LIKELY_LABELS if name in own and own[name].default is None]
    return next((name for name in found if name not in network.features), None)


def _with_lazy_weights(step: TrainStep) -> TrainStep:
    """Let lazy layers make their weights, from torch's generator, and change nothing else."""
    network, trial = step.network, step.copy()
    with probe.stepping(trial, training=False, backward=False):
        probe.rehearse(trial, {})
    layers, used = network.layers(), trial.network.layers()
    ready = [layer for name, layer in layers.items() if _parts(layer) == _parts(used[name])]
    if len(ready) == len(layers):
        return step
    roots = network.roots().items()
    own = network.buffers() | {at + name: each for at, root in roots for name, each in root.named_parameters()}
    copies = {name: tensor.clone() for name, tensor in own.items() if not nn.parameter.is_lazy(tensor)}
    with preserving_attributes([*ready, step.objective]), plain_kernels(), torch.no_grad():
        step.set_mode(training=False)
        probe.rehearse(step, copies)
    loss = None if network.loss is None else copy_module(network.loss)
    return replace(step, network=replace(network, module=copy_module(network.module), loss=loss))


def _parts(layer: nn.Module) -> tuple[Any, ...]:
    """Summarise what a layer holds, to tell whether its first run has changed that."""
    parameters, buffers = [*layer.parameters(recurse=False)], layer.buffers(recurse=False)
    return len(parameters), len([*layer.children()]), any(map(nn.parameter.is_lazy, [*parameters, *buffers]))
