"""The canary: data that pushes the model as hard as any could, in a direction that the adversary knows.

No real examples are sure to do that, so the model's answer to them is replaced. Everything around the model is real.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from device_runtime.bundle.manifest import Manifest
from device_runtime.data import ArraySource
from device_runtime.engines.interface import Draws, Model, SplitTrainingRun, StepOutput
from device_runtime.errors import EdgeError
from device_runtime.interfaces import DXO, Batch, Context, ContextKey, Filter, Signal, batch_of, concatenated
from device_runtime.pipeline.holdout import held_by_content
from device_runtime.privacy.scores import SCORES, PrivateScores
from device_runtime.specs import Feature
from device_runtime.tensors import Array, Tensors

OVERSIZE = 100
"""The least norm of each of the canary's tensors, in clip norms. Faulty clipping, layer by layer, then shows most."""
_ATTEMPTS = 10_000


class Planted(Protocol):
    """What a game needs of its canary."""

    sign: int

    @property
    def data(self) -> ArraySource: ...

    def projection(self, tensors: Tensors, sign: int) -> float: ...


class Canary(Filter):
    """As an app's in filter, it gives each task a model whose training yields `sign` times the canary."""

    def __init__(
        self, manifest: Manifest, clip_norm: float, draws: np.random.Generator, *, is_held_back: bool = False
    ) -> None:
        """Under DP-SGD the canary is one example, which is either trained on or `is_held_back`, to be scored."""
        shapes = {weight.name: weight.shape for weight in manifest.weights if weight.is_uploaded}
        # The direction is equally large everywhere, so that no coordinate can escape the noise unseen.
        self._direction = {
            name: np.asarray(draws.choice([-1.0, 1.0], shape) / math.sqrt(math.prod(shape) or 1))
            for name, shape in shapes.items()
        }
        norm = OVERSIZE * max(clip_norm, 1)  # Much less would round away when it is added to the weights.
        self._pushes = {
            sign: {name: np.asarray(sign * norm * unit, np.float32) for name, unit in self._direction.items()}
            for sign in (-1, 0, 1)
        }
        self._examples: tuple[Batch, Batch | None] = _example(manifest), None
        terms, guarantee = manifest.private_scores, manifest.privacy
        # Under local noise the other world has the opposite canary, which also bears the mark of having scored.
        has_mark = bool(guarantee and not guarantee.noises_updates)
        if guarantee and guarantee.noises_steps:
            self._examples = _example_on_side(manifest, draws, is_held_back=is_held_back), None
            if terms and is_held_back:
                self._direction = {SCORES: _extreme(terms, has_mark=has_mark)}
        elif manifest.holdout is not None:  # With test examples of its own, the device trains on its other one.
            self._examples = _example(manifest), concatenated([_example(manifest)] * 2)
            if terms:  # Each tensor's weight in the score follows its share of the norm.
                weight = math.sqrt(len(shapes) * terms.share / (1 - terms.share))
                self._direction[SCORES] = weight * _extreme(terms, has_mark=has_mark)
        self._outcome: StepOutput | None = None
        self.sign = 0

    @property
    def data(self) -> ArraySource:
        """One example, or none while the sign is 0."""
        return ArraySource(*self._examples) if self.sign else ArraySource(None)

    def filter(self, data: DXO, ctx: Context, abort_signal: Signal) -> DXO:
        model = ctx[ContextKey.MODEL]

        def outcome(batch: Batch) -> StepOutput:
            """Return a real step's output, which handlers and `post` transforms need. The first serves every trial."""
            self._outcome = self._outcome or model.evaluate(data.data, batch)
            return self._outcome

        ctx[ContextKey.MODEL] = _PlantedModel(model, self._pushes[self.sign], outcome, self.sign)
        return data

    def projection(self, tensors: Tensors, sign: int) -> float:
        """Return the projection of `tensors` onto the canary's direction, in a round where it has that `sign`."""
        if SCORES in self._direction:  # The mark of having scored is the one coordinate that cannot follow the sign.
            tensors = tensors | {SCORES: np.concatenate([(sign or 1) * tensors[SCORES][:1], tensors[SCORES][1:]])}
        return sum(float(np.vdot(unit, tensors[name])) for name, unit in self._direction.items())


class _PlantedModel:
    """A model whose training and scoring give the canary, whatever the examples."""

    def __init__(self, model: Model, push: Tensors, outcome: Callable[[Batch], StepOutput], sign: int) -> None:
        self.bundle, self.manifest, self.engine = model.bundle, model.manifest, model.engine
        self.evaluate, self._model, self._push = model.evaluate, model, push
        self._outcome, self._sign = outcome, sign

    def score(self, inputs: Mapping[str, Any], rows: int) -> Tensors:
        """Return totals whose ratios and counts lie far beyond one end of any range."""
        assert self.manifest.private_scores
        far = self._sign * 1e30
        return {
            each.name: np.array([far, 1.0]) if each.bounds else np.full(each.size, far)
            for each in self.manifest.private_scores.metrics
        }

    def train(self, weights: Tensors, lr: float, draws: Draws) -> "_CanaryUpdate":
        return _CanaryUpdate(weights, self._push, self._outcome)

    def train_split(self, weights: Tensors, lr: float, draws: Draws) -> "_CanaryGradient":
        return _CanaryGradient(self._model.train_split(weights, lr, draws), self._push)


class _CanaryUpdate:
    """A training run whose whole update is the canary."""

    accumulated = 0

    def __init__(self, start: Tensors, push: Tensors, outcome: Callable[[Batch], StepOutput]) -> None:
        self._start, self._push, self.step = start, push, outcome

    def flush(self) -> None:
        """Do nothing, since no batch ever waits."""

    def weights(self) -> Tensors:
        return self._start | {name: np.asarray(self._start[name] + push) for name, push in self._push.items()}


class _CanaryGradient:
    """A DP-SGD run in which every gradient is the canary. The job's own optimizer still takes the step."""

    def __init__(self, run: SplitTrainingRun, push: Tensors) -> None:
        self.descend, self.weights, self._run, self._push = run.descend, run.weights, run, push

    def gradient(self, example: Batch) -> tuple[StepOutput, Tensors]:
        return self._run.gradient(example)[0], self._push


def _extreme(terms: PrivateScores, *, has_mark: bool) -> Array:
    """Return the direction in which every score rises and, if it `has_mark`, the mark of having scored too."""
    direction = np.concatenate([[has_mark], *(np.full(each.size, each.size**-0.5) for each in terms.metrics)])
    return direction / np.linalg.norm(direction)


def _example_on_side(manifest: Manifest, draws: np.random.Generator, *, is_held_back: bool) -> Batch:
    candidates = (_example(manifest, draws if attempt else None) for attempt in range(_ATTEMPTS))
    for example in candidates:
        if held_by_content(example, manifest.holdout or 0)[0] == is_held_back:
            return example
    raise EdgeError("the audit found no example that a device would hold back; raise evaluation.holdout")


def _example(manifest: Manifest, draws: np.random.Generator | None = None) -> Batch:
    """Return an example of zeros, or with `draws` of numbers from 0 to 1, which any model takes."""

    def values(feature: Feature) -> Array:
        drawn = draws.random((1, *feature.shape)) if draws else np.zeros((1, *feature.shape))
        return (drawn if feature.dtype == "float32" else drawn.round()).astype(feature.dtype)

    inputs = {name: values(feature) for name, feature in manifest.features.items()}
    inputs |= {name: np.ones_like(inputs[name]) for name in inputs.keys() - manifest.stored_features.keys()}
    labels = {
        name: np.full((1, *each.shape), each.ignore_index == 0, each.dtype) for name, each in manifest.labels.items()
    }
    return batch_of(inputs, labels)
