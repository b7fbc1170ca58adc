"""A step that is cut into stages trains as PyTorch does, however much of it is recomputed."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from device_runtime.bundle.resources import DeviceSettings
from device_runtime.components import components_of
from device_runtime.components.evaluator import evaluate
from device_runtime.data.examples import ArrayDataset
from device_runtime.engines import ENGINES
from device_runtime.engines.compiled import CompiledModel
from device_runtime.errors import ConfigError
from device_runtime.interfaces import Batch
from device_runtime.metrics.scorecard import Scorecard
from device_runtime.privacy.dp_sgd import DPSGD
from device_runtime.specs import Feature
from host.packager import ObservedLabel
from tests.support.compiling import Lambda, assert_trains_as_pytorch, below, compile_model, normal, train_config
from tests.support.staging import always_cut
from tests.support.totals import metric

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


def has_row_slices(program):
    return any(slot.name.startswith("rows.") for slot in program.inputs)


@pytest.mark.parametrize(
    ("cut", "options", "loss", "engines"),
    [
        ({"thrift": 0}, {"is_tied": True}, {}, ["onnx"]),
        ({"thrift": 0.5}, {"cap": 3.0}, {"label_smoothing": 0.1, "weight": [1.0, 2.0, 3.0] * 50}, ["onnx"]),
        ({"rows": 3, "segment_bytes": 4_000}, {}, {}, ["onnx", "executorch"]),
    ],
)
def test_a_language_model_trains_in_stages_with_its_loss_in_slices(cut, options, loss, engines):
    weight = {"weight": torch.tensor(loss["weight"])} if loss else {}
    with always_cut(**cut):
        bundle = assert_trains_as_pytorch(
            language_model(1, **options),
            below(150, 6),
            label=some_ignored,
            loss=("CrossEntropyLoss", loss),
            torch_loss=nn.CrossEntropyLoss(**loss | weight),
            optimizer=("SGD", {"momentum": 0.9}),
            engines=engines,
        )
    train = bundle.manifest.train
    passed = [slot for stage in train.stages for slot in stage.outputs if slot.role in ("activation", "prediction")]
    assert len(train.stages) > 8 and not any(150 in slot.shape and {"batch", "any"} & {*slot.shape} for slot in passed)
    assert has_row_slices(train) == ("rows" in cut)


@pytest.mark.parametrize(
    ("build", "shape", "trainer"),
    [
        (convolutional, (4, 6, 6), {"max_grad_norm": 0.1}),
        pytest.param(recurrent, (40, 4), {}, marks=pytest.mark.extended),
    ],
)
def test_networks_whose_rows_cannot_be_parted_train_in_stages(build, shape, trainer):
    with always_cut(rows=2):
        bundle = assert_trains_as_pytorch(build(), normal(*shape), rows=(8, 3), trainer=trainer, engines=["onnx"])
    assert len(bundle.manifest.train.stages) > 3 and not has_row_slices(bundle.manifest.train)


def dropped_weights(self, x):
    hidden = F.linear(x, F.dropout(self.first.weight, 0.3, self.training))
    return self.last(F.dropout(hidden, 0.2, self.training))


def test_a_draw_that_has_no_rows_serves_every_slice():
    torch.manual_seed(0)
    model = Lambda(dropped_weights, first=nn.Linear(6, 8), last=nn.Linear(8, 3))
    with always_cut(rows=3):
        assert has_row_slices(assert_trains_as_pytorch(model, normal(6), engines=["onnx"]).manifest.train)


def test_a_model_with_no_product_is_not_taken_in_slices():
    torch.manual_seed(0)
    model = Lambda(lambda self, ids: self.table(ids).square().sum(2), table=nn.Embedding(9, 4))
    with always_cut(rows=3):
        assert not has_row_slices(assert_trains_as_pytorch(model, below(9, 2), engines=["onnx"]).manifest.train)


def language_job(model, *, length=None, trainer=None, **spec):
    """Package a model on sequences of 6 tokens. The packager itself holds each program against PyTorch."""
    sequence = {"length": length, "pad": 0} if length else {}
    features = {"input_ids": Feature(shape=(6,), dtype="int64", **sequence)}
    config = train_config(("AdamW", {}), batch_size=4, **trainer or {})
    labels = {"labels": ObservedLabel("labels", (6,), True, **sequence)}
    return compile_model(model, features, config, labels=labels, **spec)


@pytest.mark.parametrize("rows", [None, pytest.param(1, marks=pytest.mark.extended)])
def test_lengths_may_be_free_and_batches_accumulate(rows):
    with always_cut(rows=rows, segment_bytes=1_500):
        bundle = language_job(language_model(1), length="tokens", trainer={"gradient_accumulation_steps": 2})
    train = bundle.manifest.train
    assert train.is_cut and train.lengths and train.accumulation_steps == 2 and has_row_slices(train) == bool(rows)


@pytest.mark.extended
def test_an_objectives_own_cross_entropy_is_sliced_and_its_scalars_kept():
    def objective(model, batch):
        scores, labels = model(batch["input_ids"]).transpose(1, 2)[:, :-1], batch["labels"][:, 1:]
        loss = F.cross_entropy(scores.reshape(-1, 150), labels.reshape(-1))
        return {"loss": loss, "hits": (scores.argmax(-1) == labels).float().mean(), "top": scores.amax(-1).mean()}

    with always_cut(segment_bytes=4_000):
        train = language_job(language_model(1), objective=objective).manifest.train
    assert sum(slot.name.startswith("slice.") for slot in train.inputs) == 3
    assert not any({"batch", "any"} & {*x.shape} and 150 in x.shape for each in train.stages for x in each.outputs)


@pytest.mark.extended
def test_the_gradient_of_dp_sgd_is_cut_too():
    privacy = DPSGD(clip_norm=1, noise_multiplier=1, sample_rate=0.1, steps=5, max_participations=3)
    with always_cut(segment_bytes=1_000):
        bundle = language_job(language_model(1), privacy=privacy, engines=ENGINES)
    assert bundle.manifest.split.gradient.is_cut


@pytest.mark.extended
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "gemma2"])
def test_the_middle_blocks_of_hugging_faces_models_share_their_programs(family):
    transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}

    torch.manual_seed(0)
    sizes |= {"vocab_size": 1000, "num_hidden_layers": 8, "head_dim": 16, "pad_token_id": None, "use_cache": False}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False))
    with always_cut(segment_bytes=30_000):
        manifest = language_job(model, objective="model", frozen_dtype="int8").manifest
    assert not any(1000 in slot.shape for slot in manifest.train.outputs)
    assert sum(slot.name.startswith("slice.") for slot in manifest.train.inputs) > 2
    assert 2 * len({stage.files["onnx"] for stage in manifest.train.stages}) < len(manifest.train.stages)


def test_a_summary_gives_the_scores_that_the_predictions_would():
    metrics = tuple(map(metric, ("perplexity", "top_k", "f1")))
    model, ids = language_model(1).eval(), below(150, 6)(4)
    with always_cut(segment_bytes=4_000, summarises=True):
        spec = {"device": DeviceSettings(max_memory="1MB"), "metrics": metrics, "asks_devices": True, "holdout": 0.2}
        bundle = language_job(model, **spec)
    scores = model(ids).detach()
    labels = scores.topk(3, 1).indices.gather(1, below(3, 1, 6)(4))[:, 0].index_fill(1, torch.tensor(2), -100)
    compiled, examples = CompiledModel(bundle), ArrayDataset(Batch(ids.numpy(), labels.numpy()))
    found = evaluate(
        compiled, bundle.starting_weights, examples, components_of(bundle), Scorecard.of(bundle.manifest, metrics)
    )

    counts, is_among = labels >= 0, scores.topk(2, 1).indices == labels[:, None]
    assert bundle.manifest.summary_columns == 3
    assert found["accuracy"] == pytest.approx(is_among[:, 0][counts].double().mean().item())
    assert found["top_k"] == pytest.approx(is_among.any(1)[counts].double().mean().item())
    assert found["perplexity"] == pytest.approx(F.cross_entropy(scores, labels).exp().item(), rel=1e-4)
    with pytest.raises(ConfigError, match="auc: it needs more of the predictions than this bundle gives"):
        Scorecard.of(bundle.manifest, [metric("auc")])
