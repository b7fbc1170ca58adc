"""A bundle in words, for `inspect` and the report: its model, what a device does with a task, and what that reveals."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from device_runtime.bundle.manifest import Manifest
from device_runtime.components import DLTrainer, find_trainer, registry
from device_runtime.components.stats import private_loss
from device_runtime.components.tally import Tally
from device_runtime.compression import Codec, Compression
from device_runtime.config import ComponentResolver, TrainConfig, process_train_config
from device_runtime.config.grammar import Declaration, parse_config
from device_runtime.errors import ConfigError
from device_runtime.interfaces import EventHandler, Executor, Filter, Transform
from device_runtime.privacy.guarantee import Guarantee
from device_runtime.privacy.local import filter_guarantee
from device_runtime.specs import Feature, Label, Weight
from host import figures
from host.privacy.statement import Statement

MAX_LISTED = 20
UNPROTECTED = "none: updates have no privacy guarantee, and can reveal the examples behind them"
_MAX_ARGUMENT_LENGTH = 60
_LABEL_KINDS = {
    "index": "a class number",
    "distribution": "a weight for each class",
    "binary": "targets from 0 to 1",
    "value": "numbers to predict",
}


class TensorCount(NamedTuple):
    tensors: int
    values: int
    bytes: int

    @classmethod
    def of(cls, weights: Iterable[Weight]) -> "TensorCount":
        sizes = [(math.prod(weight.shape), sum(part.nbytes for part in weight.parts)) for weight in weights]
        return cls(len(sizes), sum(values for values, _ in sizes), sum(size for _, size in sizes))

    def __str__(self) -> str:
        values, tensors = figures.count(self.values, "value"), figures.count(self.tensors, "tensor")
        return f"{values} in {tensors} ({figures.size(self.bytes)})"


def weights_by_kind(manifest: Manifest) -> dict[str, TensorCount]:
    kinds: dict[str, list[Weight]] = {}
    for weight in manifest.weights:
        kinds.setdefault("local" if weight.local else weight.kind, []).append(weight)
    return {kind: TensorCount.of(weights) for kind, weights in kinds.items()}


def rounded_weights(manifest: Manifest) -> dict[str, TensorCount]:
    """Count the frozen weights that `model.frozen_dtype` has rounded, by the type in which they are stored."""
    rounded = [weight for weight in manifest.weights if weight.stored_as and weight.dtype == "float32"]
    dtypes = sorted({str(weight.stored_as) for weight in rounded})
    return {dtype: TensorCount.of(weight for weight in rounded if weight.stored_as == dtype) for dtype in dtypes}


def bytes_per_round(manifest: Manifest) -> dict[str, int]:
    """Return the encoded size of the tensors that one device gets and sends for one task, with any table whole."""
    return {"down": Codec.of_downloads(manifest).payload_bytes, "up": Codec.of_uploads(manifest).payload_bytes}


def describe_model(manifest: Manifest) -> dict[str, list[str]]:
    """Return lines of text about a model, under each heading that applies."""
    traffic, has_several = bytes_per_round(manifest), len(manifest.labels) > 1
    tables = [weight.name for weight in manifest.weights if weight.by_row]
    described = {
        "Inputs": [_describe_feature(name, feature) for name, feature in manifest.features.items()],
        "Labels" if has_several else "Label": [_describe_label(label) for label in manifest.labels.values()],
        "Classes": [
            f"{name}: " * has_several + listing(label.classes)
            for name, label in manifest.labels.items()
            if label.classes
        ],
        "Weights": [f"{kind}: {tally}" for kind, tally in weights_by_kind(manifest).items()],
        "Rounded": [f"to {dtype}: {tally}" for dtype, tally in rounded_weights(manifest).items()],
        "Each round": [
            f"{figures.size(traffic['down'])} down and {figures.size(traffic['up'])} up, for each device",
            *([f"That is the most, since only the changed rows of {listing(tables)} travel"] if tables else []),
        ],
        "Compression": _describe_compression(manifest.compression) if manifest.compression else [],
        "Eligibility": manifest.eligibility.lines() if manifest.eligibility else [],
    }
    return {heading: lines for heading, lines in described.items() if lines}


def _describe_compression(compression: Compression) -> list[str]:
    share = f", {100 * compression.fraction:g}% of the values" if compression.fraction else ""
    return [f"{compression.download or 'float32'} down, {compression.upload or 'float32'} up{share}"]


def _describe_feature(name: str, feature: Feature) -> str:
    return f"{name}: {feature.dtype} {list(feature.shape)}{_source(feature)}"


def _source(spec: Feature | Label) -> str:
    if isinstance(spec, Feature) and spec.made_from:
        return f", the {'length' if spec.length_of else 'mask'} of {spec.made_from}"
    if isinstance(spec, Feature) and spec.encoding:
        return f", encoded from {listing([f'{rule.column} ({rule.type})' for rule in spec.encoding.rules])}"
    if spec.pad is not None:
        return f", a sequence that is padded with {spec.pad} to {'the longest in its batch' if spec.length else 'that'}"
    return f", from the columns {listing(spec.columns)}" if spec.columns else ""


def _describe_label(label: Label) -> str:
    limit = f" below {label.class_count}" if label.kind == "index" and label.class_count else ""
    kind = "index" if label.classes and label.dtype == "int64" else label.kind
    return f"{label.name}: {label.dtype} {list(label.shape)}, {_LABEL_KINDS[kind]}{limit}{_source(label)}"


def listing(names: Sequence[str]) -> str:
    rest = len(names) - MAX_LISTED
    return ", ".join(names[:MAX_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")


class PipelineStep(NamedTuple):
    stage: str
    text: str


class PipelineFacts(NamedTuple):
    steps: list[PipelineStep]
    privacy: Statement | None

    @property
    def update_terms(self) -> Guarantee | None:
        """The terms by which the host clips and noises updates."""
        return self.privacy.update_terms if self.privacy else None

    @property
    def guarantee(self) -> Guarantee | None:
        return self.privacy.guarantee if self.privacy else None

    @property
    def privacy_lines(self) -> list[str]:
        if (privacy := self.privacy) is None:
            return [UNPROTECTED]
        return [privacy.headline(), f"trusts {privacy.trusted}", f"not covered: {'; '.join(privacy.uncovered)}"]


def describe_pipeline(
    train_config: Mapping[str, Any], config: TrainConfig | None = None, guarantee: Guarantee | None = None
) -> PipelineFacts:
    """Describe a train config under its manifest's `guarantee`.

    Pass the resolved `config` if there is one, since a plugin may replace or extend Filter.DP. Without it no plugin is
    needed or run, and a type that is not built in is described by its name and arguments.
    """
    declarations = parse_config(train_config).declarations
    config = config or without_plugins(train_config)
    declared = {id(config.objects[name]): declaration for name, declaration in declarations.items()}
    steps = [step for step in _steps(config, declared, guarantee) if step.text]
    guarantee = guarantee or filter_guarantee(config)
    return PipelineFacts(steps, Statement(guarantee, private_loss(config)) if guarantee else None)


def without_plugins(train_config: Mapping[str, Any]) -> TrainConfig:
    """Resolve a train config, with a stand-in for each type that is not built in."""
    types = {each.type: _BuiltInOrStandIn for each in parse_config(train_config).declarations.values()}
    return process_train_config(train_config, types)


class _StandIn(Executor, Filter, Transform, EventHandler):
    """A component that does nothing, and fits every place in a train config."""


class _BuiltInOrStandIn(ComponentResolver):
    def resolve(self) -> Any:
        built_in = registry()
        maker = built_in.get(self.comp_type) or built_in.get(f"{self.comp_type.partition('.')[0]}.*", _StandIn)
        if issubclass(maker, ComponentResolver):
            return maker(self.comp_type, self.comp_name, self.comp_args).resolve()
        try:
            return ComponentResolver(self.comp_type, self.comp_name, self.comp_args, maker).resolve()
        except ConfigError:  # A plugin's type, which may also replace a built-in one and take other arguments.
            return _StandIn()


def _steps(
    config: TrainConfig, declared: Mapping[int, Declaration], guarantee: Guarantee | None
) -> Iterator[PipelineStep]:
    def chain(components: Iterable[Any] | None, joint: str = ", then ") -> str:
        return joint.join(call(declared[id(each)].type, declared[id(each)].args) for each in components or ())

    executor, trainer = config.find_executor("train"), find_trainer(config)
    if isinstance(executor, Tally):
        yield PipelineStep("Count", "the values in its records")
        yield PipelineStep("Protect the counts", _protection(guarantee) if guarantee else "")
        yield PipelineStep("Send", "them as an update")
        return
    yield PipelineStep("Receive", "the current weights")
    yield PipelineStep("Filter them", chain(config.in_filters))
    yield PipelineStep("Run", "" if executor is trainer else chain([executor]))
    yield PipelineStep("Before each step", chain(trainer.pre))
    names_loss = id(trainer.loss) in declared  # Otherwise an objective, or the model's own loss, may be in use.
    yield PipelineStep("Train", _training(trainer, guarantee, is_executor=executor is trainer, names_loss=names_loss))
    yield PipelineStep("After each step", chain(trainer.post))
    yield PipelineStep("Tell handlers", chain(config.event_handlers, ", "))
    yield PipelineStep("Filter the update", chain(config.out_filters))
    yield PipelineStep("Protect it", _protection(guarantee) if guarantee else "")
    is_private = guarantee or filter_guarantee(config)
    yield PipelineStep("Send", "the change in the weights" + ("" if is_private else ", and the number of examples"))


def _protection(guarantee: Guarantee) -> str:
    if guarantee.noises_steps:
        return ""
    then = ", then add noise" if guarantee.noises_updates else ", then mask it" if guarantee.secure_aggregation else ""
    return f"clip it to a norm of {guarantee.clip_norm:g}{then}"


def _training(trainer: DLTrainer, guarantee: Guarantee | None, *, is_executor: bool, names_loss: bool) -> str:
    optimizer = call(trainer.optimizer.type, trainer.optimizer.args | {"lr": trainer.ungrouped_lr})
    step = f"{optimizer} on {call(trainer.loss.type, trainer.loss.args) if names_loss else 'the loss'}"
    if trainer.proximal_mu:
        step += f" and a proximal term of {trainer.proximal_mu:g}"
    if trainer.gradient_accumulation_steps > 1:
        step += f", stepping once in {trainer.gradient_accumulation_steps:,} batches"
    if not is_executor:
        return step
    if guarantee and guarantee.steps:
        return f"{figures.count(guarantee.steps, 'step')} of DP-SGD on sampled batches, with {step}"
    order = "shuffled batches" if trainer.shuffle else "batches"
    return f"{figures.count(trainer.epoch, 'epoch')} in {order} of {trainer.batch_size:,}, with {step}"


def call(kind: str, args: Mapping[str, Any]) -> str:
    return f"{kind}({', '.join(f'{key}={brief(value)}' for key, value in args.items())})" if args else kind


def brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=lambda _: "a component")
    return text if len(text) <= _MAX_ARGUMENT_LENGTH else f"{text[:_MAX_ARGUMENT_LENGTH]}..."
