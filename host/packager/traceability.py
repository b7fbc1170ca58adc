"""What PyTorch can run, but a trace would carry wrongly and the self-test could miss.

Python runs once while compiling, so a coin that it tosses stays as it fell. And a program's packed sequences are padded
ones with a mask, whose `data` is not laid out as PyTorch's is.
"""

import os
import random
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from types import FrameType
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from device_runtime.errors import PACKAGES, is_library
from exporters.errors import CompileError
from exporters.models.step import TrainStep
from exporters.torch_internals import pack_padded_kernel
from exporters.tracing.recorder import DEPENDS_ON_PACKING
from exporters.tracing.recurrent import recurrent_stand_ins
from exporters.tracing.sites import Locator, Site
from exporters.tracing.stand_ins import replacing
from host.packager import probe
from host.packager.hidden_state import find_dependence
from host.packager.symbolic import BranchExplorer, SymbolicUniform, SymbolicValue

_TIMERS = [name + unit for name in ("time", "monotonic", "perf_counter", "process_time") for unit in ("", "_ns")]
_CLOCKS = {getattr(time, name) for name in (*_TIMERS, "localtime", "gmtime", "strftime")}
_CALENDARS = ("date.today", "datetime.now", "datetime.today", "datetime.utcnow")
_SEEDING = ("manual_seed", "seed", "set_state")
_TRUSTED = (*PACKAGES, "torch")
_STEP = (TrainStep.score.__code__, TrainStep.gradients.__code__)
_MAX_ROWS = 256
_CUTS = None, slice(None), slice(-1), slice(3), slice(1)
"""The steps of its first sequence that each trial of packing keeps, since synthetic ones may all be of full length."""
_USE_TORCH = "use torch.rand, as in torch.where(torch.rand(()) < p, a, b), since Python runs only once"


class Obstacle(NamedTuple):
    """A reason why a step cannot be compiled. If it `defeats_stand_ins`, the torch engine must not use those either."""

    problem: str
    defeats_stand_ins: bool = False


def find_randomness(step: TrainStep, batch_size: int) -> Obstacle | None:
    """Find random numbers that torch does not draw, a use of the clock, or a generator that each step seeds again.

    A draw or a time that can change no result, as with a probability of 0, is no obstacle.
    """
    sizes = 2, min(batch_size, _MAX_ROWS)  # A model may toss its coin only for a short batch, or a full one.
    steps = [(probe.ROWS, False), *((rows, True) for rows in (probe.ROWS, *sizes))]
    found = _watch_for_randomness(step, sizes)
    if not found or find_dependence(step.copy(), stand_ins=_symbolic_randomness, steps=steps):
        return found
    with _replacing_randomness(time.perf_counter, lambda low=0, high=1: (low + high) / 2):
        return _watch_for_randomness(step, sizes)  # This finds only the sources that have no stand-in.


def _symbolic_randomness(branches: BranchExplorer) -> ExitStack:
    return _replacing_randomness(partial(SymbolicValue, branches), partial(SymbolicUniform, branches))


def _replacing_randomness(clock: Callable[[], Any], uniform: Callable[..., Any]) -> ExitStack:
    """Within a step, make the user's code and its libraries call these for the time and for a uniform draw."""

    def dispatch(real: Callable[..., Any], stand_in: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        is_in_step = any(frame.f_code in _STEP for frame, _ in traceback.walk_stack(caller))
        is_theirs = _package(caller) not in (*_TRUSTED, *sys.stdlib_module_names)
        return (stand_in if is_in_step and is_theirs else real)(*args, **kwargs)

    patches = ExitStack()
    for module, names, stand_in in (
        (time, _TIMERS, clock),
        (random, ["uniform"], uniform),
        (np.random, ["uniform"], uniform),
        (random, ["random"], lambda: uniform(0, 1)),
        (np.random, ["rand", "random"], lambda: uniform(0, 1)),
    ):
        for name in names:
            patches.enter_context(patch.object(module, name, partial(dispatch, getattr(module, name), stand_in)))
    return patches


def _watch_for_randomness(step: TrainStep, sizes: Sequence[int]) -> Obstacle | None:
    trial, found, numpy_draws = step.copy(), [], []
    locator = Locator(trial.network, trial.objective)

    def run_step(rows: int, *, training: bool, backward: bool = False) -> None:
        batch = probe.batch(trial, rows)
        with probe.stepping(trial, training=training, backward=backward):
            start = _numpy_state()
            loss = trial.score({}, batch).loss
            if backward:
                trial.gradients(loss, trial.network.tensors())
            numpy_draws.append(start != _numpy_state())

    def run() -> None:
        run_step(probe.ROWS, training=True, backward=True)
        run_step(probe.ROWS, training=False)
        for rows in sizes:
            with suppress(CompileError):
                run_step(rows, training=True)

    def see(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and (problem := _problem_with(function, frame)):
            found.append(problem._replace(problem=f"{locator.of_frame(_caller(frame))} {problem.problem}"))

    run_step(probe.ROWS, training=True, backward=True)  # A first step may import a module, and so draw a file's name.
    probe.run_hooked(run, sys.setprofile, see)
    if any(numpy_draws):
        site = _line_that_draws(run, locator)
        found.append(Obstacle(f"{site} draws from NumPy; {_USE_TORCH}"))
    return max(found, key=lambda each: each.defeats_stand_ins, default=None)


def _problem_with(function: Any, frame: FrameType) -> Obstacle | None:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, torch.Generator) and function.__name__ in _SEEDING:
        if _package(_caller(frame, beyond=("torch",))) not in _TRUSTED:
            problem = "seeds a generator in each step, where a program would draw afresh; keep the draws in a buffer"
            return Obstacle(problem, defeats_stand_ins=True)
    elif isinstance(owner, random.Random) or function is os.urandom:
        if _package(_caller(frame)) not in _TRUSTED:
            return Obstacle(f"draws in Python; {_USE_TORCH}")
    elif (function in _CLOCKS or function.__qualname__ in _CALENDARS) and not is_library(frame.f_code.co_filename):
        return Obstacle(f"reads the clock; remove that, or {_USE_TORCH}")
    return None


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _caller(frame: FrameType, beyond: tuple[str, ...] = ()) -> FrameType:
    """Return the nearest frame outside the standard library and NumPy."""
    passed = {*sys.stdlib_module_names, "numpy", *beyond}
    return next((each for each, _ in traceback.walk_stack(frame) if _package(each) not in passed), frame)


def _numpy_state() -> tuple[Any, ...]:
    _, key, *rest = np.random.get_state()
    return key.tobytes(), *rest  # type: ignore[attr-defined]


def _line_that_draws(run: Callable[[], None], locator: Locator) -> Site:
    """Find the line that draws from NumPy. A profiler cannot see NumPy's calls, so this watches its generator."""
    lines: list[tuple[Site, tuple[Any, ...]]] = []

    def see(frame: FrameType, event: str, _: Any) -> Any:
        if _package(frame) in (*_TRUSTED, "numpy", *sys.stdlib_module_names):
            return None
        lines.append((locator.of_frame(frame), _numpy_state()))
        return see

    probe.run_hooked(run, sys.settrace, see)
    return next((site for (site, before), (_, after) in pairwise(lines) if before != after), Site())


def settle_packing(step: TrainStep) -> tuple[TrainStep, Obstacle | None]:
    """Return the step with a stand-in for packed sequences that gives PyTorch's results, or say that none does."""
    recurrent = [layer for layer in step.network.module.modules() if isinstance(layer, nn.RNNBase)]
    if not recurrent:
        return step, None
    # A model that fails on one cut needs a batch's whole length. It may pass a shorter cut, but only by broadcasting.
    real = []
    for cut in _CUTS:
        if not (found := _packed_results(step, cut, trims=None)):
            break
        real.append((cut, found))
    for trims in False, True:
        ours = ((expected, _packed_results(step, cut, trims=trims)) for cut, expected in real)
        if all(given and all(map(_agree, expected, given)) for expected, given in ours):
            return replace(step, trims_packed=trims), None
    return step, Obstacle(f"the model: {DEPENDS_ON_PACKING}", defeats_stand_ins=True)


def _agree(real: Tensor, ours: Tensor) -> bool:
    real, ours = real.nan_to_num(0, 0, 0), ours.nan_to_num(0, 0, 0)
    return real.shape == ours.shape and bool((real - ours).norm() <= 1e-4 * real.norm() + 1e-6)


def _packed_results(step: TrainStep, cut: slice | None, *, trims: bool | None) -> list[Tensor] | None:
    """Return a step's outcome, or None if it fails. Without `trims`, PyTorch itself packs.

    Under a `cut` of the first sequence, each of the others is a step shorter than the one before.
    """
    trial = step.copy()
    padding = nullcontext() if trims is None else recurrent_stand_ins(trial.network.module, trims=trims)

    def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> Any:
        if cut:
            lengths = lengths.minimum(len(range(lengths[0])[cut]) - torch.arange(len(lengths))).clamp(min=1)
        return pack_padded_kernel(x, lengths, batch_first)

    with suppress(CompileError), padding, replacing({pack_padded_kernel: pack}, {}), probe.constant_draws():
        return probe.score(trial, probe.batch(trial)).tensors()
    return None
