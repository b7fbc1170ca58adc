"""The recipe run by PyTorch itself, behind the interface of a compiled model: the answer that programs must give."""

from collections.abc import Mapping
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from device_runtime.engines.model import Draws, Outcome
from device_runtime.pipeline.interfaces import Batch
from device_runtime.tensors import Tensors
from exporters.models.recipe import Recipe, plain_kernels
from exporters.tracing.draws import GivenDraws
from exporters.tracing.packing import drops_out_between_layers, padded


class EagerModel:
    """Tensors that are missing from the `weights` that it is given are the module's own, as frozen ones are."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def train(self, weights: Tensors, lr: float, draws: Draws) -> "EagerTraining":
        return EagerTraining(self._recipe, weights, lr, draws)

    def evaluate(self, weights: Tensors, batch: Batch) -> Outcome:
        tensors = {name: torch.tensor(array) for name, array in weights.items()}
        with plain_kernels(), torch.no_grad():
            loss, predictions = _score(self._recipe, tensors, batch, np.random.default_rng(0), training=False)
        return Outcome(loss.item(), predictions.numpy())


class EagerTraining:
    def __init__(self, recipe: Recipe, weights: Tensors, lr: float, draws: Draws) -> None:
        self._recipe, self._draws = recipe, draws
        own = recipe.network.tensors()
        self._tensors = {
            name: torch.tensor(array, requires_grad=own[name].requires_grad) for name, array in weights.items()
        }
        self._optimizer = recipe.make_optimizer([tensor for tensor in self._tensors.values() if tensor.requires_grad])
        self._optimizer.param_groups[0]["lr"] = lr

    def step(self, batch: Batch) -> Outcome:
        with plain_kernels():
            loss, predictions = _score(self._recipe, self._tensors, batch, self._draws, training=True)
            self._recipe.backward(loss, self._tensors)
            self._optimizer.step()
        return Outcome(loss.item(), predictions.detach().numpy())

    def weights(self) -> Tensors:
        return {name: tensor.detach().numpy() for name, tensor in self._tensors.items()}


def _score(
    recipe: Recipe, tensors: dict[str, Tensor], batch: Batch, draws: Draws, *, training: bool
) -> tuple[Tensor, Tensor]:
    recipe.network.module.train(training)
    recipe.loss.train(training)
    inputs = batch.get_input()
    arrays = inputs if isinstance(inputs, Mapping) else dict.fromkeys(recipe.network.features, inputs)
    features = {name: torch.tensor(arrays[name]) for name in recipe.network.features}
    module = recipe.network.module
    with (
        GivenDraws(lambda shape: torch.from_numpy(draws.random(tuple(shape), np.float32))),
        padded(module) if drops_out_between_layers(module) else nullcontext(),
    ):
        return recipe.score(tensors, features, torch.tensor(batch.get_label()))
