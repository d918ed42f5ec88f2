"""The Trainer and the command, on a tiny Llama with random weights."""

import csv
import signal

import pytest
import torch

pytest.importorskip("peft", reason="these need fwdgrad's extra, transformers")

import tokenizers
import transformers
from safetensors.torch import load_file

from devices import CPU, assert_same_as_on_cpu, gap
from fwdgrad.finetune import _command
from fwdgrad.transformers import Trainer
from support import flat

WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "dog", "ran", "home"]
# These run in float32, whose rounding of 1e-7 ES divides by a sigma of 1e-3, or FZOO by 1e-4. Other
# noise would leave a gap above 1.
TOLERANCE = 0.05


def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 12, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.2)
    return transformers.LlamaForCausalLM(config)


@pytest.fixture
def trainer_on(tmp_path, monkeypatch):
    def make(device, method, **arguments):
        monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(device))
        arguments |= {"use_cpu": device == CPU, "dataloader_pin_memory": device.type == "cuda"}
        settings = transformers.TrainingArguments(
            tmp_path, learning_rate=3e-3, save_strategy="no", disable_tqdm=True, **arguments
        )
        settings._n_gpu = min(settings.n_gpu, 1)  # The Trainer refuses to use several.
        sequences = (torch.arange(8).unsqueeze(1) + torch.arange(8)) % 11 + 1
        data = [{"input_ids": ids, "labels": ids} for ids in sequences]
        return Trainer(llama(), settings, train_dataset=data, eval_dataset=data, method=method)

    return make


@pytest.mark.parametrize("method", ["head-bp", "own-credit", "mezo", "fzoo"])
def test_the_trainer_takes_the_cpus_steps(device, trainer_on, method):
    def move(device):
        trainer = trainer_on(device, method, max_steps=2)
        start = flat(trainer.model.parameters())
        trainer.train()
        return flat(trainer.model.parameters()) - start

    assert_same_as_on_cpu(move, device, TOLERANCE)


@pytest.mark.parametrize("method", ["head-bp", "own-credit"])
def test_the_trainer_learns_in_bfloat16(device, trainer_on, method):
    trainer = trainer_on(device, method, max_steps=6)
    trainer.model.bfloat16()
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before


@pytest.fixture
def finetune(tmp_path, monkeypatch, device):
    """Runs the command, and returns how far it moved the weights, and its held-out losses."""
    vocabulary = {word: number for number, word in enumerate(["?", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "model")
    llama().save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text((" ".join(WORDS) + "\n") * 30)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    if device.type == "simulated":
        monkeypatch.setattr(_command, "_device", torch.device)  # The flag takes only cpu and cuda.

    def weights_in(folder):
        weights = load_file(folder / "model/model.safetensors")
        return flat(weights[name] for name in sorted(weights))

    def run(device, out, *flags):
        paths = [f"--{name}={tmp_path / name}" for name in ("model", "text")]
        paths.append(f"--out={tmp_path / out}")
        assert _command.main([*paths, "--context=8", f"--device={device}", *flags]) == 0
        with (tmp_path / out / "results.csv").open() as file:
            losses = [float(row["validation_loss"]) for row in csv.DictReader(file)]
        return weights_in(tmp_path / out) - weights_in(tmp_path), losses

    return run


@pytest.mark.parametrize("flag", ["--method=head-bp", "--method=mezo", "--lora"])
def test_the_command_takes_the_cpus_steps(device, finetune, flag):
    move, losses = finetune(device, "device", flag, "--steps=2")
    cpus_move, cpus_losses = finetune(CPU, "cpu", flag, "--steps=2")
    assert gap(move, cpus_move) < TOLERANCE
    assert losses == pytest.approx(cpus_losses, rel=1e-3)


def test_the_command_resumes_on_another_device(device, finetune):
    finetune(device, "moved", "--method=own-credit", "--steps=1")
    finetune(CPU, "moved", "--resume", "--steps=2")
    move, _ = finetune(device, "moved", "--resume", "--steps=3")
    assert gap(move, finetune(CPU, "cpu", "--method=own-credit", "--steps=3")[0]) < TOLERANCE


def test_the_command_learns_in_bfloat16(device, finetune):
    _, losses = finetune(device, "out", "--dtype=bfloat16", "--steps=5")
    assert losses[-1] < losses[0]
