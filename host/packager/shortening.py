"""Analysing a large language model on short sequences, since the analysis runs the model about forty times.

The result is used only if, at the job's own lengths, the model takes the very same path through its Python.
Otherwise the analysis is repeated at those lengths. Programs are always traced and verified at the job's own lengths.
"""

import gc
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import count
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from torch import nn

from device_runtime.errors import PACKAGES
from device_runtime.specs import Feature, Label
from exporters.errors import CompileError
from exporters.models.step import TrainStep
from host.packager import components, probe
from host.packager.spec import Analysis, BundleSpec

_Spec = TypeVar("_Spec", Feature, Label)
_Sizes = Mapping[int, int]
"""The length that takes the place of each length."""

_LONG = 32
"""A shorter sequence is left as it is."""
_SHORTEST = 4
_NOT_THE_MODELS = frozenset({*PACKAGES, "numpy", "torch", *sys.stdlib_module_names})


def analysed(spec: BundleSpec, analyse: Callable[[BundleSpec], Analysis]) -> Analysis:
    """Return what `analyse` finds for `spec`. Any refusal comes from a run at the job's own lengths."""
    if shorter := _short_lengths(spec):
        longer = {short: long for long, short in shorter.items()}
        labels = {name: y and y._replace(shape=_resized(y.shape, shorter)) for name, y in spec.labels.items()}
        with suppress(CompileError):
            short = analyse(replace(spec, features=_all_resized(spec.features, shorter), labels=labels))
            whole = _stretched(short.step, longer)
            if _owes_nothing_to_lengths(short.step, longer) and _runs_alike(short.step, whole, longer, short.min_batch):
                return short._replace(step=whole, labels=_all_resized(short.labels, longer))
    return analyse(spec)


def _short_lengths(spec: BundleSpec) -> _Sizes:
    """Choose a short length for each long sequence of tokens. It is no size of any weight, so it can be recognised."""
    tokens = (x.shape for x in spec.features.values() if x.dtype == "int64" and len(x.shape) == 1)
    long = sorted({length for (length,) in tokens if length >= _LONG})
    if not long or any(map(nn.parameter.is_lazy, spec.model.parameters())) or not probe.is_large(spec.model):
        return {}
    arrays = [each.shape for each in (*spec.features.values(), *spec.labels.values()) if each]
    taken = {size for shape in (*arrays, *(each.shape for each in spec.model.parameters())) for size in shape}
    taken |= {probe.ROWS, probe.ROWS - 2}  # Probes have batches of these sizes.
    shorter = dict(zip(long, (size for size in count(_SHORTEST) if size not in taken), strict=False))
    # A label that stays long may follow the tokens in some other way, such as by being one shorter.
    stays_long = any(size >= _LONG for y in spec.labels.values() if y for size in _resized(y.shape, shorter))
    return {} if stays_long or components.resolve(spec).trainer.pre else shorter


def _resized(shape: tuple[int, ...], sizes: _Sizes) -> tuple[int, ...]:
    return (sizes.get(shape[0], shape[0]), *shape[1:]) if shape else ()


def _all_resized(specs: Mapping[str, _Spec], sizes: _Sizes) -> dict[str, _Spec]:
    return {name: spec.replace(shape=_resized(spec.shape, sizes)) for name, spec in specs.items()}


def _stretched(step: TrainStep, longer: _Sizes) -> TrainStep:
    features, forms = (_all_resized(specs, longer) for specs in (step.network.features, step.network.labels))
    return replace(
        step,
        network=replace(step.network, features=features, labels=forms),
        labels=_all_resized(step.labels, longer),
        lengths={name: each.replace(max=longer.get(each.max, each.max)) for name, each in step.lengths.items()},
    )


def _owes_nothing_to_lengths(short: TrainStep, longer: _Sizes) -> bool:
    """Whether no label may be a place in a sequence, as an answer's start is, and no observer has a range for each."""
    return not short.network.placeholders and not any(
        y.class_count in longer or (y.dtype == "int64" and y.kind == "value" and y.shape == _resized(y.shape, longer))
        for y in short.labels.values()
    )


def _runs_alike(short: TrainStep, whole: TrainStep, longer: _Sizes, rows: int) -> bool:
    for training in True, False:
        first, second = _run(short, rows, training=training), _run(whole, rows, training=training)
        stretched = tuple(longer.get(size, size) for size in first.predicted)
        if sum(size in longer for size in first.predicted) > 1 or second != (first.path, stretched, True):
            return False
    return True


class _Run(NamedTuple):
    path: list[tuple[CodeType, int]]
    predicted: tuple[int, ...]
    """The shape of the predictions."""
    is_finite: bool


def _run(step: TrainStep, rows: int, *, training: bool) -> _Run:
    """Run a step on a copy, and note each instruction that it runs of the user's code and of libraries but torch."""
    trial, batch, path, outcomes = step.copy(), probe.batch(step, rows), [], []

    def see(frame: FrameType, event: str, _: Any) -> Any:
        if event == "call" and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_MODELS:
            return None
        frame.f_trace_opcodes = True  # One line may hold a branch.
        path.append((frame.f_code, frame.f_lasti))
        return see

    with ExitStack() as afterwards:
        if gc.isenabled():  # A finaliser that ran in the middle would add to the path.
            afterwards.callback(gc.enable)
            gc.disable()
        probe.run_hooked(lambda: outcomes.append(probe.score(trial, batch, training=training)), sys.settrace, see)
    loss, predictions, _ = outcomes[0]
    return _Run(path, tuple(getattr(predictions, "shape", ())), bool(loss.isfinite()))
