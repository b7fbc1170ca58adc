"""The networks that the benchmarks time. All have ten classes."""

from itertools import pairwise

from torch import nn

SHAPES = {
    "mlp": (1, 28, 28),
    "lenet": (1, 28, 28),
    "cifar": (3, 32, 32),
    "emnist": (1, 28, 28),
    "resnet": (3, 32, 32),
    "mobilenet": (3, 32, 32),
    "lstm": (40, 16),
    "transformer": (32, 64),
}
"""Of one example, by the name of the function that builds the model."""

TUNED_ON = ("mlp", "lenet", "cifar", "emnist")


def mlp():
    return nn.Sequential(*_dense(784, 200, 200, 10))


def lenet():
    features = [nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*features, *_dense(256, 120, 84, 10))


def cifar():
    features = [nn.Conv2d(3, 6, 5, stride=2), nn.ReLU(), nn.Conv2d(6, 16, 5, stride=2), nn.ReLU()]
    return nn.Sequential(*features, *_dense(400, 120, 84, 10))


def emnist():
    features = [nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*features, *_dense(9216, 128, 10))


def resnet():
    blocks = [_Residual(16, 16, 1), _Residual(16, 32, 2), _Residual(32, 64, 2)]
    return nn.Sequential(_normed(3, 16, 3), nn.ReLU(), *blocks, nn.AdaptiveAvgPool2d(1), *_dense(64, 10))


def mobilenet():
    layers = [_normed(3, 16, 3, 2), nn.ReLU6()]
    for inputs, outputs, stride in (16, 24, 1), (24, 32, 2):
        wide = 4 * inputs
        layers += [_normed(inputs, wide, 1), nn.ReLU6(), _normed(wide, wide, 3, stride, groups=wide), nn.ReLU6()]
        layers.append(_normed(wide, outputs, 1))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), *_dense(32, 10))


def lstm():
    return nn.Sequential(nn.LSTM(16, 128, batch_first=True), _LastStep(), nn.Linear(128, 10))


def transformer():
    return nn.Sequential(nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True), *_dense(32 * 64, 10))


def _dense(*widths):
    layers = [nn.Flatten()]
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return layers[:-1]


def _normed(inputs, outputs, kernel, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(_normed(inputs, outputs, 3, stride), nn.ReLU(), _normed(outputs, outputs, 3))
        self.skip = nn.Identity() if stride == 1 else _normed(inputs, outputs, 1, stride)

    def forward(self, x):
        return (self.body(x) + self.skip(x)).relu()


class _LastStep(nn.Module):
    def forward(self, outputs):
        return outputs[0][:, -1]
