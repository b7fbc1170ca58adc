from torch import nn


def build(features: int, classes: int, hidden: int = 32) -> nn.Module:
    """Any callable that returns an nn.Module will do. Its arguments are `model.args` in job.yaml."""
    return nn.Sequential(
        nn.Linear(features, hidden),
        nn.ReLU(),
        nn.Linear(hidden, classes),  # Cross entropy takes raw scores, so no softmax follows.
    )
