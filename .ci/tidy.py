"""Runs clang-tidy on the C++ sources, and checks that each compiles on its own.

Usage: tidy.py JOBS [SOURCE...]

Most of clang-tidy's time goes to LibTorch's headers, so it is given the batches that the build
compiles. A batch's sources are pasted into one file and not included, because some checks look at
the main file alone. A batch hides a missing #include, so each source is also parsed by itself.
"""

import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build-lint"
TOOLS = ROOT / ".env/lint/bin"
CLANG = [str(TOOLS / "clang"), "--driver-mode=g++", "--no-default-config"]
EXTRA_FLAGS = [f"--gcc-toolchain={ROOT / '.env/build'}", "-fno-caret-diagnostics"]
GCC_ONLY_FLAGS = {"-fno-tree-reassoc", "-fschedule-insns", "-fsched-pressure"}
# It is compiled with the flags of the Python package, and the others with those of the library.
PYTHON_HEADER = "python/native/casters.h"
# A source is parsed with the first of these that it includes anyway, precompiled.
LARGE_HEADERS = [
    PYTHON_HEADER,
    "torch/torch.h",
    "torch/nn/module.h",
    "torch/optim/optimizer.h",
    "ATen/TensorOperators.h",
    "ATen/core/Tensor.h",
]
INCLUDE = re.compile(r'^#include ["<](.+)[">]', re.MULTILINE)
# A macro directive makes readability-duplicate-include forget the previous source's includes.
SEPARATOR = "#undef FWDGRAD_NEXT_SOURCE\n"


@dataclass
class Batch:
    """Sources that are compiled together, with their flags."""

    file: Path
    sources: list[Path]
    flags: list[str]


def read_batches() -> list[Batch]:
    """Returns every translation unit of the lint build."""
    batches = []
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        start = next(i for i, word in enumerate(words) if word.startswith("-"))
        flags = [word for word in words[start : words.index("-o")] if word not in GCC_ONLY_FLAGS]
        file = Path(entry["file"])
        included = INCLUDE.findall(file.read_text()) if file.parent.name == "Unity" else [file]
        batches.append(
            Batch(file, [Path(name).resolve() for name in included], flags + EXTRA_FLAGS)
        )
    return batches


@cache
def includes_of(file: Path) -> frozenset[str]:
    """Returns the names that a file includes, itself or through the project's own headers."""
    names = set(INCLUDE.findall(file.read_text()))
    for name in list(names):
        for folder in (ROOT / "lib", ROOT / "tests", ROOT):
            if (folder / name).is_file():
                names |= includes_of(folder / name)
    return frozenset(names)


def run(command: list[str]) -> str:
    """Returns what a command printed if it failed, and otherwise nothing."""
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return "" if result.returncode == 0 else result.stdout or f"{command[0]} failed\n"


def tidy(batch: Batch) -> str:
    """Runs clang-tidy on a batch, and returns its complaints with the sources' own lines."""
    pasted = batch.file
    places = []
    if batch.file not in batch.sources:
        pasted = batch.file.with_suffix(".pasted.cpp")
        texts = [SEPARATOR + source.read_text() for source in batch.sources]
        pasted.write_text("".join(texts))
        for source, text in zip(batch.sources, texts, strict=True):
            places += [f"{source}:{line}" for line in range(text.count("\n"))]
    config = next(
        folder / ".clang-tidy"
        for folder in batch.sources[0].parents
        if (folder / ".clang-tidy").is_file()
    )
    command = [str(TOOLS / "clang-tidy"), "--quiet", f"--config-file={config}", str(pasted)]
    output = run([*command, "--", *batch.flags])
    place = re.compile(re.escape(str(pasted)) + r":(\d+)")
    return place.sub(lambda found: places[int(found[1]) - 1], output) if places else output


def precompiled(header: str) -> Path:
    return BUILD / (header.replace("/", "_") + ".pch")


def precompile(header: str, flags: list[str]) -> str:
    stub = precompiled(header).with_suffix(".h")
    stub.write_text(f"#include <{header}>\n")
    options = ["-fpch-instantiate-templates", "-x", "c++-header"]
    return run([*CLANG, *flags, *options, str(stub), "-o", str(precompiled(header))])


def parse_alone(source: Path, flags: list[str]) -> str:
    large = [header for header in LARGE_HEADERS if header in includes_of(source)]
    options = ["-include-pch", str(precompiled(large[0]))] if large else []
    return run([*CLANG, *flags, *options, "-w", "-fsyntax-only", str(source)])


def main() -> int:
    batches = read_batches()
    shared_flags = next(b.flags for b in batches if b.sources == [BUILD / "precompiled.cpp"])
    header_flags = dict.fromkeys(LARGE_HEADERS, shared_flags)
    header_flags[PYTHON_HEADER] = next(
        b.flags for b in batches if b.sources[0].is_relative_to(ROOT / "python")
    )
    if chosen := {Path(name).resolve() for name in sys.argv[2:]}:
        for batch in batches:
            batch.sources = [source for source in batch.sources if source in chosen]
    else:
        folders = ("lib", "apps", "examples", "python", "tests")
        chosen = {source for folder in folders for source in (ROOT / folder).rglob("*.cpp")}
    batches = [batch for batch in batches if chosen.intersection(batch.sources)]
    # A source that this machine's build leaves out takes the flags of its neighbours.
    for source in chosen.difference(*(batch.sources for batch in batches)):
        near = (b.flags for b in read_batches() if b.sources[0].parent == source.parent)
        batches.append(Batch(source, [source], next(near, shared_flags)))

    # The longest jobs go first, so that no core waits at the end.
    batches.sort(key=lambda batch: -sum(source.stat().st_size for source in batch.sources))
    shared = [batch for batch in batches if len(batch.sources) > 1]
    jobs = [partial(tidy, batch) for batch in batches]
    jobs += [partial(parse_alone, source, b.flags) for b in shared for source in b.sources]
    failed = False
    with ThreadPoolExecutor(int(sys.argv[1])) as pool:
        headers = [partial(precompile, *header) for header in header_flags.items() if shared]
        for stage in (headers, jobs):
            for complaint in pool.map(lambda job: job(), stage):
                print(complaint, end="", flush=True)
                failed |= bool(complaint)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
