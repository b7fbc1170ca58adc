"""PyTorch's answers to the self-test, and how far from them rounding alone can take a program."""

from dataclasses import dataclass

import numpy as np

from device_runtime.bundle.manifest import Manifest
from device_runtime.bundle.self_test import (
    Expected,
    SelfTest,
    Trainable,
    Trial,
    answer,
    disagreement,
    first_fault,
    root_mean_square,
    sample,
)
from device_runtime.tensors import Array, Tensors
from exporters.errors import CompileError

_UPDATE_TOLERANCE = 1e-2  # Relative. Among a million ReLUs a few always tip, and move a gradient by about 1e-3.
_OUTPUT_TOLERANCE = 2e-4
_MARGIN = 10  # Over the effect that the last bit of the weights has on PyTorch's own answer.
_STEP_SIZE = 3e-3  # Relative to the weights: far above their rounding, and too small for training to turn chaotic.
_PROBING_LR = 1e-3
_MAX_ROWS = 256
_STORED_ELEMENTS = 32


@dataclass(frozen=True)
class _Reference:
    trial: Trial
    answers: Tensors
    wobbles: Tensors
    """How much each answer changes when the weights do in their last bit."""
    floors: dict[str, float]

    def tolerance(self, name: str, count: int | None = None) -> float:
        expected, wobble = self.answers[name], self.wobbles[name]
        share = _UPDATE_TOLERANCE if name.startswith("update") else _OUTPUT_TOLERANCE
        return share * _scale(expected, count) + _MARGIN * _scale(wobble, count) + self.floors.get(name, 1e-6)

    def fault(self, given: Tensors) -> str | None:
        faults = (disagreement(name, given[name], mine, self.tolerance(name)) for name, mine in self.answers.items())
        return next(filter(None, faults), None)

    def stored(self) -> Trial:
        expected = {
            name: Expected(
                sample=tuple(float(f"{number:.7g}") for number in sample(mine, _STORED_ELEMENTS)),
                tolerance=float(f"{self.tolerance(name, _STORED_ELEMENTS):.2g}"),
            )
            for name, mine in self.answers.items()
        }
        return self.trial.replace(expected=expected)


def _scale(array: Array, count: int | None) -> float:
    return max(root_mean_square(array), root_mean_square(sample(array, count)) if count else 0)


class Check:
    """Several steps down to the shortest batch, one on the longest, and one in which some gradients are zero."""

    def __init__(self, pytorch: Trainable, manifest: Manifest, weights: Tensors) -> None:
        self._pytorch, self._manifest, self._weights = pytorch, manifest, weights
        shortest, longest = manifest.train.min_batch, min(manifest.train.max_batch, _MAX_ROWS)
        several = (min(5, longest), min(3, longest), shortest)
        lr = self._learning_rate(several[0])
        self._cases = [
            self._finite([Trial(seed=seed, lr=lr, rows=several) for seed in (0, 1, 2)]),
            self._finite([Trial(seed=seed, lr=lr, rows=(longest,)) for seed in (3, 4)]),
        ]
        if not all(self._cases):
            raise CompileError(
                "PyTorch itself gives NaN or infinity for this model on inputs between 0 and 1, so no program can be "
                "checked against it; look for a log, a root or a division that needs a small epsilon"
            )
        if blank := self._finite([Trial(seed=seed, lr=lr, rows=several[1:2], blank=True) for seed in (5, 6, 7)]):
            self._cases.append(blank)

    def fault(self, model: Trainable) -> str | None:
        """Compares every element, where a device's self-test compares a sample."""
        for case in self._cases:
            if fault := first_fault(
                each.fault(answer(model, self._manifest, self._weights, each.trial)) for each in case
            ):
                return fault
        return None

    def self_test(self) -> SelfTest:
        return SelfTest(cases=tuple(tuple(each.stored() for each in case) for case in self._cases))

    def _learning_rate(self, rows: int) -> float:
        trials = (Trial(seed=seed, lr=_PROBING_LR, rows=(rows,)) for seed in (0, 1))
        movements = (self._movement(answer(self._pytorch, self._manifest, self._weights, trial)) for trial in trials)
        moved = next((movement for movement in movements if 0 < movement < np.inf), None)
        size = _overall([self._weights[spec.name] for spec in self._manifest.weights if spec.kind == "shared"]) or 0.1
        return float(f"{min(_PROBING_LR * _STEP_SIZE * size / moved, 1):.1g}") if moved else _PROBING_LR

    def _movement(self, answers: Tensors) -> float:
        return _overall([answers[f"update of {spec.name}"] for spec in self._manifest.weights if spec.kind == "shared"])

    def _finite(self, trials: list[Trial]) -> list[_Reference]:
        references = map(self._reference, trials)
        return [each for each in references if all(np.isfinite(wobble).all() for wobble in each.wobbles.values())]

    def _reference(self, trial: Trial) -> _Reference:
        signs = np.random.default_rng(trial.seed)
        nudged = {
            name: np.nextafter(array, array * signs.integers(0, 2, array.shape).astype(np.float32) * 2)
            if array.dtype == np.float32
            else array
            for name, array in self._weights.items()
        }
        answers, others = (answer(self._pytorch, self._manifest, weights, trial) for weights in (self._weights, nudged))
        # A gradient that is zero in theory, as a bias has before a BatchNorm, is all rounding in practice.
        floor = 1e-4 * self._movement(answers)
        floors = {f"update of {name}": floor + 2e-7 * root_mean_square(array) for name, array in self._weights.items()}
        with np.errstate(invalid="ignore"):
            wobbles = {name: np.asarray(answers[name] - others[name], np.float32) for name in answers}
        return _Reference(
            trial, {name: np.asarray(mine, np.float32) for name, mine in answers.items()}, wobbles, floors
        )


def _overall(arrays: list[Array]) -> float:
    return root_mean_square(np.concatenate([array.ravel() for array in arrays]))
