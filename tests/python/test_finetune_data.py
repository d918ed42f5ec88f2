"""`python -m fwdgrad.finetune` with --data, --reward, quantised models and a start token."""

import json

import datasets
import peft
import pytest
import torch

import letters
from fwdgrad.finetune import _folder
from fwdgrad.finetune._command import main
from fwdgrad.finetune._data import read_rows
from fwdgrad.finetune._settings import Refusal, Settings
from fwdgrad.finetune._training import Training
from test_finetune import files_in, one_line_from, rows_in, weights_in

REWARD = f"--reward={letters.__file__}:count_letters"
PAIRS = [{"prompt": row["prompt"], "completion": "cab"} for row in letters.PROMPTS]


def chat(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[i % 2], "content": content} for i, content in enumerate(contents)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return letters.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def flags(model, tmp_path, monkeypatch):
    monkeypatch.setattr(_folder, "_plot", lambda path, *_: path.write_bytes(b"plot"))

    def make(rows, *more, out="out"):
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        (data := tmp_path / "data.jsonl").write_text("\n".join(lines))
        return [f"--model={model}", f"--data={data}", f"--out={tmp_path / out}", *more]

    return make


def losses_in(folder):
    return [float(row["validation_loss"]) for row in rows_in(folder)]


@pytest.mark.parametrize(
    ("row", "sequences"),
    [
        ({"prompt": "ab", "completion": "c"}, {("<s>ab", "c</s>")}),
        ({"messages": chat(*"abde")}, {("Ua</s>A", "b</s>"), ("Ua</s>Ab</s>Ud</s>A", "e</s>")}),
        (
            {"prompt": chat(*"abd"), "completion": chat(*"de")[1:]},
            {("Ua</s>Ab</s>Ud</s>A", "e</s>")},
        ),
    ],
)
def test_the_loss_is_on_the_replies_alone(model, flags, tmp_path, row, sequences):
    flags([row, row])
    training = Training(Settings(model, data=str(tmp_path / "data.jsonl")), torch.device("cpu"))
    total, count = 0, 0
    for prompt, reply in sequences:
        prompt, reply = letters.tokenizer()([prompt, reply], add_special_tokens=False).input_ids
        labels = torch.tensor([[-100] * len(prompt) + reply])
        loss = training.model(torch.tensor([prompt + reply]), labels=labels).loss.item()
        total, count = total + loss * len(reply), count + len(reply)
    assert training.validation_loss() == pytest.approx(total / count, rel=1e-5)
    assert training.step() == pytest.approx(total / count, rel=1e-5)


@pytest.mark.parametrize(
    ("rows", "more"),
    [
        (PAIRS, []),
        (PAIRS, ["--method=own-credit"]),
        (letters.PROMPTS, [REWARD, "--max-completion-length=4"]),
    ],
)
def test_it_learns_and_resumes_exactly(flags, tmp_path, rows, more):
    assert main(flags(rows, "--steps=10", *more, out="whole")) == 0
    assert main(flags(rows, "--steps=3", *more)) == 0
    assert main([f"--out={tmp_path / 'out'}", "--resume", "--steps=10"]) == 0
    assert weights_in(tmp_path / "out") == weights_in(tmp_path / "whole")
    first, *_, last = losses_in(tmp_path / "out")
    assert last < first


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantised_model_saves_adapters_that_load(flags, tmp_path, capsys, bits):
    arguments = flags([PAIRS[0]] * 2, f"--model={letters.save(tmp_path / 'base', bits)}")
    assert "Add --lora" in one_line_from(capsys, arguments)
    assert main([*arguments, "--lora", "--steps=3"]) == 0
    first, *_, last = losses_in(tmp_path / "out")
    assert last < first
    saved = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out" / "model")
    tokens = letters.tokenizer().encode("acab</s>", return_tensors="pt")
    labels = tokens.masked_fill(torch.arange(6) < 2, -100)
    assert saved(tokens, labels=labels).loss.item() == pytest.approx(last, rel=1e-4)


def test_a_failing_reward_saves_the_run_and_a_mended_one_goes_on(flags, tmp_path, capsys):
    source = "def reward(completions, trainer_state, **_):\n    return [len(set(c)) / ({})"
    (file := tmp_path / "reward.py").write_text(
        source.format("trainer_state.global_step < 2") + " for c in completions]"
    )
    arguments = flags(PAIRS, f"--reward={file}:reward", "--max-completion-length=2", "--steps=13")
    assert main(arguments) == 1
    assert "ZeroDivisionError" in capsys.readouterr().out
    assert rows_in(tmp_path / "out")[-1]["step"] == "12"
    file.write_text(source.format(1) + " for c in completions]")
    assert main([*arguments, "--resume"]) == 0


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".tsv", ".parquet"])
def test_each_format_keeps_texts_that_look_like_other_values(tmp_path, suffix):
    texts = [("NA", "007", "2020-01-05", "01"), ('a, "b"\né', "1.50", "2021-02-06", "2")]
    columns = ("prompt", "completion", "date", "answer")
    rows = [dict(zip(columns, each, strict=True)) for each in texts]
    path, table = tmp_path / f"data[1]{suffix}", datasets.Dataset.from_list(rows)
    if suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    elif suffix == ".jsonl":
        path.write_text("\r\n\r\n".join(map(json.dumps, rows)), encoding="utf-8-sig")
    elif suffix == ".parquet":
        table.to_parquet(path)
    else:
        table.to_pandas().to_csv(path, sep="," if suffix == ".csv" else "\t", index=False)
    assert list(read_rows(str(path)).values()) == rows


@pytest.mark.parametrize(
    ("row", "more", "message"),
    [
        ("{'prompt': 1}", [], "line 3: it is not JSON"),
        ("[1]", [], "line 3: a row must have named columns"),
        ({"text": "a"}, [], "line 3: with no --reward, a row needs 'messages'"),
        ({"prompt": "a", "completion": None}, [], "line 3: 'prompt' and 'completion' must"),
        ({"messages": chat("a")}, [], "line 3: no message with the role 'assistant'"),
        ({"messages": [{"from": "human", "value": "a"}]}, [], "line 3: a message needs a 'role'"),
        ({"prompt": "a" * 40, "completion": "a"}, [], "line 3: it has 43 tokens"),
        ({"question": "a"}, [REWARD], "line 3: there is no column 'prompt'"),
        (PAIRS[0], [REWARD, "--max-completion-length=1"], "missing 1 required"),
        (PAIRS[0], [REWARD + "2"], "defines no count_letters2"),
        (PAIRS[0], ["--reward=absent.py:f"], "No such file"),
        (PAIRS[0], ["--reward=count"], "FILE.py:NAME"),
        (PAIRS[0], [REWARD, "--method=bp"], "takes no --method"),
        (PAIRS[0], [REWARD, "--lr=1e-6"], "would learn nothing"),
        (PAIRS[0], [REWARD, "--batch-size=4"], "multiple of 16"),
        (PAIRS[0], ["--context=8"], "--context needs --text"),
    ],
)
def test_bad_input_gets_one_line_and_writes_no_file(flags, tmp_path, capsys, row, more, message):
    arguments = flags([PAIRS[0], "", row], *more)
    before = files_in(tmp_path)
    assert message in one_line_from(capsys, arguments)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "a,b\n", "has 0"),
        ("a.csv", "a,b\n\n,\nc,d,e", "line 4: it has 3 cells"),
        ("a.csv", "a,a\nc,d", "line 1: two columns"),
        ("a.csv", "a,b\n\"[{'role': 'user'}]\",d", "line 2: chat messages need JSON"),
        ("a.csv", "a,b\né,d", "Save it as UTF-8"),
        ("a.tsv", 'a\tb\n"hi" she said\td', "line 2: .*starts with a quote"),
        ("a.tsv", 'a\tb\n"hi\td\ne\tf', "line 2: .*starts with a quote"),
        ("a.json", '{\n"data": []\n}', "is one object"),
    ],
)
def test_an_ambiguous_file_is_refused(tmp_path, name, text, message):
    (path := tmp_path / name).write_text(text, encoding="cp1252")
    with pytest.raises(Refusal, match=message):
        read_rows(str(path))


def test_a_sheet_may_have_empty_rows(tmp_path):
    (path := tmp_path / "data.csv").write_bytes(b"\xef\xbb\xbfa ,b\r\n \r\nc,\r\n,d\r\n,\r\n")
    assert read_rows(str(path)) == {"line 3": {"a": "c", "b": ""}, "line 4": {"a": "", "b": "d"}}


def test_rows_are_not_taken_for_plain_text(flags, capsys):
    arguments = [flag.replace("--data=", "--text=") for flag in flags(PAIRS)]
    assert "use --data" in one_line_from(capsys, arguments)


@pytest.mark.parametrize("stored_format", [1, 2])
def test_text_gets_the_start_token_unless_its_run_began_without(model, tmp_path, stored_format):
    (text := tmp_path / "text.txt").write_text("abcdefg" * 20)
    settings = {"model": model, "text": str(text), "context": 4}
    state = {"fwdgrad_finetune_format": stored_format, "settings": settings}
    torch.save(state, tmp_path / "checkpoint.pt")
    settings = Settings(**_folder.read_checkpoint(tmp_path)["settings"])
    batches = Training(settings, torch.device("cpu")).batches
    for inputs, targets in [batches.training(0), *batches.validation]:
        assert inputs.size(1) == 4
        assert torch.equal(inputs[:, 1:], targets[:, :-1])
        assert set(inputs[:, 0].eq(1).tolist()) == {stored_format == 2}
