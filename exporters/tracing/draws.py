"""Random operators as pure functions of uniform draws, so that every engine and PyTorch itself can be made to agree."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Draw = Callable[[Sequence[int]], Tensor]
"""Gives numbers from [0, 1) in this shape."""


def _bernoulli(draw: Draw, x: Tensor, p: Tensor | float | None = None, **_: Any) -> Tensor:
    return (draw(x.shape) < (x if p is None else p)).to(x.dtype)


def _normal(draw: Draw, shape: Sequence[int]) -> Tensor:
    """Box and Muller's transform."""
    return (-2 * (1 - draw(shape)).log()).sqrt() * (2 * math.pi * draw(shape)).cos()


def _dropout(draw: Draw, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = draw(x.shape) < 1 - p
    return x * kept * (1 / (1 - p) if p < 1 else 0.0), kept


RANDOM: dict[str, Callable[..., Any]] = {
    "bernoulli": _bernoulli,
    "bernoulli_": lambda draw, x, p=0.5, **_: x.copy_(_bernoulli(draw, x, p)),
    "native_dropout": _dropout,
    "normal_": lambda draw, x, mean=0.0, std=1.0, **_: x.copy_(_normal(draw, x.shape) * std + mean),
    "rand": lambda draw, size, **_: draw(size),
    "rand_like": lambda draw, x, **_: draw(x.shape),
    "randn": lambda draw, size, **_: _normal(draw, size),
    "randn_like": lambda draw, x, **_: _normal(draw, x.shape),
    "uniform_": lambda draw, x, low=0.0, high=1.0, **_: x.copy_(draw(x.shape) * (high - low) + low),
}


class GivenDraws(TorchDispatchMode):
    """Makes eager PyTorch take its random numbers from `draw`, in the order in which a program's slots do."""

    def __init__(self, draw: Draw) -> None:
        super().__init__()
        self._draw = draw

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if rule := RANDOM.get(func.overloadpacket.__name__):
            return rule(self._draw, *args, **kwargs or {})
        return func(*args, **kwargs or {})
