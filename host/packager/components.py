"""Resolving a train config on the host, where `Loss.*` and `Optimizer.*` become torch's own classes."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from device_runtime.components import DLTrainer, find_trainer, registry
from device_runtime.components.stats import StatsKeeper
from device_runtime.components.trainer import Compiled, Loss, Optimizer
from device_runtime.config import process_train_config
from device_runtime.errors import ConfigError, ConfigErrorAt, suggest
from device_runtime.privacy.guarantee import Guarantee
from device_runtime.privacy.local import filter_guarantee
from exporters.descriptions.layers import CustLoss
from exporters.models.optimizer import OptimizerSpec, ParamGroup
from exporters.tracing.optimizer import TRACEABLE_OPTIMIZERS
from host.packager import param_groups
from host.packager.param_groups import DeclaredGroup, Place
from host.packager.spec import BundleSpec

_LOSSES = {
    f"Loss.{name}": loss
    for name, loss in vars(nn).items()
    if name.endswith("Loss") and list(inspect.signature(loss.forward).parameters) == ["self", "input", "target"]
} | {"Loss.PoissonNLLLoss": nn.PoissonNLLLoss}

_OPTIMIZERS = {f"Optimizer.{name}": getattr(torch.optim, name) for name in TRACEABLE_OPTIMIZERS}
_IMPLEMENTATION = ("capturable", "differentiable", "foreach", "fused")
"""Keywords that choose among torch's kernels, and change no result."""


class ResolvedConfig(NamedTuple):
    """A train config's trainer, with its loss and its optimizer as torch's own objects."""

    trainer: DLTrainer
    loss: nn.Module
    optimizer: OptimizerSpec
    groups: tuple[DeclaredGroup, ...]
    """The optimizer's parameter groups, which it does not hold yet."""
    names_loss: bool
    """Whether the train config names the loss. If not, it is the trainer's default, and the model's own comes first."""
    names_optimizer: bool
    is_noised: bool
    """Whether privacy will add noise to the updates."""
    reads_predictions: bool
    """Whether a transform or a handler may read the predictions of a training step."""
    has_own_executor: bool


def resolve(spec: BundleSpec) -> ResolvedConfig:
    return resolve_config(spec.train_config, spec.components, spec.privacy)


def resolve_config(
    train_config: dict[str, Any], plugins: Mapping[str, type], privacy: Guarantee | None
) -> ResolvedConfig:
    config = process_train_config(train_config, registry(plugins))
    places = {each["name"]: ("components", at, "args") for at, each in enumerate(train_config["components"])}
    for component in config.objects.values():  # A device checks every other component, but cannot build these.
        if isinstance(component, Loss):
            _build_loss(component, plugins)
        elif isinstance(component, Optimizer):
            _build_optimizer(DLTrainer(lr=1, optimizer=component), places[component.name])
    is_noised = privacy.is_noised if privacy else filter_guarantee(config) is not None
    trainer = find_trainer(config)
    declared = [(each["type"], each["name"]) for each in train_config["components"]]
    optimizer, groups = _build_optimizer(trainer, places.get(trainer.optimizer.name, ()))
    return ResolvedConfig(
        trainer,
        _build_loss(trainer.loss, plugins),
        replace(optimizer, sums_batches=trainer.loss.args.get("reduction") == "sum"),
        groups,
        names_loss=(trainer.loss.type, trainer.loss.name) in declared,
        names_optimizer=(trainer.optimizer.type, trainer.optimizer.name) in declared,
        is_noised=is_noised,
        reads_predictions=bool(trainer.post) or any(map(_may_read_predictions, config.objects.values())),
        has_own_executor=any(type(each) is not DLTrainer for each in config.executors.values()),
    )


def _may_read_predictions(component: Any) -> bool:
    return hasattr(component, "handle_event") and not isinstance(component, StatsKeeper)


def _build_loss(component: Loss, plugins: Mapping[str, type]) -> nn.Module:
    known = _LOSSES | {key: maker for key, maker in plugins.items() if key.startswith("Loss.")}
    maker = _find(component, {"Loss.CustLoss": CustLoss} | known)
    with _blaming(component):
        args = dict(component.args)
        for key in ("weight", "pos_weight") if issubclass(maker, tuple(_LOSSES.values())) else ():
            if args.get(key) is not None:
                args[key] = torch.tensor(args[key], dtype=torch.float32)
        loss = maker(**args)
        loss = loss.get_pytorch_model(plugins) if isinstance(loss, CustLoss) else loss
    if not isinstance(loss, nn.Module):
        raise _fault(component, "it must be a torch.nn.Module, called as loss(predictions, labels)")
    if getattr(loss, "reduction", "mean") not in ("mean", "sum", "batchmean"):
        raise _fault(component, "training needs one number for a batch; set `reduction` to 'mean' or 'sum'")
    return loss


def _build_optimizer(trainer: DLTrainer, place: Place) -> tuple[OptimizerSpec, tuple[DeclaredGroup, ...]]:
    """Return a trainer's optimizer, whose `args` are at `place`, and the groups that await the model's parameters."""
    component, name = trainer.optimizer, trainer.optimizer.type.partition(".")[2]
    if name not in TRACEABLE_OPTIMIZERS and inspect.isclass(getattr(torch.optim, name, None)):
        problem = "it needs a closure or sparse gradients, or suits only some parameters, so it cannot be compiled"
        raise _fault(component, f"{problem}; use {', '.join(TRACEABLE_OPTIMIZERS)}")
    args = dict(component.args)
    written = args.pop(param_groups.KEY, [])
    kind = _find(component, _OPTIMIZERS, also=param_groups.KEY)
    try:
        rest = ParamGroup(_settings(kind, args), trainer.ungrouped_lr / trainer.lr if trainer.lr else 1.0)
    except ConfigError as error:
        raise _fault(component, str(error)) from error
    groups = param_groups.read(
        written, rest, trainer.lr, lambda own: _settings(kind, args | dict(own)), _title(component), place
    )
    return OptimizerSpec(kind, (rest,), trainer.gradient_accumulation_steps), groups


def _settings(kind: Any, args: Mapping[str, Any]) -> dict[str, Any]:
    """Return an optimizer's keywords as torch takes them, without `lr`, once a step has run with them."""
    known = {key: each.default for key, each in inspect.signature(kind).parameters.items() if key != "params"}
    settings = {}
    for key, value in args.items():
        if key not in known:
            raise ConfigErrorAt(f"unknown setting {key!r}; {suggest(key, [*known, 'params'])}", (key,))
        if key in _IMPLEMENTATION:
            continue
        if isinstance(known[key], bool) != isinstance(value, bool) or isinstance(value, str | dict | None):
            raise ConfigErrorAt(f"`{key}` should be like its default, {known[key]!r}, not {value!r}", (key,))
        settings[key] = tuple(map(_real, value)) if isinstance(value, list) else value
    weight = torch.ones(1)
    weight.grad = torch.ones(1)
    try:
        kind([weight], **settings, foreach=False).step()
    except Exception as error:
        raise ConfigError(f"{error}; correct its args") from error
    return {key: value for key, value in settings.items() if key != "lr"}


def _real(number: Any) -> Any:
    return float(number) if isinstance(number, int) else number  # JSON writes 0.0 as 0, and torch wants floats.


def _find(component: Compiled, known: Mapping[str, type], also: str | None = None) -> Any:
    """Return the class that a component names, once its arguments have proved to be that class's own."""
    if component.type not in known:
        raise _fault(component, f"unknown type; {suggest(component.type, known)}")
    parameters = inspect.signature(known[component.type]).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    accepted = parameters.keys() - {"params"} | ({also} if also else set())
    if not takes_any and (key := min(component.args.keys() - accepted, default=None)) is not None:
        raise _fault(component, f"unknown argument {key!r}; {suggest(key, accepted)}")
    return known[component.type]


def _fault(component: Compiled, problem: str) -> ConfigError:
    return ConfigError(f"{_title(component)}: {problem}")


def _title(component: Compiled) -> str:
    return f"component {component.name!r} ({component.type})"


@contextmanager
def _blaming(component: Compiled) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _fault(component, f"{error}; correct its args") from error
