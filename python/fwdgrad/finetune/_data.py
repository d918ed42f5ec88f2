"""A file of rows for --data, with its end held out for validation."""

import contextlib
import csv
import hashlib
import io
import json
import random
import re
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from jinja2 import TemplateError

from fwdgrad.finetune._settings import Refusal, Settings, one_line
from fwdgrad.finetune._text import read_text

_PRINTED_CHAT = re.compile(r"""\[\s*\{\s*['"](role|content)['"]\s*:""")
_VALIDATION_ITEMS = 64

Item = TypeVar("Item")
Rows = dict[str, Any]
"""Each row, under its place in the file, such as "line 3"."""


def read_rows(path: str) -> Rows:
    """Reads a file in the format that its name ends with."""
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise Refusal(f"the name of --data must end in one of {', '.join(SUFFIXES)}: {path}.")
    if not Path(path).is_file():
        raise Refusal(f"cannot read {path}: there is no such file.")
    rows = _READERS[suffix](path)
    if len(rows) < 2:
        raise Refusal(
            f"{path} needs at least 2 rows, since some are held out, but has {len(rows)}."
        )
    return rows


def _json(path: str) -> Rows:
    """`datasets` names no line in an error here, and turns the text "2020-01-05" into a time."""
    text = read_text(path)

    def parsed(part: str, first_line: int) -> Any:  # noqa: ANN401
        try:
            return json.loads(part)
        except json.JSONDecodeError as error:
            place = f"{path}, line {first_line + error.lineno - 1}"
            raise Refusal(f"{place}: it is not JSON. {error.msg}: column {error.colno}.") from None

    if text.lstrip().startswith("["):
        return {f"row {number}": row for number, row in enumerate(parsed(text, 1), 1)}
    with contextlib.suppress(json.JSONDecodeError):
        if isinstance(json.loads(text), dict):
            raise Refusal(f"{path} is one object. Save a list of rows, or a row on each line.")
    lines = enumerate(text.split("\n"), 1)
    return {f"line {number}": parsed(line, number) for number, line in lines if line.strip()}


def _sheet(path: str, separator: str) -> Rows:
    """Every cell is a text. `datasets` would turn an answer of 007 into 7."""
    text, rows, header, line = read_text(path), {}, list[str](), 1
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True)
    try:
        for cells in reader:
            if any(map(_PRINTED_CHAT.match, cells)):
                raise Refusal(f"{path}, line {line}: chat messages need JSON or Parquet.")
            is_blank = not "".join(cells).strip()
            if not (is_blank or header):
                header = [name.rstrip() for name in cells]
                if len(set(named := list(filter(None, header)))) < len(named):
                    raise Refusal(f"{path}, line {line}: two columns have the same name.")
            elif not is_blank:
                if len(cells) != len(header):
                    raise csv.Error(f"it has {len(cells)} cells, and the header {len(header)}")
                rows[f"line {line}"] = dict(zip(header, cells, strict=True))
            line = reader.line_num + 1
    except csv.Error as error:
        raise Refusal(
            f"{path}, line {line}: {error}. Start with the header, and separate cells by "
            f"{separator!r}. Put quotes around a text that has that or starts with a quote, and "
            "double each quote inside."
        ) from None
    return rows


def _parquet(path: str) -> Rows:
    import datasets  # It takes seconds to import, and only this format needs it.

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    with tempfile.TemporaryDirectory() as cache:
        # datasets takes a name for a pattern, and a link has no * or [ in its name.
        (link := Path(cache, "data.parquet")).symlink_to(Path(path).resolve())
        try:
            table = datasets.Dataset.from_parquet(str(link), cache_dir=cache, keep_in_memory=True)
        except Exception as error:
            raise Refusal(f"cannot read {path}: {one_line(error.__cause__ or error)}") from None
    return {f"row {number}": row for number, row in enumerate(table.to_list(), 1)}


_READERS: dict[str, Callable[[str], Rows]] = {
    ".jsonl": _json,
    ".json": _json,
    ".csv": partial(_sheet, separator=","),
    ".tsv": partial(_sheet, separator="\t"),
    ".parquet": _parquet,
}
SUFFIXES = tuple(_READERS)


class Split(Generic[Item]):
    """The items that `parse` makes of each row. It raises a `ValueError` for a bad row."""

    def __init__(
        self, rows: Rows, parse: Callable[[dict[str, Any]], Sequence[Item]], settings: Settings
    ) -> None:
        self.digest = hashlib.sha256(repr(list(rows.values())).encode()).hexdigest()
        self._seed = settings.seed
        parsed = []
        for place, row in rows.items():
            try:
                if not isinstance(row, dict):
                    raise ValueError(f"a row must have named columns, but is {row!r:.60}")
                parsed.append(parse(row))
            except (ValueError, TypeError, TemplateError) as error:
                raise Refusal(f"{settings.data}, {place}: {one_line(error)}.") from None
        cut = len(parsed) - max(len(parsed) // 10, 1)
        self.training, held_out = (
            [item for items in part for item in items] for part in (parsed[:cut], parsed[cut:])
        )
        count = min(len(held_out), _VALIDATION_ITEMS)
        self.validation = [held_out[i * len(held_out) // count] for i in range(count)]

    def draw(self, step: int, count: int) -> list[Item]:
        """Returns a step's items, which depend only on its number and the seed."""
        draw = random.Random(f"{self._seed} {step}")
        return draw.sample(self.training, min(count, len(self.training)))
