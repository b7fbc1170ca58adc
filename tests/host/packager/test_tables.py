"""Which embedding tables travel and train by row, and that such a step still equals PyTorch's on the whole table."""

import numpy as np
import pytest
import torch
from torch import nn

from device_runtime.engines import ENGINES
from device_runtime.engines.compiled import CompiledModel
from device_runtime.errors import DataError
from device_runtime.interfaces import Batch
from device_runtime.privacy.central import CentralDP
from device_runtime.specs import Feature
from tests.support.compiling import Lambda, assert_trains_as_pytorch, below, compile_model, train_config

pytestmark = pytest.mark.slow

ROWS = 600
IDS = {"x": Feature(shape=(2,), dtype="int64")}
MSE = ("MSELoss", {})


def model_of(function, **members):
    torch.manual_seed(0)
    others = {key: make() for key, make in members.items()}
    return Lambda(function, table=nn.Embedding(ROWS, 3, padding_idx=1), **others)


def plain():
    return model_of(lambda self, x: self.table(x).tanh().sum(1))


def by_row(bundle):
    """The tables that travel by row, and those that a step holds by row."""
    manifest = bundle.manifest
    return {each.name for each in manifest.weights if each.by_row}, {x.table for x in manifest.train.inputs} - {None}


def test_a_recommender_with_offsets_a_bag_and_a_bias_trains_on_its_touched_rows_on_both_engines():
    def forward(self, x):
        pairs = self.table(x + self.offsets).prod(1) * self.table(x[:, 0] // 2)
        return pairs + self.bag(x + self.offsets) + self.bias[x[:, 1]].unsqueeze(1)

    members = {"offsets": lambda: torch.tensor([0, ROWS - 9]), "bag": lambda: nn.EmbeddingBag(ROWS, 3)}
    model = model_of(forward, bias=lambda: nn.Parameter(torch.randn(ROWS)), **members)
    trainer = {"max_grad_norm": 0.3, "proximal_mu": 0.1}
    bundle = assert_trains_as_pytorch(model, below(9, 2), optimizer=("Adam", {}), trainer=trainer, engines=ENGINES)
    assert by_row(bundle) == ({"table.weight", "bag.weight", "bias"},) * 2


@pytest.mark.parametrize(
    ("optimizer", "travels", "is_held"),
    [
        (("SGD", {"momentum": 0.9}), True, True),
        (("Adagrad", {"initial_accumulator_value": 0.1}), True, True),
        (("Adamax", {}), True, False),
        (("Adafactor", {}), True, False),
        (("AdamW", {}), False, False),
    ],
)
def test_the_optimizer_decides_how_much_of_a_table_can_be_left_out(optimizer, travels, is_held, caplog):
    bundle = assert_trains_as_pytorch(plain(), below(9, 2), optimizer=optimizer, engines=["onnx"])
    assert [bool(names) for names in by_row(bundle)] == [travels, is_held]
    assert ("travels whole" in caplog.text) != travels


def test_an_optimizer_that_scales_by_the_whole_tensor_sees_all_of_a_vector_of_biases():
    model = model_of(lambda self, x: self.bias[x], bias=lambda: nn.Parameter(torch.randn(ROWS)))
    bundle = assert_trains_as_pytorch(model, below(ROWS, 2), optimizer=("Adafactor", {}), engines=["onnx"])
    assert by_row(bundle) == ({"bias"}, set())


def test_random_negatives_keep_to_the_rows_whether_each_example_has_its_own_or_the_batch_shares_them():
    def forward(self, x):
        user = self.table(x[:, 0])
        if not self.training:
            return user
        own, shared = (self.table(torch.randint(ROWS, shape)) for shape in [(x.shape[0],), (3,)])
        return user * own + user @ shared.T

    bundle = assert_trains_as_pytorch(model_of(forward), below(ROWS, 2), engines=ENGINES)
    assert by_row(bundle) == ({"table.weight"},) * 2


def test_the_warnings_fix_for_weight_decay_works_and_accumulation_keeps_to_the_rows():
    groups = {"param_groups": [{"params": ["table.weight"], "weight_decay": 0}]}
    config = train_config(("AdamW", groups), MSE, gradient_accumulation_steps=2)
    assert by_row(compile_model(plain(), IDS, config)) == ({"table.weight"},) * 2


@pytest.mark.parametrize("every_row", [lambda table: table.weight, lambda table: table(torch.arange(ROWS))])
def test_a_table_that_also_scores_every_row_is_an_ordinary_weight(every_row, caplog):
    tied = model_of(lambda self, x: self.table(x).sum(1) @ every_row(self.table).T)
    assert by_row(compile_model(tied, IDS)) == (set(), set()) and not caplog.text


def test_noise_needs_the_whole_table_and_the_user_is_told(caplog):
    privacy = CentralDP(clip_norm=1, noise_multiplier=1, delta=1e-5, max_participations=1)
    assert by_row(compile_model(plain(), IDS, train_config(loss=MSE), privacy=privacy)) == (set(), set())
    assert "The table 'table.weight' travels whole, 7.2 kB each way, since noise must cover every row" in caplog.text


@pytest.mark.parametrize("wrong", [ROWS, -1])
def test_a_row_that_the_table_lacks_is_a_fault_in_the_data(wrong):
    bundle = compile_model(plain(), IDS, train_config(loss=MSE))
    training = CompiledModel(bundle).train(bundle.starting_weights, 0.1, np.random.default_rng(0))
    with pytest.raises(DataError, match=f"row {wrong} of 'table.weight', which has 600 rows"):
        training.step(Batch(np.array([[3, wrong]]), np.zeros((1, 3), np.float32)))
