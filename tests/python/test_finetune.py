"""`python -m fwdgrad.finetune`, on tiny models with random weights."""

import csv
import signal
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers

from fwdgrad.finetune._command import main

WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "dog", "ran", "café"]
TEXT = (" ".join(WORDS) + "\n") * 60


@pytest.fixture(autouse=True)
def signal_handlers_restored():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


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
    "more", [[], ["--method=own-credit", "--lora=2"], ["--dtype=bfloat16"], ["--method=bp"]]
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
