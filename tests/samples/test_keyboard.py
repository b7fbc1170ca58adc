import re

import numpy as np
import pytest
import torch

from device_runtime.bundle.archive import Bundle
from device_runtime.narrow import frozen_dtype

transformers = pytest.importorskip("transformers", reason="needs the samples extra")
tokenizers = pytest.importorskip("tokenizers", reason="needs the samples extra")

WORDS = "now is the winter of our discontent".split()  # noqa: SIM905
CAST = ["ANNE", "First Lord", "YORK"]


@pytest.fixture
def pretrained(tmp_path):
    """A tiny Llama of random weights, saved in bfloat16 as SmolLM2 is, with a token for each of the words."""
    folder, sizes = tmp_path / "llama", {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "now"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, initializer_range=0.1, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_the_perplexity_of_unheard_speakers_falls(sample, pretrained, tmp_path):
    (tmp_path / "play.txt").write_text("".join(f"{speaker}:\n{' '.join(WORDS)}\n\n" for speaker in CAST * 80))
    ended = sample("keyboard", "--data", tmp_path / "play.txt", "--pretrained", pretrained, "--rounds", 3)
    before, after = map(float, re.search(r"perplexity: (.+) before, (.+) after", ended.out).groups())
    assert after < 0.9 * before
    assert set(np.load(tmp_path / "keyboard" / "train.npz")["speaker"]) == set(CAST[1:])
    assert frozen_dtype(Bundle(tmp_path / "run" / "bundle.edge").manifest.weights) == "int8"


def test_a_text_without_speakers_is_refused(sample, pretrained, tmp_path):
    (tmp_path / "prose.txt").write_text(" ".join(WORDS * 100))
    ended = sample("keyboard", "--data", tmp_path / "prose.txt", "--pretrained", pretrained)
    assert "prose.txt needs three speakers" in ended.mistake
