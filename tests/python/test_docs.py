"""The manual: its links lead somewhere, its Python runs, and its C++ is text that is compiled."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
GUIDES = sorted(ROOT.glob("docs/*.md"))
PAGES = sorted(ROOT.glob("*.md")) + GUIDES
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def text_of(path):
    return path.read_text(encoding="utf-8")


def blocks(page, language):
    """Returns each block's code, after enough empty lines to keep its line numbers."""
    text = text_of(page)
    return [
        "\n" * text.count("\n", 0, block.start(2)) + block[2]
        for block in BLOCK.finditer(text)
        if block[1] == language
    ]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Returns the file and the anchor of each link within the project."""
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", text_of(page)))
    targets = [link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", prose)]
    return [
        ((page.parent / name).resolve() if name else page, anchor)
        for name, _, anchor in targets
        if "://" not in name
    ]


def for_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@for_each(PAGES)
def test_links_lead_somewhere(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_index_has_every_page():
    assert {page.resolve() for page in GUIDES} <= {file for file, _ in links(ROOT / "README.md")}


# The README's examples are run by test_programs.py and .ci/package.
@for_each([page for page in GUIDES if blocks(page, "cpp")])
def test_cpp_blocks_stand_in_the_examples(page):
    sources = ["".join(text_of(file).split()) for file in ROOT.glob("examples/*.cpp")]
    for code in blocks(page, "cpp"):
        assert any("".join(code.split()) in source for source in sources), code.strip()


def small_language_model():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50)
    dataset = [{"input_ids": row, "labels": row} for row in torch.randint(50, (16, 8))]
    return {"model": transformers.GPT2LMHeadModel(config), "dataset": dataset}


def small_chat_model():
    letters = pytest.importorskip("letters")
    return {"model": letters.save(Path("model"))}


# What a page leaves to its reader.
GIVEN = {"finetuning": small_language_model, "rewards": small_chat_model}
# What torchrun sets, for one rank on a free local port.
TORCHRUN = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "RANK": "0", "WORLD_SIZE": "1"}
# What a page's examples must have achieved.
LEARNED = {
    "tutorial": lambda names: names["estimate"].loss < 0.1,
    "spiking": lambda names: (names["logits"]().argmax(1) != names["labels"]).sum() < 5,
    "black-boxes": lambda names: names["snes"].best_loss < 1e-3,
}


@for_each([page for page in GUIDES if blocks(page, "python")])
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in (TORCHRUN | {"GLOO_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, value)
    names = {"__name__": page.stem}
    exec(blocks(ROOT / "docs/tutorial.md", "python")[0], names)
    names |= GIVEN.get(page.stem, dict)()
    for code in blocks(page, "python"):
        exec(compile(code, page, "exec"), names)
    assert page.stem not in LEARNED or LEARNED[page.stem](names)
