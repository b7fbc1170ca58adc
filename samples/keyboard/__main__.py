"""Fine-tune a language model on Tiny Shakespeare with each speaker as a device, and score it on other speakers."""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import edge_sdk
from samples.shakespeare.__main__ import SOURCE, parts_in
from samples.sources import fetch

HERE = Path(__file__).parent
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 128
PASSAGES, HELD_OUT_PASSAGES = 4, 1
"""How many passages are taken from each speaker. They are few, so that a run takes minutes."""


def prepare(source: str, pretrained: str) -> np.ndarray:
    """Write the passages of four speakers in five to train on, and those of the fifth to test. Return the latter."""
    path, tokenizer = fetch(source, HERE), AutoTokenizer.from_pretrained(pretrained)
    passages = {}
    for speaker, part in sorted(parts_in(path.read_text(encoding="utf-8-sig", errors="replace")).items()):
        tokens = tokenizer(part, truncation=True, max_length=PASSAGES * TOKENS)["input_ids"]
        if len(tokens) == PASSAGES * TOKENS:
            passages[speaker] = np.reshape(tokens, (PASSAGES, TOKENS))
    if len(passages) < 3:
        raise edge_sdk.EdgeError(
            f"{path} needs three speakers or more with {PASSAGES * TOKENS} tokens each; "
            "give --data a text whose speeches open with a `NAME:` line and end with a blank one"
        )
    test = np.concatenate([passages.pop(speaker)[:HELD_OUT_PASSAGES] for speaker in list(passages)[::5]])
    train = np.concatenate(list(passages.values()))
    np.savez(HERE / "train.npz", input_ids=train, labels=train, speaker=np.repeat(list(passages), PASSAGES))
    np.savez(HERE / "test.npz", input_ids=test, labels=test)
    return test


@torch.no_grad()
def perplexity(pretrained: str, passages: np.ndarray) -> float:
    """Score the model as it was published, in float32."""
    model = AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.float32)
    return math.exp(np.mean([model(row, labels=row).loss.item() for row in torch.tensor(passages).split(1)]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m samples.keyboard", description=__doc__)
    parser.add_argument("--data", metavar="PATH_OR_URL", default=SOURCE, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=Path("runs/keyboard"), help="default: %(default)s")
    parser.add_argument("--pretrained", metavar="NAME_OR_FOLDER", default=PRETRAINED, help="default: %(default)s")
    parser.add_argument("--frozen-dtype", choices=["int8", "int4", "float16", "float32"], help="default: the job's")
    parser.add_argument("--rounds", type=int, help="default: the job's")
    parser.add_argument("--overwrite", action="store_true", help="replace a run in --out, and do not resume it")
    options = parser.parse_args()
    model = {"args": {"pretrained": options.pretrained}}
    if options.frozen_dtype:
        model["frozen_dtype"] = None if options.frozen_dtype == "float32" else options.frozen_dtype
    federation = {} if options.rounds is None else {"rounds": options.rounds}
    try:
        before = perplexity(options.pretrained, prepare(options.data, options.pretrained))
        run = edge_sdk.emulate(
            HERE / "job.yaml", options.out, overwrite=options.overwrite, model=model, federation=federation
        )
    except (edge_sdk.EdgeError, OSError) as mistake:
        parser.exit(2, f"error: {mistake}\n")
    if run.stopped == "interrupted":
        raise SystemExit("The run was interrupted; give the same command to resume it")
    print(f"Held-out perplexity: {before:.2f} before, {run.metrics['perplexity']:.2f} after")
