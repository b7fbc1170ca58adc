from torch import nn


def build():
    layers = [nn.Linear(2, 4).requires_grad_(False), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(0.1), nn.Linear(4, 2)]
    return nn.Sequential(*layers)
