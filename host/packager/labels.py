"""Inferring the label that a loss takes: its shape, its type, and whether it holds classes or amounts.

For one of torch's losses, `label_for` reads that off the loss's class and the model's output. The user's own code gets
each label as the data has it, and `describe` watches its gradients to see what the label is. Nothing is then inferred
from the output's shape alone, since the output may as well be an embedding as a score for each class.
"""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from device_runtime.specs import DType, Feature, Label
from exporters.errors import CompileError
from exporters.ir import Shape
from exporters.models.isolation import Intercepting
from exporters.models.observed import ObservedLabel
from exporters.models.step import BadObjective, BoundModel, TrainStep, tensors_in
from exporters.torch_internals import tree_leaves
from exporters.tracing.sites import Locator, Site
from host.packager import probe
from host.packager.objectives import RunsTheModel

_Choice = TypeVar("_Choice")

_TAKE_CLASSES = (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss)
_TAKE_BINARY = (nn.BCELoss, nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss)
_USUAL_PADDING = (-1, 255, -100)
_TRIAL_RANGES = (None, (1, 3), (-0.75, -0.25), (20, 30), (2000, 3000))
_MAX_RUN = 1000
_MAX_WAYS = 27
"""The most combinations that are tried of several labels' types, and of their ranges."""
_ENOUGH_COMPARISONS = 40
"""Enough comparisons that nine in ten of them agree by chance only once in ten million times."""


def _takes_probabilities(loss: nn.Module) -> bool:
    """Whether the loss reads targets from 0 to 1, one for each score, as the probabilities of classes."""
    return isinstance(loss, (*_TAKE_BINARY, nn.CrossEntropyLoss, nn.KLDivLoss))


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def label_for(
    network: BoundModel, loss: nn.Module, output: Shape, observed: ObservedLabel | None, classes: int
) -> Label:
    """Return the label for one of torch's losses. Shapes are per example, and `classes` is the job's count, or 0."""
    name = observed.name if observed else "y"
    is_whole = observed is not None and math.prod(observed.shape) == math.prod(output)
    floats: dict[str, Any] = {"name": name, "shape": output, "dtype": "float32"}
    if isinstance(loss, nn.MultiLabelMarginLoss):
        return Label(name=name, shape=output, dtype="int64", kind="value")
    if not (_takes_probabilities(loss) or isinstance(loss, _TAKE_CLASSES)):
        return Label(kind="value", **floats)
    axis = class_axis(network, output, observed)
    count = output[axis - 1] if output else 1
    scored: dict[str, Any] = {"class_count": count, "class_axis": axis}

    if isinstance(loss, _TAKE_BINARY):
        if count > 1 and (not is_whole if observed else classes == count):
            return Label(kind="distribution", **floats, **scored)
        return Label(kind="binary", threshold=0.5 if isinstance(loss, nn.BCELoss) else 0.0, **floats)
    if isinstance(loss, _TAKE_CLASSES) and count == 1:
        raise CompileError(
            f"{type(loss).__name__} needs a score for each class, but the model gives {list(output)} for an example; "
            "give it one for each class, or use Loss.BCEWithLogitsLoss for two classes, or Loss.MSELoss for amounts"
        )
    if isinstance(loss, nn.KLDivLoss) or (isinstance(loss, nn.CrossEntropyLoss) and is_whole):
        return Label(kind="distribution", **floats, **scored)
    shape, ignored = output[: axis - 1] + output[axis:], getattr(loss, "ignore_index", None)
    return Label(name=name, shape=shape, dtype="int64", kind="index", ignore_index=ignored, **scored)


def class_axis(network: BoundModel, output: Shape, observed: ObservedLabel | None) -> int:
    """Find the batch's axis of classes. Torch has `[B, K, H, W]`, but sequence models give `[B, T, K]`."""
    if len(output) < 2:
        return 1
    fits_first, fits_last = (
        observed and _squeezed(rest) == _squeezed(observed.shape) for rest in (output[1:], output[:-1])
    )
    if fits_first != fits_last:
        return 1 if fits_first else len(output)
    if len(output) > 2:
        return 1
    is_sequence = any(feature.shape[:1] == output[:1] for feature in network.features.values())
    if output[0] != output[1] or output[0] == 1:
        return 2 if is_sequence else 1
    if time := _axis_that_shrinks(network, output[0]):
        return 3 - time
    if is_sequence and fits_first:
        raise CompileError(
            f"the model gives {list(output)} for an example, and nothing shows which axis has the classes; use a loss "
            "of your own, such as cross_entropy(scores.transpose(1, 2), labels) for [time, classes]"
        )
    return 2 if is_sequence else 1


def _axis_that_shrinks(network: BoundModel, length: int) -> int | None:
    """Find which axis of a square prediction shrinks with the input, or None if the model takes no shorter input."""
    for place in 0, 1:
        shorter = {
            name: spec.replace(shape=(*spec.shape[:place], length - 1, *spec.shape[place + 1 :]))
            for name, spec in network.features.items()
            if spec.shape[place : place + 1] == (length,)
        }
        with suppress(CompileError):
            shape = probe.predict(replace(network, features={**network.features, **shorter})).shape[1:]
            if sorted(shape) == [length - 1, length]:
                return 1 + shape.index(length - 1)
    return None


class _ScoreLayout(NamedTuple):
    """Where a prediction has a score for each class."""

    label: str
    axis: int
    classes: int
    shape: Shape
    """The shape of the labels that the scores are for."""
    shift: int
    """1 if each score is for the next token's label, and otherwise 0."""


def dtypes_for(observed: ObservedLabel) -> list[DType]:
    """List the types to try for a label: the data's own, and then any that can hold its values without loss."""
    own: DType = observed.dtype or ("int64" if observed.is_integer else "float32")
    others: list[DType] = [] if observed.is_declared else ["float32", "int64"] if observed.is_integer else []
    return list(dict.fromkeys([own, *others]))


def form_of(observed: ObservedLabel) -> Feature:
    """Return the shape and the type in which the user's own training loop would give a label."""
    return Feature(shape=observed.shape, dtype=dtypes_for(observed)[0])


def class_numbers(name: str, shape: Shape = ()) -> ObservedLabel:
    """Return the label that is assumed in a job which neither has nor declares one."""
    return ObservedLabel(name, shape, True, "int64", is_declared=True)


def first_that_runs(ways: Sequence[TrainStep], observed: Mapping[str, ObservedLabel]) -> TrainStep:
    """Return the first of these ways to get the loss that PyTorch can run, with synthetic labels that suit it.

    The self-test explains a loss that is never finite.
    """
    faults: list[CompileError] = []
    for dtypes in combinations(map(dtypes_for, observed.values())):
        forms = {
            name: Feature(shape=each.shape, dtype=dtype)
            for (name, each), dtype in zip(observed.items(), dtypes, strict=True)
        }
        choices = [list(_trial_labels(name, each, forms[name].dtype)) for name, each in observed.items()]
        for way in ways:
            running = []
            for labels in combinations(choices):
                step = replace(way, network=replace(way.network, labels=forms), labels={y.name: y for y in labels})
                try:
                    if probe.try_step(step, backward=True).loss.isfinite():
                        return step
                    running.append(step)
                except CompileError as error:
                    faults.append(error)
            if running:
                return running[0]
    raise next((fault for fault in faults if isinstance(fault, BadObjective)), faults[0])


def combinations(choices: Iterable[Sequence[_Choice]]) -> list[tuple[_Choice, ...]]:
    """List ways to take one from each of the `choices`, beginning with those that depart least from the first ones."""
    ranked: list[tuple[int, tuple[_Choice, ...]]] = [(0, ())]
    for options in choices:
        longer = ((rank + place, (*way, each)) for rank, way in ranked for place, each in enumerate(options))
        ranked = sorted(longer, key=lambda each: each[0])[:_MAX_WAYS]
    return [way for _, way in ranked]


def _trial_labels(name: str, observed: ObservedLabel, dtype: DType) -> Iterator[Label]:
    stored: DType = "float32" if dtype == "float32" and not observed.is_text else "int64"
    for limits in _trial_ranges(observed, stored):
        yield Label(name=name, shape=observed.shape, dtype=stored, kind="value", trial_range=limits)


def describe(step: TrainStep, observed: Mapping[str, ObservedLabel], declared_classes: int = 0) -> TrainStep:
    """Return a step that runs, with its prediction if it has one, and with what each of its labels is."""
    _refuse_broadcasting(step)
    ways = _ways_to_predict(step)
    whole = {name: each for name, each in observed.items() if each.is_integer}
    found = ((way, _as_classes(way, name, each, declared_classes)) for way in ways for name, each in whole.items())
    scored = next((way.with_label(label) for way, label in found if label), None)
    step = scored or (ways[0] if len(ways) == 1 else step)
    for name, each in observed.items():
        if step.labels[name].kind == "value" and math.prod(each.shape) == 1:
            _refuse_out_of_range(step, name, each)
    return step if scored or len(observed) != 1 or not step.network.predicts else _as_amounts(step, *observed.values())


def _ways_to_predict(step: TrainStep) -> list[TrainStep]:
    """Return the step once for each output that may be its prediction. Of several, only a label can pick one."""
    network = step.network
    if network.signature is None:
        if network.output is not None:
            raise CompileError("model.output: the model's forward cannot be called on the job's features; remove it")
        return []
    if network.predicts or network.output is not None:
        probe.predict(network)
        keys = [network.output]
    else:
        outputs = probe.call(network)
        parts = {None: outputs} if isinstance(outputs, Tensor) else tensors_in(outputs)
        keys = [key for key, part in parts.items() if has_scores(part)]
    keys = ["logits"] if "logits" in keys else keys
    return [replace(step, network=replace(network, output=key, predicts=True)) for key in keys]


def has_scores(output: Tensor) -> bool:
    """Whether an output for a probe's batch has a row of real numbers for each example."""
    return output.is_floating_point() and output.shape[:1] == (probe.ROWS,)


def _as_amounts(step: TrainStep, observed: ObservedLabel) -> TrainStep:
    """Give the only label the prediction's shape, if it has as many values, so that a metric can compare the two."""
    (label,), output, loss = step.labels.values(), output_shape(step.network), step.network.loss
    if _squeezed(output) != _squeezed(observed.shape):
        return step
    are_probabilities = not label.trial_range and all(0 <= value <= 1 for value in observed.extremes)
    if are_probabilities and loss is not None and _takes_probabilities(loss):
        return step.with_label(label_for(step.network, loss, output, observed, 0).replace(name=label.name))
    return step.with_label(label.replace(shape=output))


def output_shape(network: BoundModel) -> Shape:
    """Return the shape of one example's prediction."""
    return tuple(probe.predict(network).shape[1:])


def _trial_ranges(observed: ObservedLabel, dtype: DType) -> Iterator[tuple[float, float] | None]:
    """Yield ranges for synthetic labels. The bundle reveals the one that is used, so it is never the data's own.

    The exception is a short run of whole numbers, which says no more than a list of classes does.
    """
    yield from [observed.trial_range] if observed.trial_range else _TRIAL_RANGES
    if observed.is_integer and observed.extremes and observed.extremes[-1] - observed.extremes[0] < _MAX_RUN:
        yield observed.extremes[0], observed.extremes[-1] + (dtype == "int64")


def _broadcasting_site(trial: TrainStep, rows: int) -> Site | None:
    """Find the first line at which a column of predictions meets a row of labels, or the reverse."""
    locator, sites = Locator(trial.network, trial.objective), list[Site]()

    def watch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        met = {(each.shape, each.requires_grad) for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)}
        is_crossed = any(shape[:2] == (rows, 1) and ((rows, *shape[2:]), not side) in met for shape, side in met)
        is_square = isinstance(result, Tensor) and result.shape[:2] == (rows, rows)
        if is_crossed and (is_square or func.__name__.endswith("_loss")):
            sites.append(locator.of_frame(sys._getframe()))
        return result

    with Intercepting(watch):
        probe.score(trial, probe.batch(trial, rows), backward=True)
    return next(iter(sites), None)


def _refuse_broadcasting(step: TrainStep) -> None:
    """Refuse a loss that compares every prediction with every label, so that the model would learn their mean."""
    for rows in probe.ROWS, probe.ROWS - 2:  # A layer may happen to be as wide as one batch is long.
        if not step.labels or (site := _broadcasting_site(step.copy(), rows)) is None:
            return
    label = min(step.labels.values(), key=lambda each: each.dtype != "float32")
    name, shape = label.name, label.shape
    raise CompileError(
        f"{site} broadcasts [batch, 1] against [batch], and so compares each prediction with every label; the "
        f"label has the shape {list(shape)} for each example, so reshape one to the other in the loss, or declare "
        f"`inputs: {{{name}: {{shape: {list(shape[1:] if shape[:1] == (1,) else (1, *shape))}}}}}`"
    )


def _refuse_out_of_range(step: TrainStep, name: str, observed: ObservedLabel) -> None:
    """Refuse data with a label that PyTorch refuses. A program checks no index, and so would train on it."""
    for value in observed.extremes[:1] + observed.extremes[-1:]:
        batch = probe.batch(step)
        batch.labels[name].fill_(value)
        try:
            probe.score(step.copy(), batch)
        except CompileError as error:
            whose = f" in {name!r}" if len(step.labels) > 1 else ""
            raise CompileError(f"the data has a label of {value:g}{whose}, on which {error}") from error


def _as_classes(step: TrainStep, name: str, observed: ObservedLabel, declared: int) -> Label | None:
    """Return the label as class numbers, if the loss takes it so and each prediction has a score for each class."""
    layouts = list(_possible_layouts(name, output_shape(step.network), observed.shape))
    gradients = _Gradients(step)
    rewarded = (each for each in layouts if _rewards_the_class(gradients, each))
    takes_any_class = not step.labels[name].trial_range
    as_declared = (way for way in layouts if way.classes == declared and takes_any_class and _is_read(gradients, way))
    if (scores := next(chain(rewarded, as_declared), None)) is None:
        return None
    outside = (int(value) for value in observed.extremes if not 0 <= value < scores.classes)
    strays = {value: _is_ignored(gradients, scores, value) for value in outside}
    accepted = [value for value, is_ignored in strays.items() if is_ignored is not None]
    if len(accepted) > 1 or False in strays.values():
        return None
    usual = (getattr(step.network.loss, "ignore_index", None), *_USUAL_PADDING)
    padding = (each for each in usual if isinstance(each, int) and _is_ignored(gradients, scores, each))
    return Label(
        name=name,
        shape=scores.shape,
        dtype="int64",
        kind="index",
        class_count=scores.classes,
        class_axis=scores.axis,
        ignore_index=accepted[0] if accepted else next(padding, None),
        shift=scores.shift,
    )


def _possible_layouts(name: str, output: Shape, label: Shape) -> Iterator[_ScoreLayout]:
    for axis in sorted({1, len(output)}, reverse=True) if output else ():
        shape = output[: axis - 1] + output[axis:]
        if output[axis - 1] > 1 and _squeezed(shape) == _squeezed(label):
            yield _ScoreLayout(name, axis, output[axis - 1], shape, 0)
            if len(shape) == 1 and shape[0] > 1:
                yield _ScoreLayout(name, axis, output[axis - 1], shape, 1)


class _Gradients:
    """Gives the loss's gradient by the scores for a batch of labels. It remembers the last two, which often recur."""

    def __init__(self, step: TrainStep) -> None:
        self._unshifted = lru_cache(2)(lambda scores, label: _gradient(step, scores, torch.tensor(label)))

    def __call__(self, scores: _ScoreLayout, label: Tensor) -> Tensor:
        gradient = self._unshifted(scores._replace(shift=0), tuple(label.flatten().tolist()))
        return gradient[:, :-1] if scores.shift else gradient


def _rewards_the_class(gradients: _Gradients, scores: _ScoreLayout) -> bool:
    """Whether a class's score is pushed up harder where it is the label than where it is not."""
    generator, agreed, compared = torch.Generator().manual_seed(0), 0, 0
    shape = (_rows(scores), *scores.shape)
    for _ in range(4):
        one = torch.randint(scores.classes, shape, generator=generator)
        other = (one + torch.randint(1, scores.classes, shape, generator=generator)) % scores.classes
        try:
            difference = gradients(scores, one) - gradients(scores, other)
        except CompileError:
            return False
        at_one, at_other = (difference.gather(-1, each.unsqueeze(-1)[:, scores.shift :]) for each in (one, other))
        pushes = torch.cat([-at_one, at_other])
        agreed, compared = agreed + int((pushes > 0).sum()), compared + int((pushes != 0).sum())
        if compared >= _ENOUGH_COMPARISONS or (pushes.numel() >= _ENOUGH_COMPARISONS and not compared):
            break
    return compared >= _ENOUGH_COMPARISONS / 4 and agreed >= 0.9 * compared


def _is_read(gradients: _Gradients, scores: _ScoreLayout) -> bool:
    """Whether the loss depends on these scores at all."""
    with suppress(CompileError):
        return bool(gradients(scores, torch.ones((_rows(scores), *scores.shape), dtype=torch.int64)).any())
    return False


def _is_ignored(gradients: _Gradients, scores: _ScoreLayout, value: int) -> bool | None:
    """Whether a label of `value` pushes no class's score up, or None if PyTorch refuses that label."""
    label = torch.ones((_rows(scores), *scores.shape), dtype=torch.int64)
    usual = gradients(scores, label)[0].min()
    label[0] = value
    with suppress(CompileError):
        return bool(gradients(scores, label)[0].min() > 0.1 * usual)
    return None


def _rows(scores: _ScoreLayout) -> int:
    return 2 if math.prod(scores.shape) >= _ENOUGH_COMPARISONS else probe.ROWS  # A language model's scores are large.


def _gradient(step: TrainStep, scores: _ScoreLayout, label: Tensor) -> Tensor:
    """Return the gradient of the loss by the scores, with their classes last, for the labels of `_rows` examples.

    The loss may read the scores before a last softmax, or from a pass of its own. So where it does not read the
    prediction, the first intermediate result that stands for the same scores serves instead.
    """
    trial, axis, results = step.copy(), scores.axis, list[Tensor]()
    is_aside = isinstance(trial.objective, RunsTheModel)
    rows, form = _rows(scores), step.labels[scores.label].shape
    batch = probe.batch(trial, rows).with_label(scores.label, label.reshape(rows, *form))
    shape = (rows, *scores.shape[: axis - 1], scores.classes, *scores.shape[axis - 1 :])

    def keep(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.shape == shape and result.requires_grad:
            results.append(result)
        return result

    def stands_for(result: Tensor, predictions: Tensor) -> bool:
        if not is_aside:
            return result.argmax(axis).equal(predictions.argmax(axis))
        # The objective may have run the model on other inputs, and an untrained one picks alike on any.
        forms = result, result.softmax(axis), result.log_softmax(axis), result.sigmoid()
        return any(torch.allclose(each, predictions, 1e-4, 1e-6) for each in forms)

    with probe.stepping(trial, training=not is_aside, backward=True), probe.constant_draws():
        with Intercepting(keep):
            loss, predictions, _ = trial.score({}, batch.map(Tensor.clone))
        assert predictions is not None
        sources = [predictions] if predictions.requires_grad else []
        sources += [each for each in results if stands_for(each, predictions)]
        found = (torch.autograd.grad(loss, each, retain_graph=True, allow_unused=True)[0] for each in sources)
        return next((each for each in found if each is not None), torch.zeros(shape)).movedim(axis, -1)
