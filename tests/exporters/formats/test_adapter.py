"""`export --format peft`, against what PEFT itself makes of the folder."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn

import edge_sdk
from tests.support.compiling import Lambda, normal
from tests.support.runs import make_run

INPUTS = {"x": normal(4)}
SIZES = {"vocab_size": 48, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "use_cache": False}
GROUPED = {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 16, "tie_word_embeddings": True}


def base():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def lora(**keys):
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 6, "target_modules": ["0"]} | keys)


def exported(tmp_path):
    return edge_sdk.export(tmp_path / "run", tmp_path / "adapter", format="peft").path


@pytest.mark.slow
@pytest.mark.parametrize(
    "adapt",
    [
        lambda model: peft.get_peft_model(model, lora(modules_to_save=["3"])),
        lambda model: peft.get_peft_model(model, lora(use_dora=True, bias="all"), adapter_name="mine"),
        lambda model: peft.inject_adapter_in_model(lora(), model),
        lambda model: peft.get_peft_model(model, peft.IA3Config(target_modules=["0"], feedforward_modules=[])),
    ],
    ids=["modules to save", "DoRA and biases", "injected", "IA3"],
)
def test_peft_loads_the_trained_model_with_its_statistics(adapt, tmp_path, caplog):
    trained, x = make_run(tmp_path / "run", adapt(base()), INPUTS), torch.randn(5, 4)
    loaded = peft.PeftModel.from_pretrained(base(), exported(tmp_path))
    assert loaded(x).equal(trained(x)) and not loaded(x).allclose(base().eval()(x)) and not caplog.text


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "settings", "dtype"),
    [
        ("gpt2", {"n_positions": 32, "bos_token_id": 0, "eos_token_id": 0}, "int8"),
        pytest.param("qwen2", GROUPED, "int4", marks=pytest.mark.extended),
        pytest.param("gemma2", GROUPED, "float16", marks=pytest.mark.extended),
        pytest.param("llama", GROUPED, None, marks=pytest.mark.extended),
    ],
)
def test_a_language_model_comes_back_as_it_was_scored(kind, settings, dtype, tmp_path, caplog):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.2, **SIZES, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    tokens = np.random.default_rng(0).integers(48, size=(4, 6))
    np.savez(text := tmp_path / "text.npz", input_ids=tokens, labels=tokens, speaker=[0, 1] * 2)

    def pretrained():
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")

    run = edge_sdk.emulate(
        out=tmp_path / "run",
        model={"build": lambda: peft.get_peft_model(pretrained(), peft.LoraConfig(r=2)), "frozen_dtype": dtype},
        data={"features": ["input_ids"], "label": "labels", "client": "speaker", "path": text, "test_path": text},
        federation={"rounds": 2, "devices_per_round": 2},
        emulator={"workers": 1},
        progress=False,
    )
    loaded = peft.PeftModel.from_pretrained(pretrained(), folder := exported(tmp_path))
    assert (f"rounded to {dtype}" in caplog.text) == bool(dtype)
    assert json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"] is None
    if dtype:
        loaded.load_state_dict({name: each for name, each in run.weights.items() if "lora" not in name}, strict=False)
    tokens = torch.tensor(tokens)
    assert loaded(tokens, labels=tokens).loss.item() == pytest.approx(run.metrics["loss"], abs=1e-5)
    with loaded.disable_adapter():
        assert loaded(tokens, labels=tokens).loss.item() > run.metrics["loss"] + 1e-4


@pytest.mark.slow
def test_what_trains_outside_the_adapter_is_named_and_only_an_adapter_is_replaced(tmp_path, caplog):
    layers = {"body": peft.get_peft_model(base(), lora()), "head": nn.Linear(3, 1, bias=False)}
    trained = make_run(tmp_path / "run", Lambda(lambda self, x: self.head(self.body(x)), **layers), INPUTS)
    loaded, x = peft.PeftModel.from_pretrained(base(), exported(tmp_path)), torch.randn(5, 4)
    assert loaded(x).equal(trained.body(x)) and "lacks 1 trained tensor, such as 'head.weight'" in caplog.text
    assert exported(tmp_path).is_dir()
    with pytest.raises(edge_sdk.EdgeError, match="holds files that are not an adapter"):
        edge_sdk.export(tmp_path / "run", tmp_path / "run", format="peft")
    with pytest.raises(edge_sdk.EdgeError, match="Not a directory; name a new folder"):
        edge_sdk.export(tmp_path / "run", tmp_path / "run" / "bundle.edge", format="peft")


def two_adapters():
    model = peft.get_peft_model(base(), lora())
    model.add_adapter("second", lora())
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("build", "reason"), [(base, "did not return peft.get_peft_model"), (two_adapters, "has several adapters")]
)
def test_a_model_without_one_adapter_is_refused(build, reason, tmp_path):
    make_run(tmp_path / "run", build(), INPUTS)
    with pytest.raises(edge_sdk.EdgeError, match=f"{reason}.*--format pytorch"):
        exported(tmp_path)
    assert not (tmp_path / "adapter").exists()
