"""The networks that the benchmarks time. All have ten classes, but for `keyboard`, which has one for each word."""

from itertools import pairwise

import torch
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

FULL_SIZE = {"resnet18": (3, 64, 64), "mobilenet_v2": (3, 96, 96), "keyword": (1, 49, 10), "keyboard": (20,)}
"""The same for the architectures that apps ship, on inputs that a phone would train on."""

PLAIN = ("mlp", "lenet", "cifar", "emnist")
"""The networks that have only dense layers, convolutions and pools."""

WORDS = 10_000


def examples(name, rows):
    """Return random inputs and labels for a model."""
    shape = (rows, *(SHAPES | FULL_SIZE)[name])
    if name == "keyboard":
        return torch.randint(WORDS, shape), torch.randint(WORDS, shape)
    return torch.randn(shape), torch.randint(10, (rows,))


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


def resnet18():
    """ResNet-18 (He and others, 2016), with 11.2 million parameters."""
    layers = [_normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for inputs, outputs in pairwise((64, 64, 128, 256, 512)):
        layers += [_Residual(inputs, outputs, outputs // inputs), _Residual(outputs, outputs, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), *_dense(512, 10))


def mobilenet_v2():
    """MobileNetV2 (Sandler and others, 2018) at full width, with 2.2 million parameters."""
    layers, inputs = [_normed(3, 32, 3, 2), nn.ReLU6(), _InvertedResidual(32, 16, 1, expansion=1)], 16
    for outputs, blocks, stride in (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1):
        layers.append(_InvertedResidual(inputs, outputs, stride))
        layers += [_InvertedResidual(outputs, outputs, 1) for _ in range(blocks - 1)]
        inputs = outputs
    layers += [_normed(320, 1280, 1), nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Dropout(0.2)]
    return nn.Sequential(*layers, *_dense(1280, 10))


def keyword():
    """The small DS-CNN (Zhang and others, 2017), which spots keywords in 49 frames of 10 cepstral coefficients."""
    layers = [nn.Conv2d(1, 64, (10, 4), 2, (5, 1)), nn.BatchNorm2d(64), nn.ReLU()]
    for _ in range(4):
        layers += [_normed(64, 64, 3, groups=64), nn.ReLU(), _normed(64, 64, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), *_dense(64, 10))


def keyboard():
    """A next-word model with the sizes of Gboard's (Hard and others, 2018), which scores every word at every place."""
    recurrent = nn.LSTM(96, 670, batch_first=True)
    return nn.Sequential(nn.Embedding(WORDS, 96), recurrent, _EveryStep(), nn.Linear(670, 96), nn.Linear(96, WORDS))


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


class _InvertedResidual(nn.Sequential):
    def __init__(self, inputs, outputs, stride, expansion=6):
        wide = expansion * inputs
        widen = [_normed(inputs, wide, 1), nn.ReLU6()] if expansion > 1 else []
        super().__init__(*widen, _normed(wide, wide, 3, stride, groups=wide), nn.ReLU6(), _normed(wide, outputs, 1))
        self.skips = stride == 1 and inputs == outputs

    def forward(self, x):
        return x + super().forward(x) if self.skips else super().forward(x)


class _EveryStep(nn.Module):
    def forward(self, outputs):
        return outputs[0]


class _LastStep(nn.Module):
    def forward(self, outputs):
        return outputs[0][:, -1]
