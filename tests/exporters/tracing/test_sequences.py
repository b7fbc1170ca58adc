import math
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from exporters.tracing import recurrent
from tests.support.compiling import Lambda, assert_trains_as_pytorch, below, normal

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def padding(length):
    """True past each row's own length, which is at least 1."""
    return lambda rows: torch.arange(length) > torch.randint(length, (rows, 1))


@pytest.mark.parametrize("settings", [{}, {"padding_idx": 0}, {"scale_grad_by_freq": True}, {"sparse": True}], ids=str)
def test_embeddings(settings):
    bundle = assert_trains_as_pytorch(nn.Embedding(7, 3, **settings), below(7, 5), lr=1.0)
    assert bundle.manifest.features["x0"].limit == 7


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True}),
        (nn.LSTM, {"proj_size": 2, "bias": False}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
def test_recurrent_layers(kind, settings, monkeypatch):
    monkeypatch.setattr(recurrent, "MAX_UNROLLED", 0)  # The tests of whole networks have unrolled layers.

    def forward(m, x):
        steps, last = m.rnn(x)
        return torch.cat([steps.flatten(1), last[0].transpose(0, 1).flatten(1) if kind is nn.LSTM else last[-1]], 1)

    assert_trains_as_pytorch(Lambda(forward, rnn=kind(3, 4, batch_first=True, **settings)), normal(3, 3), lr=1.0)


def test_cells_in_a_loop_from_a_given_state():
    def forward(m, x):
        h = c = torch.zeros(x.size(0), 4, device=x.device)
        for step in range(x.size(1)):
            h, c = m.lstm(x[:, step], (h, c))
            h = m.gru(x[:, step], h)
        return h

    assert_trains_as_pytorch(Lambda(forward, lstm=nn.LSTMCell(3, 4), gru=nn.GRUCell(3, 4)), normal(3, 3), lr=1.0)


@pytest.mark.parametrize("need_weights", [True, False])
def test_attention_with_both_masks(need_weights):
    def forward(m, x, hidden):
        future = torch.ones(4, 4, dtype=torch.bool).triu(1)
        return m.attention(x, x, x, key_padding_mask=hidden, attn_mask=future, need_weights=need_weights)[0]

    model = Lambda(forward, attention=nn.MultiheadAttention(6, 2, batch_first=True))
    assert_trains_as_pytorch(model, normal(4, 6), padding(4), lr=1.0)


def test_attention_over_no_keys_gives_zeros():
    def forward(m, x):
        q = m.project(x)[:, None]
        return F.scaled_dot_product_attention(q, q, q, attn_mask=torch.ones(4, 4, dtype=torch.bool).tril(-1))

    assert_trains_as_pytorch(Lambda(forward, project=nn.Linear(3, 3)), normal(4, 3), lr=1.0)


def test_an_encoder_and_a_decoder():
    def forward(m, source, target):
        future = nn.Transformer.generate_square_subsequent_mask(3)
        return m.net(source.transpose(0, 1), target.transpose(0, 1), tgt_mask=future).transpose(0, 1)

    with pytest.warns(UserWarning, match="nested"):
        net = nn.Transformer(4, 2, 1, 1, 8, dropout=0.0, activation="gelu")
    assert_trains_as_pytorch(Lambda(forward, net=net), normal(4, 4), normal(3, 4))


def test_a_language_model_with_tied_embeddings():
    def forward(m, tokens):
        x = m.embed(tokens) * math.sqrt(8) + m.position(torch.arange(tokens.shape[1]))
        return m.head(m.blocks(x, mask=m.future, is_causal=True))

    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True, norm_first=True)
    model = Lambda(
        forward,
        embed=nn.Embedding(11, 8),
        position=nn.Embedding(5, 8),
        blocks=nn.TransformerEncoder(block, 2, nn.LayerNorm(8), enable_nested_tensor=False),
        head=nn.Linear(8, 11, bias=False),
        future=nn.Transformer.generate_square_subsequent_mask(5),
    )
    model.head.weight = model.embed.weight
    bundle = assert_trains_as_pytorch(
        model,
        below(11, 5),
        label=below(11, 5),
        loss=("CrossEntropyLoss", {"ignore_index": 3}),
        torch_loss=lambda scores, y: F.cross_entropy(scores.flatten(0, 1), y.flatten(), ignore_index=3),
    )
    assert "head.weight" not in bundle.starting_weights


def test_an_encoder_with_a_causal_mask_that_it_is_not_told_of():
    block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    model = Lambda(
        lambda m, x, hidden: m.blocks(x, mask=m.future, src_key_padding_mask=hidden)[:, 0],
        blocks=nn.TransformerEncoder(block, 1),
        future=torch.ones(4, 4, dtype=torch.bool).triu(1),
    )
    assert_trains_as_pytorch(model, normal(4, 4), padding(4))


def test_a_forward_that_is_set_on_one_layer_is_the_one_that_trains():
    layer = nn.GRU(4, 3, batch_first=True)
    layer.forward = MethodType(lambda self, x: nn.GRU.forward(self, 2 * x)[0], layer)
    assert_trains_as_pytorch(nn.Sequential(nn.Linear(4, 4), layer), normal(2, 4), engines=("onnx",))
