"""`python -m fwdgrad.finetune`, on tiny models with random weights."""

import csv
import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers

from fwdgrad.finetune import _folder, _run
from fwdgrad.finetune._command import main
from fwdgrad.finetune._settings import Settings
from fwdgrad.finetune._training import Training

WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "dog", "ran", "café"]
TEXT = (" ".join(WORDS) + "\n") * 60


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    vocabulary = {word: number for number, word in enumerate(["?", "\n", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Split(
        tokenizers.Regex(r"[^ \n]+|\n"), "removed", True
    )
    sizes = {"vocab_size": 12, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 16, "bos_token_id": 0, "eos_token_id": 0}
    sizes |= {"initializer_range": 0.2}
    torch.manual_seed(0)
    for name, model in {
        "gpt2": transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)),
        "llama": transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes, intermediate_size=24)
        ),
        "neox": transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**sizes)),
        "bert": transformers.BertForMaskedLM(transformers.BertConfig(**sizes)),
    }.items():
        model.save_pretrained(folder / name)
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / name)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "llama")
    peft.get_peft_model(base, peft.LoraConfig()).save_pretrained(folder / "peft")
    return folder


@pytest.fixture
def flags(models, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")

    def make(*more, model="gpt2", out="out", text="text.txt"):
        paths = {"model": models / model, "text": tmp_path / text, "out": tmp_path / out}
        return [*(f"--{name}={path}" for name, path in paths.items()), "--context=8", *more]

    return make


def rows_in(folder):
    with (folder / "results.csv").open() as file:
        return list(csv.DictReader(file))


def weights_in(folder):
    return (folder / "model" / "model.safetensors").read_bytes()


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("model", ["gpt2", "llama"])
@pytest.mark.parametrize(
    ("more", "backward_pass"),
    [
        ([], "head"),
        (["--lora"], "head"),
        (["--dtype=bfloat16"], "head"),
        (["--method=own-credit"], "none"),
        (["--method=own-credit", "--lora"], "none"),
        (["--method=own-credit", "--dtype=bfloat16"], "none"),
        (["--method=mezo", "--lr=1e-3"], "none"),
        (["--method=fzoo", "--lr=3e-3"], "none"),
        (["--method=bp"], "all"),
        (["--method=bp-last"], "last block"),
    ],
)
def test_each_method_lowers_the_loss_of_the_model_that_it_saves(
    flags, tmp_path, model, more, backward_pass
):
    assert main(flags("--steps=20", *more, model=model)) == 0
    out = tmp_path / "out"
    rows = rows_in(out)
    first, last = (float(rows[i]["validation_loss"]) for i in (0, -1))
    assert last < first
    assert (rows[-1]["step"], rows[-1]["backward_pass"]) == ("20", backward_pass)
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")

    saved = transformers.AutoModelForCausalLM.from_pretrained(out / "model")
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(out / "model").encode(TEXT))
    held_out = tokens[-(len(tokens) // 10) :].unfold(0, 9, 8)
    tolerance = 0.02 if "--dtype=bfloat16" in more else 1e-4
    assert saved(held_out, labels=held_out).loss.item() == pytest.approx(last, abs=tolerance)


@pytest.mark.parametrize(
    "more",
    [
        [],
        ["--method=own-credit", "--lora=2"],
        ["--dtype=bfloat16"],
        ["--method=bp"],
        ["--method=bp", "--dtype=bfloat16"],
    ],
)
def test_a_resumed_run_ends_as_one_that_never_stopped(flags, tmp_path, more):
    assert main(flags("--steps=7", *more, out="whole")) == 0
    assert main(flags("--steps=3", *more)) == 0
    assert main([f"--out={tmp_path / 'out'}", "--resume", "--steps=7"]) == 0
    assert weights_in(tmp_path / "out") == weights_in(tmp_path / "whole")
    losses = [[r["validation_loss"] for r in rows_in(tmp_path / out)] for out in ("out", "whole")]
    assert losses[0] == losses[1]


def test_it_keeps_settings_for_generation_and_the_users_own_files(models, flags, tmp_path):
    (models / "neox" / "generation_config.json").write_text('{"temperature": 0.6}')
    assert main(flags("--steps=1", model="neox")) == 0
    (tmp_path / "out" / "model" / "README.md").write_text("Mine")
    assert main(flags("--resume", "--steps=2", "--lr=1e-5", model="neox")) == 0
    assert (tmp_path / "out" / "model" / "README.md").read_text() == "Mine"
    assert "0.6" in (tmp_path / "out" / "model" / "generation_config.json").read_text()
    assert rows_in(tmp_path / "out")[-1]["lr"] == "1e-05" != rows_in(tmp_path / "out")[0]["lr"]


def test_line_ends_and_a_byte_order_mark_change_nothing(flags, tmp_path):
    (tmp_path / "windows.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert main(flags("--steps=2", text="windows.txt", out="windows")) == 0
    assert main(flags("--steps=2")) == 0
    assert weights_in(tmp_path / "out") == weights_in(tmp_path / "windows")


def one_line_from(capsys, arguments):
    capsys.readouterr()
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("more", "paths", "message"),
    [
        ([], {"model": "absent"}, "cannot load the model"),
        ([], {"model": "bert"}, "not a causal language model"),
        ([], {"model": "peft"}, "it is an adapter"),
        (["--batch-size=1000000000"], {}, "--batch-size must be at most 65,536"),
        (["--lora=1000000000"], {}, "--lora must be at most 4,096"),
        ([], {"text": "absent.txt"}, "No such file"),
        ([], {"text": "short.txt"}, "too short"),
        ([], {"text": "latin.txt"}, "not UTF-8"),
        ([], {"text": "wide.txt"}, "not UTF-8"),
        ([], {"out": "text.txt"}, "not an empty folder"),
        (["--context=17"], {}, "the model takes 16"),
        (["--device=cuda:99"], {}, "finds only"),
        (["--resume"], {}, "no run to resume"),
        (["--method=mezo", "--lr=1e6"], {}, "diverged"),
    ],
)
def test_bad_input_gets_one_line_and_writes_no_file(flags, tmp_path, capsys, more, paths, message):
    (tmp_path / "short.txt").write_text("the cat")
    (tmp_path / "latin.txt").write_text(TEXT, encoding="latin-1")
    (tmp_path / "wide.txt").write_text("the cat " * 500, encoding="utf-16-le")
    before = files_in(tmp_path)
    assert message in one_line_from(capsys, flags(*more, **paths))
    assert files_in(tmp_path) == before


def test_an_earlier_run_is_never_overwritten(flags, tmp_path, capsys):
    assert main(flags("--steps=2")) == 0
    before = files_in(tmp_path / "out")
    assert "--resume" in one_line_from(capsys, flags())
    assert "--method head-bp" in one_line_from(capsys, flags("--resume", "--method=bp"))
    assert "not the model" in one_line_from(capsys, flags("--resume", model="llama"))
    (tmp_path / "text.txt").write_text(TEXT + "cat", encoding="utf-8")
    assert "not the text" in one_line_from(capsys, flags("--resume"))
    assert files_in(tmp_path / "out") == before

    checkpoint = tmp_path / "out" / "checkpoint.pt"
    damaged = bytearray(checkpoint.read_bytes())
    damaged[1000] ^= 1
    checkpoint.write_bytes(damaged)
    assert "is damaged" in one_line_from(capsys, flags("--resume"))


def test_ctrl_c_saves_the_run(flags, tmp_path):
    command = [sys.executable, "-u", "-m", "fwdgrad.finetune", *flags("--seconds=600")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("Step"))
        process.send_signal(signal.SIGINT)
        assert "--resume" in process.stdout.read()
    assert process.returncode == 130
    steps = int(rows_in(tmp_path / "out")[-1]["step"])
    assert main(flags("--resume", f"--steps={steps + 1}")) == 0


@pytest.fixture
def before_step(monkeypatch):
    """Maps a step's number, from 1, to a function that is called before that step."""
    actions, step = {}, Training.step

    def watched(training):
        actions.pop(training.stepper.steps + 1, lambda: None)()
        return step(training)

    monkeypatch.setattr(Training, "step", watched)
    return actions


@pytest.fixture
def no_plot(monkeypatch):
    """Drawing takes most of a short run's time."""
    monkeypatch.setattr(_folder, "_plot", lambda path, *_: path.write_bytes(b"plot"))


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_an_ending_signal_saves_the_run_even_if_it_comes_twice(
    flags, tmp_path, before_step, no_plot, name
):
    number = signal.Signals[name]
    before_step[2] = lambda: [signal.raise_signal(number) for _ in range(2)]
    original = signal.signal(number, ours := lambda *_: None)
    status = main(flags("--steps=5"))
    assert signal.signal(number, original) is ours
    assert (status, rows_in(tmp_path / "out")[-1]["step"]) == (130, "2")


def test_a_run_under_nohup_outlives_its_terminal(flags, before_step, no_plot, monkeypatch):
    master, terminal = os.openpty()
    before_step[2] = lambda: (os.close(master), signal.raise_signal(signal.SIGHUP))
    original = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with open(terminal, "w") as output, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", output)
        status = main(flags("--steps=3"))
    signal.signal(signal.SIGHUP, original)
    assert status == 0


def test_a_second_run_in_the_folder_is_refused(flags, capsys, before_step, no_plot):
    lines = []
    before_step[1] = lambda: lines.append(one_line_from(capsys, flags()))
    assert main(flags("--steps=1")) == 0
    assert "another run is using" in lines[0]


def test_a_read_only_folder_is_refused_before_any_step(flags, capsys, before_step, monkeypatch):
    def denied(*_):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    monkeypatch.setattr(_folder.tempfile, "mkdtemp", denied)  # Root may write in any folder.
    before_step[1] = pytest.fail
    assert "Permission denied" in one_line_from(capsys, flags())


@pytest.mark.parametrize(("full_from", "saved_steps"), [(3, 2), (4, 4)])
def test_a_full_disk_shows_early_or_spares_the_checkpoint(
    flags, tmp_path, capsys, before_step, no_plot, full_from, saved_steps
):
    out = tmp_path / "out"
    assert main(flags("--steps=2", "--lora=1")) == 0
    before = weights_in(out), rows_in(out)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    less_than_the_model = (len(before[0]) - 1, limits[1])
    before_step[full_from] = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, less_than_the_model)
    try:
        assert "cannot save" in one_line_from(capsys, flags("--resume", "--steps=4"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (weights_in(out), rows_in(out)) == before
    assert _folder.read_checkpoint(out)["stepper"]["counts"][0] == saved_steps


def test_a_run_killed_at_any_point_of_a_save_resumes(flags, tmp_path, monkeypatch, no_plot):
    out, copies, replace = tmp_path / "out", [], Path.replace
    assert main(flags("--steps=1")) == 0
    (out / "model" / "README.md").write_text("Mine")
    weights = {"1": weights_in(out)}

    def copy_and_replace(path, target):
        copies.append(shutil.copytree(out, tmp_path / f"killed-{len(copies)}"))
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_and_replace)
        patch.setattr(_run, "_CHECKPOINT_SECONDS", 0)
        assert main(flags("--resume", "--steps=2")) == 0
    weights["2"] = weights_in(out)
    names = {path.relative_to(out) for path in files_in(out)}
    assert len(copies) > len(names)
    for killed in copies:
        if (killed / "results.csv").exists():
            assert weights_in(killed) == weights[rows_in(killed)[-1]["step"]]
        assert main(flags("--resume", "--steps=2", out=killed.name)) == 0
        assert weights_in(killed) == weights["2"]
        assert {path.relative_to(killed) for path in files_in(killed)} == names


def test_a_batch_whose_logits_cannot_fit_is_refused(flags, capsys, monkeypatch):
    sysconf = os.sysconf
    monkeypatch.setattr(os, "sysconf", lambda name: 10 if "PHYS" in name else sysconf(name))
    assert "8,000 tokens" in one_line_from(capsys, flags("--batch-size=1000"))


@pytest.fixture
def training_of(models, flags, tmp_path):
    paths = str(models / "gpt2"), str(tmp_path / "text.txt")
    return lambda **more: Training(Settings(*paths, context=8, **more), torch.device("cpu"))


def test_backprop_in_bfloat16_keeps_small_updates(training_of):
    gains = []
    for dtype in ("float32", "bfloat16"):
        training = training_of(method="bp", dtype=dtype, lr=3e-5)
        before = training.validation_loss()
        for _ in range(30):
            training.step()
        gains.append(before - training.validation_loss())
    assert gains[1] == pytest.approx(gains[0], rel=0.2)


def test_backprop_on_lora_recomputes_each_block_with_dropout_off(training_of):
    training, outputs = training_of(method="bp", lora=2), []
    attention = training.model.transformer.h[1].attn
    attention.register_forward_hook(lambda _, __, output: outputs.append(output[0].detach()))
    with torch.no_grad():
        training.losses(training.batches.training(0))
    training.step()
    assert len(outputs) == 3
    assert all(torch.allclose(output, outputs[0], atol=1e-6) for output in outputs)
