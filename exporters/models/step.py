"""One training step, defined once. The tracer records these functions, and the reference runs the same ones eagerly."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from device_runtime.bundle.manifest import FreeLength
from device_runtime.errors import suggest
from device_runtime.metrics.scorecard import MAX_NAME, MAX_SCALARS
from device_runtime.specs import Feature, Label, Weight
from device_runtime.tensors import LOSS_PREFIX, Tensors
from exporters.errors import CompileError
from exporters.models.isolation import copy_module
from exporters.models.optimizer import OptimizerSpec
from exporters.torch_internals import using_tensors

_SCALAR_NAME = re.compile(r"[A-Za-z][\w./@-]*", re.ASCII)


def names_by_tensor(state: Mapping[str, Any]) -> dict[Tensor, list[str]]:
    """Return each tensor of a `state_dict` with its names, of which a tied tensor has several."""
    names: dict[Tensor, list[str]] = {}
    for name, tensor in state.items():
        if isinstance(tensor, Tensor):
            names.setdefault(tensor, []).append(name)
    return names


class TorchBatch(NamedTuple):
    """Some rows of each feature and of each label, by name."""

    features: dict[str, Tensor]
    labels: dict[str, Tensor]

    @property
    def rows(self) -> int:
        return len(next(iter(self.features.values())))

    def tensors(self) -> list[Tensor]:
        return [*self.features.values(), *self.labels.values()]

    def map(self, change: Callable[[Tensor], Tensor]) -> "TorchBatch":
        return TorchBatch(*({name: change(tensor) for name, tensor in part.items()} for part in self))

    def with_label(self, name: str, label: Tensor) -> "TorchBatch":
        return self._replace(labels=self.labels | {name: label})


class Signature(NamedTuple):
    """How `forward` takes a batch."""

    in_order: tuple[str, ...] = ()
    """The features that are passed by position."""
    by_keyword: Mapping[str, str] = {}
    """The name of the feature that each keyword gets."""
    labels: Mapping[str, str] = {}
    """The name of the label that each keyword gets, as Hugging Face's models take `labels`."""

    @property
    def features(self) -> tuple[str, ...]:
        return (*self.in_order, *self.by_keyword.values())


class Stored(NamedTuple):
    """A frozen tensor as a bundle holds it in fewer bits, with the array of each of its `parts`."""

    spec: Weight
    arrays: Tensors


@dataclass(frozen=True)
class BoundModel:
    """A user's module and their loss, with the way in which the module is called, and the output that is predicted."""

    module: nn.Module
    features: Mapping[str, Feature]
    """The features as the user's code gets them, after any transform."""
    output: str | int | None = None
    """The key or index of the prediction, if the module returns a dict or a tuple."""
    signature: Signature | None = None
    """None if `forward` cannot be called on the features, and only the objective knows how to run the model."""
    predicts: bool = False
    """Whether one of the outputs is the prediction."""
    labels: Mapping[str, Feature] = field(default_factory=dict)
    """The shape and type in which the user's own code gets a label, where a device may store it in others."""
    loss: nn.Module | None = None
    """The loss, if it is a module. Its tensors count as the model's, under names that begin with `LOSS_PREFIX`."""
    omitted: frozenset[str] = frozenset()
    """The loss's tensors that never change. They are compiled as constants, and left out of the `state_dict`."""
    constants: frozenset[str] = frozenset()
    """Buffers to compile as constants, so that the model may branch on them."""
    caches: frozenset[str] = frozenset()
    """Buffers outside the `state_dict` that the model writes to, and whose old values change no result."""
    placeholders: Mapping[str, Tensor] = field(default_factory=dict)
    """What a bundle stores for each range of an observer that has seen no data, and so is infinite or empty."""
    stored: Mapping[str, Stored] = field(default_factory=dict)
    """The frozen tensors that a program widens from narrow types. The module has exactly the widened values."""

    def copy(self) -> Self:
        loss = None if self.loss is None else copy_module(self.loss)
        return replace(self, module=copy_module(self.module), loss=loss)

    def roots(self) -> dict[str, nn.Module]:
        """Return the model and any loss, by the prefix of their tensors' names."""
        return {"": self.module} | ({} if self.loss is None else {LOSS_PREFIX: self.loss})

    def layers(self) -> dict[str, nn.Module]:
        """Return every layer of the model and of the loss, by name."""
        roots = self.roots().items()
        return {name: each for at, root in roots for name, each in root.named_modules(prefix=at.removesuffix("."))}

    def owner(self, name: str) -> tuple[nn.Module, str]:
        """Return the layer that holds a tensor, and the tensor's name within that layer."""
        prefix = _prefix_of(name)
        path, _, attribute = name.removeprefix(prefix).rpartition(".")
        return self.roots()[prefix].get_submodule(path), attribute

    def set_mode(self, *, training: bool) -> None:
        for root in self.roots().values():
            root.train(training)

    def state_dict(self) -> dict[str, Tensor]:
        """Return each tensor of the `state_dict` under every one of its names."""
        return {
            prefix + name: tensor
            for prefix, root in self.roots().items()
            for name, tensor in root.state_dict(keep_vars=True).items()
            if isinstance(tensor, Tensor) and prefix + name not in self.omitted
        }

    def tensors(self) -> dict[str, Tensor]:
        """Return the `state_dict`, with each tied tensor once, under its first name."""
        return {names[0]: tensor for tensor, names in names_by_tensor(self.state_dict()).items()}

    def aliases(self) -> dict[str, tuple[str, ...]]:
        """Return the other names of each tensor, by its first name."""
        return {first: tuple(others) for first, *others in names_by_tensor(self.state_dict()).values()}

    def buffers(self) -> dict[str, Tensor]:
        """Return every buffer, whether it is in the `state_dict` or not."""
        return {prefix + name: each for prefix, root in self.roots().items() for name, each in root.named_buffers()}

    def all_tensors(self) -> dict[str, Tensor]:
        return self.buffers() | self.tensors()

    @contextmanager
    def using(self, tensors: dict[str, Tensor]) -> Iterator[None]:
        """Run on `tensors` in place of the model's own. A buffer that is assigned anew is replaced in `tensors`."""
        parts: dict[str, dict[str, Tensor]] = {prefix: {} for prefix in self.roots()}
        for name, tensor in tensors.items():
            parts[_prefix_of(name)][name.removeprefix(LOSS_PREFIX)] = tensor
        with ExitStack() as stack:
            for prefix, root in self.roots().items():
                stack.enter_context(using_tensors(root, parts[prefix]))
            yield
        tensors.update({prefix + name: tensor for prefix, part in parts.items() for name, tensor in part.items()})

    def call(self, batch: TorchBatch) -> Any:
        """Return all of the model's outputs."""
        assert self.signature is not None
        in_order, by_keyword, labels = self.signature
        keywords = {keyword: batch.features[name] for keyword, name in by_keyword.items()}
        keywords |= {keyword: batch.labels[name] for keyword, name in labels.items()}
        return self.module(*(batch.features[name] for name in in_order), **keywords)

    def predict(self, tensors: dict[str, Tensor], batch: TorchBatch) -> Tensor:
        with self.using(tensors):
            return self.pick(self.call(batch), batch.rows)

    def pick(self, outputs: Any, rows: int) -> Tensor:
        """Return the prediction among the model's outputs for a batch of so many `rows`."""
        picked = outputs if isinstance(outputs, Tensor) else self._choose(outputs)
        # A bare `.squeeze()` in the model takes the batch's axis away from a single row.
        return picked.unsqueeze(0) if rows == 1 and picked.shape[:1] != (1,) else picked

    def _choose(self, outputs: Any) -> Tensor:
        if not isinstance(outputs, Mapping | tuple | list):
            raise CompileError(
                f"the model returns {type(outputs).__name__}; return a tensor, or a dict or tuple of them"
            )
        choices = tensors_in(outputs)
        choices |= {name: choices[at] for at, name in enumerate(getattr(outputs, "_fields", ())) if at in choices}
        usual = [key for key in ("logits", 0) if key in choices] or (list(choices) if len(choices) == 1 else [])
        key = usual[0] if self.output is None and usual else self.output
        if key not in choices:
            problem = "returns several outputs" if key is None else f"has no output {key!r}"
            hint = suggest("" if key is None else str(key), map(str, choices))
            raise CompileError(f"the model {problem}; set model.output to the one that the loss takes: {hint}")
        return choices[key]


def _prefix_of(name: str) -> str:
    return LOSS_PREFIX if name.startswith(LOSS_PREFIX) else ""


def tensors_in(outputs: Any) -> dict[Any, Tensor]:
    """Return the tensors among a model's several outputs, by key or by index."""
    if isinstance(outputs, tuple | list):
        outputs = dict(enumerate(outputs))
    parts = outputs.items() if isinstance(outputs, Mapping) else ()
    return {key: part for key, part in parts if isinstance(part, Tensor)}


class Outcome(NamedTuple):
    """What a step makes of a batch, before any update."""

    loss: Tensor
    predictions: Tensor | None
    scalars: dict[str, Tensor]

    def tensors(self) -> list[Tensor]:
        return [self.loss, *([] if self.predictions is None else [self.predictions]), *self.scalars.values()]

    def detach(self) -> "Outcome":
        predictions = None if self.predictions is None else self.predictions.detach()
        return Outcome(self.loss.detach(), predictions, {name: each.detach() for name, each in self.scalars.items()})


class Objective(nn.Module):
    """A function of the model and a batch that gives the loss. A named loss is one too, and so is a model's own."""

    title = "the objective"
    """What a message calls it."""

    def forward(self, network: BoundModel, batch: TorchBatch) -> Outcome:
        raise NotImplementedError

    def place(self) -> str:
        """Say where the loss is returned, for a message."""
        return self.title

    def outcome(self, result: Any, predictions: Tensor | None) -> Outcome:
        """Read what the user's code returned, which is the loss, or a dict of `loss` and further scalars."""
        scalars = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if "loss" not in scalars:
            keys = ", ".join(map(repr, scalars)) or "nothing"
            raise self.refusal(f'returns a dict of {keys:.200}, with no "loss"; put the loss to train on under "loss"')
        loss = scalars.pop("loss")
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()):
            raise self.refusal(f"must give one number for a batch, and gives {_in_words(loss)}; {_fix_for(loss)}")
        if len(scalars) > MAX_SCALARS:
            raise self.refusal(f"returns {len(scalars)} scalars beside the loss; keep at most {MAX_SCALARS}")
        return Outcome(loss.reshape(()), predictions, {name: self._scalar(name, x) for name, x in scalars.items()})

    def _scalar(self, name: Any, value: Any) -> Tensor:
        if not is_scalar_name(name):
            raise self.refusal(
                f"returns the key {name!r:.80}, which cannot name a metric; begin with a letter, and use up to "
                f"{MAX_NAME} letters, digits and the signs _ . / @ -"
            )
        if isinstance(value, Real):
            return torch.ones(()) * cast(float, value)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise self.refusal(
                f"returns {_in_words(value)} as {name!r}, but each entry beside the loss becomes a metric, and must "
                "be one number for a batch; take its mean, or leave it out"
            )
        return value.detach().reshape(()).float()

    def refusal(self, problem: str) -> "BadObjective":
        return BadObjective(f"{self.place()} {problem}")


class BadObjective(CompileError):
    """An objective whose result cannot be trained on."""


def is_scalar_name(name: Any) -> bool:
    return isinstance(name, str) and len(name) <= MAX_NAME and bool(_SCALAR_NAME.fullmatch(name))


def _in_words(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of {str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _fix_for(loss: Any) -> str:
    if isinstance(loss, Tensor):
        return "take its mean, or use reduction 'mean'" if loss.is_floating_point() else "compute it from the scores"
    if isinstance(loss, float):
        return "return the tensor itself, without .item() or float()"
    return 'return the loss as a tensor, or a dict such as {"loss": loss, "error": error}'


@dataclass(frozen=True)
class TrainStep:
    """A model with its objective and its optimizer: everything that decides what one step computes."""

    network: BoundModel
    labels: Mapping[str, Label]
    """The labels as a program gets them, after any transform."""
    objective: Objective
    optimizer: OptimizerSpec
    max_grad_norm: float | None = None
    proximal_mu: float = 0.0
    """FedProx (Li et al., 2020) descends the loss plus mu/2 times the squared distance from where the task began."""
    allows_stand_ins: bool = True
    """False if the tracer's stand-ins for random operators and packed sequences would change the step's result."""
    trims_packed: bool = False
    """Whether the result depends on a packed batch's being only as long as its longest sequence."""
    lengths: Mapping[str, FreeLength] = field(default_factory=dict)
    """The range of each free length that the features and the labels name."""
    unlisted: frozenset[str] = frozenset()
    """Buffers that a probe changed without reading data. Only a trace could prove that data never reaches them."""

    def copy(self) -> Self:
        return replace(self, network=self.network.copy(), objective=copy_module(self.objective))

    def with_label(self, label: Label) -> Self:
        return replace(self, labels={**self.labels, label.name: label})

    def set_mode(self, *, training: bool) -> None:
        self.network.set_mode(training=training)
        self.objective.train(training)

    def shaped(self, batch: TorchBatch) -> TorchBatch:
        """Give a batch's labels the shapes and types in which the user's own code takes them."""
        for name, form in self.network.labels.items():
            label = batch.labels[name]
            label = label if form.shape == self.labels[name].shape else label.reshape(len(label), *form.shape)
            batch = batch.with_label(name, label.to(getattr(torch, form.dtype)))
        return batch

    def score(self, tensors: dict[str, Tensor], batch: TorchBatch) -> Outcome:
        """Run the objective on a batch, with `tensors` in place of the model's own."""
        with self.network.using(tensors):
            return self.objective(self.network, self.shaped(batch))

    def gradients(self, loss: Tensor, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the gradient of each trainable tensor that the loss depends on."""
        trainable = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
        gradients = {}
        if trainable and loss.requires_grad:
            try:
                found = torch.autograd.grad(loss, list(trainable.values()), allow_unused=True)
            except RuntimeError as error:
                if "a second time" not in str(error):
                    raise
                raise self.objective.refusal(
                    "gives a loss whose backward pass has run already; leave backward() and the optimizer's step to "
                    "the trainer, and give retain_graph=True to any torch.autograd.grad"
                ) from error
            gradients = {name: each for name, each in zip(trainable, found, strict=True) if each is not None}
        if not gradients:
            raise self.objective.refusal(
                "gives a loss that depends on no trainable parameter; compute it from the model that is being "
                "trained, without detach, no_grad or argmax on the way, and leave one of its parameters unfrozen"
            )
        return gradients

    def set_gradients(self, tensors: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> None:
        """Store the gradients in each tensor's `.grad`, for the optimizer, and clip them to `max_grad_norm`."""
        trainable = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
        for name, tensor in trainable.items():
            tensor.grad = gradients[name].clone() if name in gradients else None
        if self.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(trainable.values(), self.max_grad_norm, foreach=False)
