"""Whole networks, written as people write them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from exporters.tracing import recurrent
from tests.support.compiling import Lambda, assert_trains_as_pytorch, below, normal

pytestmark = pytest.mark.slow


CLASSES = {"label": below(3), "loss": ("CrossEntropyLoss", {})}
MOMENTUM = ("SGD", {"momentum": 0.9, "weight_decay": 1e-3})


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def unit(inputs, outputs, kernel, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation(inplace=True))


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(unit(inputs, outputs, 3, stride), unit(outputs, outputs, 3, activation=nn.Identity))
        self.shortcut = unit(inputs, outputs, 1, stride, activation=nn.Identity) if stride > 1 else nn.Identity()

    def forward(self, x):
        out = self.body(x)
        out += self.shortcut(x)
        return F.relu(out, inplace=True)


def test_a_resnet():
    stem = (unit(3, 4, 7, 2), nn.MaxPool2d(3, 2, 1))
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    model = nn.Sequential(*stem, Residual(4, 4, 1), Residual(4, 8, 2), *head)
    assert_trains_as_pytorch(model, normal(3, 24, 24), optimizer=MOMENTUM, **CLASSES)


class InvertedResidual(nn.Module):
    """With squeeze-and-excitation and stochastic depth."""

    def __init__(self, width, stride, activation):
        super().__init__()
        wide, self.has_shortcut = 2 * width, stride == 1
        self.expand = nn.Sequential(
            unit(width, wide, 1, 1, 1, activation), unit(wide, wide, 3, stride, wide, activation)
        )
        self.excite = nn.Sequential(nn.Conv2d(wide, 2, 1), nn.SiLU(), nn.Conv2d(2, wide, 1), nn.Hardsigmoid())
        self.project = unit(wide, width, 1, activation=nn.Identity)

    def forward(self, x):
        out = self.expand(x)
        out = self.project(out * self.excite(F.adaptive_avg_pool2d(out, 1)))
        if self.has_shortcut and self.training:
            out = out * x.new_empty(x.shape[0], 1, 1, 1).bernoulli_(0.8).div_(0.8)
        return x + out if self.has_shortcut else out


def test_a_mobilenet():
    blocks = (InvertedResidual(4, 1, nn.ReLU6), InvertedResidual(4, 2, nn.Hardswish))
    head = (nn.Dropout2d(0.2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2, inplace=True), nn.Linear(4, 3))
    model = nn.Sequential(unit(3, 4, 3, 2, activation=nn.Hardswish), *blocks, *head)
    assert_trains_as_pytorch(model, normal(3, 12, 12), optimizer=MOMENTUM, **CLASSES)


def test_a_segmenter_with_skips_and_unpooling():
    def forward(m, x):
        fine = m.down(x)
        coarse, positions = F.max_pool2d(fine, 3, 2, 1, return_indices=True)
        peaks, places = F.max_pool2d(fine, 2, return_indices=True)
        unpooled = F.max_unpool2d(peaks, places, 2)
        return m.head(torch.cat([fine, m.up(coarse + positions / 36), unpooled], 1))

    model = Lambda(forward, down=unit(1, 2, 3), up=nn.ConvTranspose2d(2, 2, 2, 2), head=nn.Conv2d(6, 3, 1))
    assert_trains_as_pytorch(model, normal(1, 6, 6), label=below(3, 6, 6), loss=("CrossEntropyLoss", {}))


def test_an_lstm_with_dropout_under_adam():
    def forward(m, tokens):
        return m.head(m.lstm(m.embed(tokens))[0][:, -1])

    lstm = nn.LSTM(4, 6, 2, batch_first=True, dropout=0.3)
    model = Lambda(forward, embed=nn.Embedding(20, 4, padding_idx=0), lstm=lstm, head=nn.Linear(6, 3))
    assert_trains_as_pytorch(model, below(20, 4), optimizer=("Adam", {"eps": 1e-6}), lr=0.01, **CLASSES)


@pytest.mark.parametrize(
    ("kind", "settings", "max_unrolled"),
    [(nn.LSTM, {"bidirectional": True, "proj_size": 2}, 0), (nn.GRU, {"num_layers": 2}, 3)],
)
def test_packed_sequences(kind, settings, max_unrolled, monkeypatch):
    monkeypatch.setattr(recurrent, "MAX_UNROLLED", max_unrolled)

    def forward(m, x, lengths):
        steps, last = m.rnn(pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False))
        steps, counts = pad_packed_sequence(steps, batch_first=True, padding_value=0.5, total_length=3)
        hidden = last[0] if kind is nn.LSTM else last
        return torch.cat([steps.flatten(1), *hidden.unbind(), counts[:, None] / 3], 1)

    model = Lambda(forward, rnn=kind(2, 3, batch_first=True, **settings))
    assert_trains_as_pytorch(model, normal(3, 2), lambda rows: torch.randint(1, 4, (rows,)), lr=1.0)


def test_a_vision_transformer_with_dropout_under_adamw():
    def forward(m, x):
        patches = m.patch(x).flatten(2).transpose(1, 2)
        tokens = torch.cat([m.token.expand(len(x), -1, -1), patches], 1) + m.position
        return m.head(m.block(tokens)[:, 0])

    model = Lambda(
        forward,
        patch=nn.Conv2d(1, 8, 3, 3),
        token=nn.Parameter(torch.zeros(1, 1, 8)),
        position=nn.Parameter(torch.randn(1, 5, 8)),
        block=nn.TransformerEncoderLayer(8, 2, 16, 0.1, "gelu", batch_first=True, norm_first=True),
        head=nn.Linear(8, 3),
    )
    # The keys' bias has no gradient but rounding, which a smaller epsilon would scale up to a whole step.
    assert_trains_as_pytorch(model, normal(1, 6, 6), optimizer=("AdamW", {"eps": 1e-4}), lr=0.01, **CLASSES)


def test_a_recommender_with_bags_and_a_mixture_of_experts():
    def forward(m, ids, x):
        columns = [table(ids[:, column]) for column, table in enumerate(m.columns)]
        bags = [bag(ids) for bag in m.bags] + [m.flat(ids.flatten(), torch.arange(0, ids.numel(), 2))]
        joined = m.cross(torch.cat(columns + bags, 1), x)
        scores, chosen = m.gate(joined).topk(2)
        return (m.experts(joined).gather(1, chosen) * scores.softmax(1)).sum(1, keepdim=True).squeeze()

    model = Lambda(
        forward,
        columns=nn.ModuleList([nn.Embedding(5, 2), nn.Embedding(9, 2, max_norm=1.0)]),
        bags=nn.ModuleList(nn.EmbeddingBag(5, 2, mode=mode, padding_idx=0) for mode in ("mean", "max")),
        flat=nn.EmbeddingBag(5, 2, mode="sum"),
        cross=nn.Bilinear(10, 3, 4),
        gate=nn.Linear(4, 4),
        experts=nn.Linear(4, 4),
    )
    bundle = assert_trains_as_pytorch(model, below(5, 2), normal(3), rows=(8, 3, 5), lr=0.2)
    assert bundle.manifest.train.min_batch == 1


class Evidence(nn.Module):
    def forward(self, outputs, target):
        decoded, mean, log_variance = outputs
        return F.mse_loss(decoded, target) - (1 + log_variance - mean**2 - log_variance.exp()).mean() / 2


def test_a_variational_autoencoder_whose_loss_takes_every_output():
    def forward(m, x):
        mean, log_variance = m.encode(x).chunk(2, 1)
        code = torch.distributions.Normal(mean, (log_variance / 2).exp()).rsample() if m.training else mean
        return m.decode(code), mean, log_variance

    model = Lambda(forward, encode=nn.Linear(5, 4), decode=nn.Linear(2, 5))
    own = {"loss": ("Own", {}), "torch_loss": Evidence(), "components": {"Loss.Own": Evidence}}
    assert_trains_as_pytorch(model, normal(5), label=normal(5), lr=0.2, **own)


class BothHeads(nn.Module):
    def forward(self, outputs, labels):
        return F.cross_entropy(outputs["logits"], labels[:, 0]) + F.cross_entropy(outputs["mood"], labels[:, 1])


class EveryToken(nn.Module):
    def forward(self, scores, labels):
        return F.cross_entropy(scores.view(-1, scores.size(-1)), labels.view(-1))


@pytest.mark.parametrize(
    ("loss", "forward"),
    [
        (BothHeads, lambda m, x: dict(zip(("logits", "mood"), m.layer(x).unbind(1), strict=True))),
        (EveryToken, lambda m, x: m.layer(x)),
    ],
)
def test_a_loss_of_the_users_own_gets_what_the_model_gives(loss, forward):
    own = {"loss": ("Own", {}), "torch_loss": loss(), "components": {"Loss.Own": loss}}
    assert_trains_as_pytorch(Lambda(forward, layer=nn.Linear(4, 3)), normal(2, 4), label=below(3, 2), lr=0.5, **own)


def test_a_zero_head_on_weights_that_the_model_constrains():
    def forward(m, x):
        m.body.weight.data = torch.renorm(m.body.weight.data, 2, 0, 0.5)
        return m.head(m.body(x).relu().sqrt())

    model = Lambda(forward, body=nn.Linear(4, 5), head=nn.Linear(5, 3, bias=False))
    nn.init.zeros_(model.head.weight)
    assert_trains_as_pytorch(model, normal(4), **CLASSES)
