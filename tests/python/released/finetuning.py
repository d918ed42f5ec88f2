"""Folders of `python -m fwdgrad.finetune`, for a tiny GPT-2.

The folders lack `loss.png` and `model/`, which `--resume` does not read.
"""

import csv
import shutil
import signal
import tempfile
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers

from fwdgrad.finetune._command import main
from released.values import sketch

WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "dog", "ran"]

CASES = {
    "head-bp": ["--method=head-bp"],
    "own-credit": ["--method=own-credit", "--lr=1e-2"],
    "fzoo": ["--method=fzoo", "--lr=3e-3"],
    "bp-lora": ["--method=bp", "--lora=2", "--lr=1e-2"],
}


def finetune(stored, out, *flags):
    """Runs the command on the model and the text in `stored`, and restores the signal handlers."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    paths = [f"--model={stored / 'gpt2'}", f"--text={stored / 'text.txt'}", f"--out={out}"]
    try:
        assert main([*paths, *flags]) == 0
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def resume(stored, name, scratch):
    """Takes a copy of a stored run from step 3 to step 7.

    Returns all its validation losses, and a sketch of how far each matrix has moved since step 0.
    Vectors are left out, since the gradient of a key's bias is rounding alone.
    """
    out = shutil.copytree(stored / name, scratch / name)
    finetune(stored, out, "--resume", "--steps=7")
    with (out / "results.csv").open() as file:
        losses = [float(row["validation_loss"]) for row in csv.DictReader(file)]
    first, last = (
        safetensors.torch.load_file(model / "model.safetensors")
        for model in (stored / "gpt2", out / "model")
    )
    changes = [last[key] - first[key] for key in sorted(first) if first[key].dim() == 2]
    return {"losses": losses, "changes": sketch(changes)}


def write_model(folder):
    vocabulary = {word: number for number, word in enumerate(["?", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    sizes = {"vocab_size": len(vocabulary), "n_positions": 8, "n_embd": 8, "n_inner": 8}
    config = transformers.GPT2Config(
        **sizes, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0, initializer_range=0.2
    )
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def write(folder):
    stored = folder / "finetune"
    write_model(stored / "gpt2")
    (stored / "text.txt").write_text((" ".join(WORDS) + "\n") * 20)
    for name, flags in CASES.items():
        out = stored / name
        finetune(stored, out, "--context=8", "--steps=3", *flags)
        shutil.rmtree(out / "model")
        (out / "loss.png").unlink()
        # The checkpoint has two absolute paths, which mean nothing on another machine.
        checkpoint = torch.load(out / "checkpoint.pt", weights_only=True)
        checkpoint["settings"] |= {"model": "gpt2", "text": "text.txt"}
        torch.save(checkpoint, out / "checkpoint.pt")
    with tempfile.TemporaryDirectory() as scratch:
        resumed = {name: resume(stored, name, Path(scratch)) for name in CASES}
    torch.save(resumed, stored / "resumed.pt")
