from torch import nn


def build() -> nn.Module:
    """The first layer is lazy, so it takes as many inputs as the columns turn out to make."""
    return nn.Sequential(nn.LazyLinear(64), nn.ReLU(), nn.Linear(64, 2))
