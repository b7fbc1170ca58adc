"""Probing the model: running it in PyTorch on synthetic examples, so that a mistake is named before compiling.

Running a model can change it: an observer keeps ranges, a cache fills. So every probe runs on a copy, the `trial`.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from device_runtime.engines import self_test
from device_runtime.errors import first_line
from device_runtime.specs import Feature, Label
from device_runtime.tensors import Array, Tensors
from exporters.errors import CompileError
from exporters.keras.layout import Layer
from exporters.keras.survey import survey
from exporters.models.isolation import copy_on_write, plain_kernels, seeded
from exporters.models.step import BadObjective, BoundModel, Objective, Outcome, TorchBatch, TrainStep
from exporters.torch_internals import set_persistent
from exporters.tracing.sites import Locator
from exporters.tracing.stand_ins import GivenDraws
from host.packager.objectives import MissingArray, RunsTheModel

ROWS = 7
_LARGE = 10_000_000
_SINGLE_ROWS = 12
"""How many single rows must all give no finite loss. One may by chance, where a mask hides all of its labels."""


def is_large(module: nn.Module) -> bool:
    """Whether the model has so many parameters that the cost of its probes matters."""
    return sum(parameter.numel() for parameter in module.parameters()) >= _LARGE


def few_rows(network: BoundModel, least: int = 2) -> int:
    """Return the rows for a probe that need not tell the batch's axis from the others."""
    return least if is_large(network.module) else ROWS


def synthetic_features(features: Mapping[str, Feature], rows: int = ROWS, seed: int = 0) -> Tensors:
    stream = self_test.Stream(2 * seed)  # Under an even seed, every mask starts with a 1.

    def values(spec: Feature) -> Array:
        if not spec.made_from:
            return self_test.feature(stream, (rows, *spec.shape), spec.dtype, spec)
        longest = (features.get(spec.made_from) or spec).shape[:1]  # The length of a label may always be 1.
        return self_test.length_or_mask(spec, rows, *longest or [1])

    return {name: values(spec) for name, spec in features.items()}


def inputs(network: BoundModel, rows: int = ROWS, seed: int = 0) -> dict[str, Tensor]:
    return {name: torch.tensor(array) for name, array in synthetic_features(network.features, rows, seed).items()}


def arguments(network: BoundModel, rows: int = ROWS) -> TorchBatch:
    """Make a batch for `forward`, of synthetic features, and of zeros for any label that it may take."""
    forms = network.labels.items()
    labels = {name: torch.zeros((rows, *form.shape), dtype=getattr(torch, form.dtype)) for name, form in forms}
    return TorchBatch(inputs(network, rows), labels)


def batch(step: TrainStep, rows: int = ROWS, seed: int = 0) -> TorchBatch:
    stream, specs = self_test.Stream(2 * seed + 1), step.labels.items()
    labels = {name: torch.tensor(self_test.label(stream.random((rows, *spec.shape)), spec)) for name, spec in specs}
    return TorchBatch(inputs(step.network, rows, seed), labels)


@contextmanager
def running(
    network: BoundModel, advice: str = "", *, training: bool, objective: Objective | None = None, seed: int = 0
) -> Iterator[None]:
    """Run the user's code seeded and without gradients. Report any error with its layer, its line and the `advice`."""
    try:
        network.set_mode(training=training)
        if objective is not None:
            objective.train(training)
        with seeded(seed), plain_kernels(), torch.no_grad():
            yield
    except CompileError:
        raise
    except MissingArray as error:
        raise BadObjective(f"{Locator(network, objective).of_error(error)} {error}") from error
    except (Exception, SystemExit) as error:
        site, reason = Locator(network, objective).of_error(error), first_line(error)
        problem = f"{site} fails in PyTorch with {type(error).__name__}: {reason}. {advice}"
        raise CompileError(problem.strip()) from error


@contextmanager
def stepping(trial: TrainStep, advice: str = "", *, training: bool, backward: bool, seed: int = 0) -> Iterator[None]:
    """Do as `running` does, for a whole step with its objective. With `backward`, gradients are recorded."""
    if isinstance(trial.objective, RunsTheModel) and not training:  # It has run in training mode already.
        advice = "It runs in evaluation mode too, where the model may give other outputs; choose by `model.training`"
    with (
        running(trial.network, advice, training=training, objective=trial.objective, seed=seed),
        torch.set_grad_enabled(backward),
    ):
        yield


def call(network: BoundModel, rows: int = ROWS, *, training: bool = False) -> Any:
    """Return all the outputs of a copy of the model."""
    trial = network.copy()
    with running(trial, _about_inputs(network), training=training):
        return trial.call(arguments(trial, rows))


def predict(network: BoundModel) -> Tensor:
    """Return the prediction of a copy of the model, which must have a row of scores for each example."""
    output, advice = network.pick(call(network), ROWS), _about_inputs(network)
    if output.shape[:1] != (ROWS,):
        raise CompileError(f"for {ROWS} examples the model gives {list(output.shape)}; give one row each. {advice}")
    if not output.is_floating_point():
        raise CompileError(f"the model gives {output.dtype}, which has no gradient; return its scores instead")
    return output


def _about_inputs(network: BoundModel) -> str:
    given = in_words(network.features)
    fix = "change the model to fit the data, or declare `inputs`"
    if any(feature.pad is not None for feature in network.features.values()):
        fix += ", where a sequence has its `max_length`, and `mask_of` or `length_of` makes an input from it"
    return f"It was given {given} for each example; {fix}"


def _about_step(step: TrainStep) -> str:
    labels: dict[str, Feature | Label] = {**step.labels, **step.network.labels}
    if isinstance(step.objective, RunsTheModel) or len(labels) != 1:
        given = in_words({**step.network.features, **labels})
        return f"Its batch has {given} for each example; change the code to fit the data, or declare `inputs`"
    (label,) = labels.values()
    return (
        f"The label is {label.dtype} {list(label.shape)} for each example; check the loss's args and the model's "
        "output, or declare the label under `inputs`"
    )


def in_words(specs: Mapping[str, Feature | Label]) -> str:
    return ", ".join(f"{name} of {spec.dtype} {list(spec.shape)}" for name, spec in specs.items())


def with_warm_caches(step: TrainStep, min_batch: int) -> TrainStep:
    """Return a copy with the same `state_dict` and full caches, since a trace would fill them with fake tensors."""
    trial, names = step.copy(), step.network.tensors().keys()
    score_both_modes(trial, batch(trial, few_rows(trial.network, min_batch)))
    for name in trial.network.tensors().keys() - names:  # A buffer that was registered as None is a cache.
        set_persistent(*trial.network.owner(name), False)
    return trial


def copies_of(network: BoundModel) -> dict[str, Tensor]:
    """Copy the `state_dict`, for a step to run on in its place."""
    own = network.tensors().items()
    return {name: copy_on_write(tensor) if isinstance(tensor, nn.Parameter) else tensor.clone() for name, tensor in own}


def rehearse(trial: TrainStep, tensors: dict[str, Tensor]) -> Any:
    """Run the model once on `tensors`: through the objective if only that knows how, or else by its `forward`."""
    if isinstance(trial.objective, RunsTheModel):
        return trial.score(tensors, batch(trial))
    with trial.network.using(tensors):
        return trial.network.call(arguments(trial.network))


def layers_of(step: TrainStep) -> dict[str, Layer]:
    trial = step.copy()
    network = trial.network

    def run() -> Tensor:
        if network.signature is None:
            rehearse(trial, {})
        else:
            with suppress(CompileError):  # A model need not have a prediction.
                return network.predict({}, arguments(network))
        return torch.zeros(ROWS)

    with stepping(trial, training=False, backward=False):
        return survey(network.module, run)


def perturbed_weights(network: BoundModel, spread: float, seed: int) -> dict[str, Tensor]:
    with seeded(seed), torch.no_grad():
        trained = {name: own for name, own in network.tensors().items() if own.requires_grad}
        return {name: own + spread * torch.randn_like(own) for name, own in trained.items()}


def shortest_batch(step: TrainStep) -> int:
    """Return 1, or 2 if PyTorch refuses to train on a single row, or has a loss only for more, as with a variance."""
    try:
        if any(score(step.copy(), batch(step, 1, seed), seed=seed).loss.isfinite() for seed in range(_SINGLE_ROWS)):
            return 1
    except CompileError:
        return 2
    return 2 if try_step(step).loss.isfinite() else 1


def score(
    trial: TrainStep,
    examples: TorchBatch,
    *,
    tensors: Mapping[str, Tensor] | None = None,
    training: bool = True,
    backward: bool = False,
    seed: int = 0,
) -> Outcome:
    """Run the objective. `trial` must be a copy, and keeps whatever the step leaves in it."""
    with stepping(trial, _about_step(trial), training=training, backward=backward, seed=seed):
        outcome = trial.score(dict(tensors or {}), examples.map(Tensor.clone))
        if backward:
            trial.gradients(outcome.loss, own := trial.network.tensors())
            if any(tensor.grad is not None for tensor in own.values() if tensor.is_leaf):
                raise trial.objective.refusal(
                    "calls backward(), whose gradients no step would use; add that loss to the one that it returns, "
                    "or take an input's gradient with torch.autograd.grad"
                )
    return outcome.detach()


def try_step(step: TrainStep, rows: int = ROWS, *, backward: bool = False) -> Outcome:
    """Return the outcome of a copy of the step, in training mode, on a synthetic batch."""
    return score(step.copy(), batch(step, rows), backward=backward)


def sums_rows(step: TrainStep) -> bool:
    """Whether the loss is a sum over the batch, so that it doubles when each row is there twice."""
    once = batch(step)
    with constant_draws():
        single, double = (score(step.copy(), each).loss for each in (once, once.map(lambda x: torch.cat([x, x]))))
    return bool((double - 2 * single).abs() < 0.01 * single.abs())


def can_train(step: TrainStep, rows: int, seed: int) -> bool:
    """Whether PyTorch gives a finite loss and finite gradients for a synthetic batch."""
    trial = step.copy()
    with suppress(CompileError), stepping(trial, training=True, backward=True, seed=seed):
        loss = trial.score({}, batch(trial, rows, seed)).loss
        return all(each.isfinite().all() for each in (loss, *trial.gradients(loss, trial.network.tensors()).values()))
    return False


def score_both_modes(trial: TrainStep, examples: TorchBatch, seed: int = 0) -> list[Tensor]:
    """Return the results of evaluating and then of training, and leave the `state_dict` as it was."""
    results: list[Tensor] = []
    for training in False, True:
        results += score(trial, examples, tensors=copies_of(trial.network), training=training, seed=seed).tensors()
    return results


def constant_draws() -> GivenDraws:
    """Make every random draw low enough that dropout drops nothing, and so alike that a shuffle is a reversal."""
    return GivenDraws(lambda shape: torch.linspace(0.01, 0.009999, math.prod(shape)).reshape(tuple(shape)))


def run_hooked(
    run: Callable[[], object], install: Callable[[Any], None], see: Callable[[FrameType, str, Any], Any]
) -> None:
    """Call `run` under `sys.setprofile` or `sys.settrace`, on a new thread so that a debugger keeps its own hooks."""
    with ThreadPoolExecutor(1, initializer=install, initargs=(see,)) as thread:
        thread.submit(run).result()
