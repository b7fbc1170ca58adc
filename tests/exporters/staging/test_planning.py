"""A step that is cut into stages trains as PyTorch does, however much of it is recomputed."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.compiling import Lambda, assert_trains_as_pytorch, below, normal
from tests.support.staging import always_cut

pytestmark = pytest.mark.slow


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + F.dropout(self.down(F.gelu(self.up(self.norm(x)))), 0.2, self.training)


def language_model(blocks, classes=150, *, is_tied=False, cap=None):
    def forward(self, ids):
        scores = self.head(self.blocks(self.embedding(ids)))
        return (cap * torch.tanh(scores / cap) if cap else scores).transpose(1, 2)

    torch.manual_seed(0)
    layers = nn.Sequential(*(Block() for _ in range(blocks)))
    model = Lambda(forward, embedding=nn.Embedding(classes, 8), blocks=layers, head=nn.Linear(8, classes))
    if is_tied:
        model.head.weight = model.embedding.weight
    return model


def some_ignored(rows):
    labels = below(150, 6)(rows)
    labels[:, ::3] = -100
    return labels


def convolutional():
    def block():
        return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU())

    def forward(self, x):
        early = self.first(x)
        return self.last(F.max_pool2d(torch.cat([early, self.middle(early)], 1), 2).flatten(1))

    torch.manual_seed(0)
    return Lambda(forward, first=block(), middle=nn.Sequential(block(), block()), last=nn.Linear(72, 3))


def recurrent():
    torch.manual_seed(0)
    layers = {"lstm": nn.LSTM(4, 8, 2, batch_first=True), "last": nn.Linear(8, 3)}
    return Lambda(lambda self, x: self.last(self.lstm(x)[0][:, -1]), **layers)


@pytest.mark.parametrize(
    ("thrift", "options", "loss", "engines"),
    [
        (0, {"is_tied": True}, {}, ["onnx"]),
        (0.5, {"cap": 3.0}, {"label_smoothing": 0.1, "weight": [1 + n % 3 for n in range(150)]}, ["onnx"]),
        (1, {}, {}, ["onnx", "executorch"]),
    ],
)
def test_a_language_model_trains_in_stages_with_its_loss_in_slices(thrift, options, loss, engines):
    weight = {"weight": torch.tensor(loss["weight"]).float()} if loss else {}
    with always_cut(thrift):
        bundle = assert_trains_as_pytorch(
            language_model(2, **options),
            below(150, 6),
            label=some_ignored,
            loss=("CrossEntropyLoss", loss),
            torch_loss=nn.CrossEntropyLoss(**loss | weight),
            optimizer=("SGD", {"momentum": 0.9}),
            engines=engines,
        )
    train = bundle.manifest.train
    slots = [slot for stage in train.stages for slot in stage.outputs if slot.role in ("activation", "prediction")]
    assert len(train.stages) > 10 and not any(150 in slot.shape and "batch" in slot.shape for slot in slots)


@pytest.mark.parametrize(
    ("build", "shape", "trainer"), [(convolutional, (4, 6, 6), {"max_grad_norm": 0.1}), (recurrent, (40, 4), {})]
)
def test_other_networks_train_in_stages(build, shape, trainer):
    with always_cut():
        bundle = assert_trains_as_pytorch(build(), normal(*shape), rows=(8, 3), trainer=trainer, engines=["onnx"])
    assert len(bundle.manifest.train.stages) > 3
