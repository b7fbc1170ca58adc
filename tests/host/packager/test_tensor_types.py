"""A model that another library has quantised is refused before it is copied or run."""

import pytest
import torch
from torch import nn

from device_runtime.errors import EdgeError
from tests.support.compiling import compile_model

pytestmark = pytest.mark.filterwarnings("ignore")


class Params4bit(nn.Parameter):
    """Holds packed codes, as bitsandbytes' class of this name does."""


class Labelled(nn.Parameter):
    """Holds ordinary floats."""


def by_torchao(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model[:1], quantization.Int8WeightOnlyConfig())


def by_torch(model):
    model[0] = torch.ao.quantization.quantize_dynamic(model)[0]


def by_bitsandbytes(model):
    model[0].weight = Params4bit(torch.zeros(32, 1, dtype=torch.uint8), False)


def to_float8(model):
    model[0].weight = nn.Parameter(model[0].weight.to(torch.float8_e4m3fn), False)


def to_qint8(model):
    model[0].codes = torch.quantize_per_tensor(model[0].weight.detach(), 0.1, 0, torch.qint8)


@pytest.mark.parametrize(
    ("quantise", "named"),
    [
        pytest.param(by_torchao, "'0.weight' is a tensor of torchao's own type", marks=pytest.mark.slow),
        (by_torch, "'0' is packed for torch.ao's quantised kernels"),
        (by_bitsandbytes, "'0.weight' is a tensor of .* own type Params4bit"),
        (to_float8, "'0.weight' is a tensor of torch.float8_e4m3fn"),
        (to_qint8, "'0.codes' is a tensor of torch.qint8"),
    ],
)
def test_the_refusal_names_the_tensor_and_the_way_to_quantise_here(quantise, named):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))
    quantise(model)
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model was run"))
    with pytest.raises(EdgeError, match=f"^{named}.*plain float weights.*model.frozen_dtype: int8"):
        compile_model(model, (8,))


def test_a_subclass_that_holds_plain_floats_still_trains():
    model = nn.Linear(8, 2)
    model.weight = Labelled(model.weight.detach())
    assert "weight" in compile_model(model, (8,)).starting_weights
