"""Checking each program against PyTorch, and recording PyTorch's answers as the bundle's self-test.

A program may differ by rounding alone. To learn how far that can go, PyTorch answers each trial twice, the second time
with its weights perturbed in their last bits, and the tolerance grows with the difference.

The cases are chosen to catch lost optimizer state, a batch size or a length that was taken for a constant, and a zero
gradient that turns into NaN.

Each answer must be right in only one of a case's trials, because rounding now and then tips a ReLU over its kink. A
fault that the optimizer itself hides, as Adam hides a gradient's scale, changes no update and is not seen.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from device_runtime import tensors
from device_runtime.bundle import archive
from device_runtime.bundle.archive import Bundle
from device_runtime.bundle.manifest import FORMAT_VERSION, FreeLength, Manifest, has_term
from device_runtime.engines.compiled import CompiledModel
from device_runtime.engines.interface import Trainable
from device_runtime.engines.self_test import (
    SCALAR,
    Expected,
    Faults,
    SelfTest,
    Trial,
    answer,
    disagreement,
    lasting_fault,
    root_mean_square,
    run_self_test,
    sample,
    self_test_fault,
)
from device_runtime.errors import EdgeError, first_line
from device_runtime.interfaces import Batch, rows_in
from device_runtime.mapping import CHUNK_BYTES, release
from device_runtime.tensors import Array, Tensors
from exporters.eager import EagerModel
from exporters.errors import CompileError, Uncompilable
from host.measuring import MAX_ROWS
from host.packager import spilling

_UPDATE_TOLERANCE = 1e-2  # Relative. Among a million ReLUs a few always tip, and move a gradient by about 1e-3.
_OUTPUT_TOLERANCE = 2e-4
_PERTURBATION = 2**-21  # Relative: a few times a program's rounding, so it tips any ReLU that a program may.
_STEP_SIZE = 3e-3  # Relative to the weights: far above their rounding, and too small for training to turn chaotic.
_PROBING_LR = 1e-3
_MIDDLE_LENGTH = 37
_TRIALS = 3
_LARGE = 50_000_000
"""A model of so many weights gets one trial fewer. That is stricter, and one ReLU among its many counts for little."""
_SEEDS = 2 * _TRIALS  # Half of the seeds may give masks or lengths that the model cannot take.
_SEEDS_FOR_A_MASK = 100  # A mean over a mask is NaN if the mask selects nothing, as it often does in a short batch.
_STORED_ELEMENTS = 32
_VISIBLE_PULL = 0.3  # FedProx is checked at a mu that takes back this share of a weight's drift in each SGD step.

_NOT_FINITE = (
    "gives NaN or infinity; look for a log, a root or a division that needs a small epsilon, or for a mean over a mask "
    "that selects nothing; or say where an input's or a label's values lie, as in "
    "`inputs: {x: {trial_ranges: [[5, 6]]}}`"
)

_End = Literal["min", "max"] | None
_Arrays = Mapping[str, Array]


def verify(draft: Bundle, reference: EagerModel, batches: Sequence[Batch] = ()) -> SelfTest:
    """Refuse the draft unless each of its programs trains as the `reference` does. Return the self-test for devices.

    The programs are checked on any real `batches` too, of which none is kept.
    """
    # PyTorch answers before any engine is loaded, so that the two do not take memory at once.
    check = ReferenceCheck(reference, draft)
    # Real numbers may be of any size, and so may their gradients. Real tokens suit the rate that made-up ones do.
    shares_rate = _is_large(draft.manifest) and not _has_floats(draft.manifest, "feature", "label")
    real = _RealCheck(reference, draft, batches, check.lr if shares_rate else None)
    self_test = check.self_test()
    for engine in draft.manifest.engines:
        _require_agreement(_loaded(draft, engine), real, check)
    if has_term(draft.manifest):
        # At the job's own mu, FedProx's term may move the check's few short steps by less than rounding does.
        mu = _VISIBLE_PULL / check.lr
        stronger = ReferenceCheck(reference.with_proximal_mu(mu), draft)
        for engine in draft.manifest.engines:
            _require_agreement(_loaded(draft, engine).with_proximal_mu(mu), stronger)
    return self_test


def find_verified(path: Path, draft: Manifest, reference: EagerModel, batches: Sequence[Batch]) -> Bundle | None:
    """Return the bundle at `path`, if it has the draft's bytes, and the model and engines still pass its self-test.

    The job's data may have changed since it was written, so its programs must pass on the real `batches` as well.
    """
    with suppress(Exception):  # The whole check follows, and explains any fault that is real.
        earlier = Bundle(path)
        files = {name: digest for name, digest in earlier.manifest.files.items() if name != archive.SELF_TEST}
        is_same = (earlier.format_version, earlier.manifest.replace(files=files)) == (FORMAT_VERSION, draft)
        if is_same and not self_test_fault(reference, earlier):
            real = _RealCheck(reference, earlier, batches)
            for engine in earlier.manifest.engines:
                run_self_test(model := _loaded(earlier, engine))
                _require_agreement(model, real)
            return earlier
    return None


def _is_large(manifest: Manifest) -> bool:
    return sum(math.prod(spec.shape) for spec in manifest.weights) >= _LARGE


def _has_floats(manifest: Manifest, *roles: str) -> bool:
    return any(slot.role in roles and slot.dtype == "float32" for slot in manifest.train.inputs)


def _loaded(bundle: Bundle, engine: str) -> CompiledModel:
    """Return a bundle's programs. A large model's take as many threads as PyTorch has had for its answers."""
    if not _is_large(bundle.manifest):
        return CompiledModel(bundle, engine)
    spilling.trim_heap()
    return CompiledModel(bundle, engine, torch.get_num_threads())


def _require_agreement(model: CompiledModel, *checks: "ReferenceCheck") -> None:
    for check in checks:
        try:
            fault = check.fault(model)
        except EdgeError:
            raise
        except Exception as error:
            fault = f"the runtime fails with {error}"
        if fault:
            where = " on the job's own data" if isinstance(check, _RealCheck) else ""
            raise Uncompilable(
                f"the {model.engine} program does not train as PyTorch does{where}, so it was not written: {fault}. "
                "Look in the model for Python that depends on the batch size, for state or random numbers that "
                "torch does not see, or for an operator at a point where it has no gradient"
            )


class _Answered(NamedTuple):
    """A trial, and PyTorch's full answers to it."""

    trial: Trial
    answers: _Arrays


class _ReferenceTrial(NamedTuple):
    """A trial as the bundle keeps it, with a sample of each answer, and the tolerance for the whole of each."""

    sampled: Trial
    tolerances: dict[str, float]
    is_steady: bool
    """Whether the perturbation moved every answer so little that it did not even double a tolerance."""
    answered: _Answered | None
    """The full answers are kept for a case's first trial alone, since the others are seldom needed."""


class ReferenceCheck:
    """The trials: several steps down to the shortest batch, one on the longest, and one with some zero gradients."""

    def __init__(self, model: Trainable, draft: Bundle, lr: float | None = None) -> None:
        manifest, weights = draft.manifest, draft.local | draft.starting_weights
        self._model, self._draft, self._weights = model, draft, weights
        self._shared = [spec.name for spec in manifest.weights if spec.kind == "shared"]
        self._sizes = {name: root_mean_square(array) for name, array in weights.items()}
        self._is_large = _is_large(manifest)
        self._problem = _NOT_FINITE
        rows = manifest.train.min_batch if self._is_large else min(5, manifest.train.max_batch)
        self.lr = lr or self._learning_rate(rows)

    @cached_property
    def _cases(self) -> Sequence[Iterable[_ReferenceTrial]]:
        manifest, lr = self._draft.manifest, self.lr
        shortest, longest = manifest.train.min_batch, min(manifest.train.max_batch, MAX_ROWS)
        middle = shortest if self._is_large and longest < 3 else min(3, longest)
        several = (min(5, longest), middle, shortest) * _repeats(self._draft)
        cases = [self._case(Trial(seed=0, lr=lr, rows=several))]
        if manifest.train.lengths or longest > several[0] or not self._is_large:  # Or else that began with the same.
            cases.append(self._case(Trial(seed=_SEEDS, lr=lr, rows=(longest,)), at="max"))
        if manifest.train.lengths:
            cases.append(self._case(Trial(seed=4 * _SEEDS, lr=lr, rows=several[1:3]), at="min"))
        if manifest.privacy and manifest.privacy.noises_steps:
            rows = (1, 1, 1) if manifest.has_sequences else (3, 2, 1)  # Only a batch's first row has no padding.
            cases.append(self._case(Trial(seed=3 * _SEEDS, lr=lr, rows=rows, split=True)))
        if not all(cases):
            raise CompileError(f"no program can be checked, since on made-up inputs PyTorch itself {self._problem}")
        has_floats = _has_floats(manifest, "feature")
        if has_floats and (blank := self._case(Trial(seed=2 * _SEEDS, lr=lr, rows=several[1:2], blank=True))):
            cases.append(blank)
        return cases

    def fault(self, model: Trainable) -> str | None:
        """Say how `model` differs from PyTorch, if it does. This compares every element, and a device only a sample."""
        for case in self._cases:
            if fault := lasting_fault(self._faults(model, each) for each in case):
                return fault
        return None

    def self_test(self) -> SelfTest:
        return SelfTest(cases=tuple(tuple(each.sampled for each in case) for case in self._cases))

    def _faults(self, model: Trainable, reference: _ReferenceTrial) -> Faults:
        trial = reference.sampled.replace(expected={})
        answers = reference.answered.answers if reference.answered else self._ask(self._weights, trial)
        given = answer(model, self._draft, self._weights, trial)
        self._draft.release()
        return _compared(given, answers, reference.tolerances)

    def _learning_rate(self, rows: int) -> float:
        probes = self._answered(Trial(seed=0, lr=_PROBING_LR, rows=(rows,)), evaluates=False)
        moved = next(filter(None, (self._movement(answers) for _, answers in probes)), None)
        size = _overall((self._sizes[name], self._weights[name].size) for name in self._shared) or 0.1
        return float(f"{min(_PROBING_LR * _STEP_SIZE * size / moved, 1):.1g}") if moved else _PROBING_LR

    def _movement(self, answers: _Arrays, kind: str = "update") -> float:
        arrays = (answers[f"{kind} of {name}"] for name in self._shared)
        return _overall((root_mean_square(array), array.size) for array in arrays)

    def _case(self, first: Trial, at: _End = None) -> list[_ReferenceTrial]:
        trials: list[_ReferenceTrial] = []
        for answered in self._answered(first, at):
            # Perturbing can only widen a tolerance, so a large model is spared it where it has just changed little.
            perturbs = not (self._is_large and trials and trials[0].is_steady)
            if reference := self._reference(answered, perturbs=perturbs):
                trials.append(reference._replace(answered=None) if trials else reference)
            if len(trials) == _TRIALS - self._is_large:
                break
        return trials

    def _answered(self, first: Trial, at: _End = None, *, evaluates: bool = True) -> Iterator[_Answered]:
        first = first.replace(lengths=_lengths(self._draft.manifest.train.lengths, len(first.rows), at))
        tried = 0
        for trial in (first.replace(seed=first.seed + offset) for offset in range(_SEEDS_FOR_A_MASK)):
            answers = self._ask(self._weights, trial, evaluates=evaluates)
            if is_finite := _are_finite(answers):
                yield _Answered(trial, answers)
            is_empty_mean = not is_finite and answers and np.isfinite(self._movement(answers))
            if (tried := tried + (not is_empty_mean)) == _SEEDS:
                return

    def _ask(self, weights: Tensors, trial: Trial, *, evaluates: bool = True) -> _Arrays:
        """Return PyTorch's answers, of which there are none if it fails."""
        try:
            answers = self._frugally(partial(answer, self._model, self._draft, weights, trial, evaluates=evaluates))
        except Exception as error:
            self._problem = f"fails with {first_line(error)}; let the model take such inputs, in batches of any size"
            return {}
        return spilling.set_aside({name: np.asarray(array, np.float32) for name, array in answers.items()})

    def _frugally(self, ask: Callable[[], Tensors]) -> Tensors:
        if self._is_large:
            spilling.trim_heap()
            # The disk may be full, and `torch.func` refuses to run so. A fault of the model's own is met again below.
            with suppress(OSError, RuntimeError), spilling.activations_on_disk():
                return ask()
        return ask()

    @cached_property
    def _perturbed(self) -> Tensors:
        signs, factors = np.random.default_rng(0), np.array([1 - _PERTURBATION, 1 + _PERTURBATION], np.float32)
        weights = {name: array.copy() for name, array in self._weights.items()}
        for flat in (array.reshape(-1) for array in weights.values() if array.dtype == np.float32):
            for part in np.array_split(flat, flat.nbytes // CHUNK_BYTES + 1):
                part *= factors[signs.integers(2, size=part.size)]
        self._draft.release()
        return dict(spilling.set_aside(weights))

    def _least_tolerances(self, answered: _Answered) -> dict[str, tuple[float, float]]:
        """Return the share of each answer's size that it may always be off by, and a further amount."""
        trial, answers = answered
        # A gradient that is zero in theory, as a bias has before a BatchNorm, is all rounding in practice.
        noise = 1e-4 * self._movement(answers)
        floors = {f"update of {name}": noise + 2e-7 * size for name, size in self._sizes.items()}
        if trial.split:
            noise = 1e-4 * self._movement(answers, "gradient")
            floors |= {f"gradient of {name}": noise for name in self._shared}
        return {
            name: (_UPDATE_TOLERANCE, floors[name]) if name in floors else (_OUTPUT_TOLERANCE, 1e-6) for name in answers
        }

    def _reference(self, answered: _Answered, *, perturbs: bool = True) -> _ReferenceTrial | None:
        if not _are_finite(others := self._ask(self._perturbed, answered.trial) if perturbs else answered.answers):
            return None
        tolerances, expected, is_steady = {}, {}, True
        for name, (share, floor) in self._least_tolerances(answered).items():
            mine = answered.answers[name]
            sensitivity = np.asarray(mine - others[name])
            size, moved = root_mean_square(mine), root_mean_square(sensitivity)
            tolerances[name] = share * size + _margin(mine.size) * moved + floor
            is_steady &= tolerances[name] <= 2 * (share * size + floor)
            if name.startswith(SCALAR):
                continue
            kept, kept_sensitivity = sample(mine, _STORED_ELEMENTS), sample(sensitivity, _STORED_ELEMENTS)
            scale, spread = max(size, root_mean_square(kept)), max(moved, root_mean_square(kept_sensitivity))
            expected[name] = Expected(
                sample=tuple(float(f"{number:.7g}") for number in kept),
                tolerance=float(f"{share * scale + _margin(kept.size) * spread + floor:.2g}"),
            )
            release([mine])
        return _ReferenceTrial(answered.trial.replace(expected=expected), tolerances, is_steady, answered)


class _RealTrial(Trial):
    """A trial whose batches are given. It is never written to a bundle."""

    given: Any

    def batches(self, manifest: Manifest) -> list[Batch]:
        return [self.given] * len(self.rows)


class _RealCheck(ReferenceCheck):
    """One case, with a trial for each real batch. PyTorch answers a further trial only if the last one left a doubt."""

    def __init__(self, model: Trainable, draft: Bundle, batches: Sequence[Batch], lr: float | None = None) -> None:
        self._batches = batches
        super().__init__(model, draft, lr)
        self._further = self._answered(Trial(seed=0, lr=self.lr, rows=(1, 1)))
        self._known = list(islice(self._further, 1))

    def fault(self, model: Trainable) -> str | None:
        faults = filter(None, (self._faults_on(model, each) for each in self._trials()))
        # Where PyTorch itself fails on the data, there is nothing to compare, and training will say what is wrong.
        return lasting_fault(chain([first], faults)) if (first := next(faults, None)) else None

    def _trials(self) -> Iterator[_Answered]:
        yield from self._known
        for answered in self._further:
            self._known.append(answered)
            yield answered

    def _faults_on(self, model: Trainable, answered: _Answered) -> Faults | None:
        """Compare one trial. The perturbed weights can only widen a tolerance, so they are tried only after a fault."""
        given, answers = answer(model, self._draft, self._weights, answered.trial), answered.answers
        self._draft.release()
        least = self._least_tolerances(answered).items()
        faults = _compared(given, answers, {name: a * root_mean_square(answers[name]) + b for name, (a, b) in least})
        if not any(faults.values()):
            return faults
        reference = self._reference(answered)
        return _compared(given, answers, reference.tolerances) if reference else None

    def _answered(self, first: Trial, at: _End = None, *, evaluates: bool = True) -> Iterator[_Answered]:
        for seed, batch in enumerate(self._batches):
            trial = _RealTrial(seed=seed, lr=first.lr, rows=(rows_in(batch),) * len(first.rows), given=batch)
            if _are_finite(answers := self._ask(self._weights, trial, evaluates=evaluates)):
                yield _Answered(trial, answers)


def _compared(given: Tensors, answers: _Arrays, tolerances: Mapping[str, float]) -> Faults:
    faults = {}
    for name, most in tolerances.items():
        faults[name] = disagreement(name, given[name], expected := answers[name], most)
        release([expected])
    return faults


def _are_finite(answers: _Arrays) -> bool:
    return bool(answers) and all(map(tensors.is_finite, answers.values()))


def _repeats(draft: Bundle) -> int:
    """Return how often the first case repeats its three batches. RAdam changes its rule at about the sixth step."""
    if all(component["type"] != "Optimizer.RAdam" for component in draft.train_config["components"]):
        return 1
    return 3 if draft.manifest.train.accumulation_steps == 1 else 6


def _lengths(ranges: Mapping[str, FreeLength], steps: int, at: _End) -> dict[str, tuple[int, ...]]:
    """Choose each free length for each step: at one end of its range, or else odd and even ones between the ends."""
    chosen = {}
    for place, (name, limits) in enumerate(ranges.items()):
        middle = min((limits.min + limits.max) // 2, limits.min + _MIDDLE_LENGTH) - place
        sizes = [getattr(limits, at)] * steps if at else [middle + (0, 1, -2)[step % 3] for step in range(steps)]
        chosen[name] = tuple(min(max(size, limits.min), limits.max) for size in sizes)
    return chosen


def _margin(elements: int) -> float:
    """Return the multiple of the perturbation's effect to allow. Few elements measure it poorly, so they get more."""
    return 2 + 16 / max(elements, 1) ** 0.5


def _overall(parts: Iterable[tuple[float, int]]) -> float:
    """Return the root mean square of several arrays together, from that of each and its number of elements."""
    sizes, counts = np.array([*parts]).T
    return math.sqrt(sizes**2 @ counts / max(counts.sum(), 1))
