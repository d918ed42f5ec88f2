"""A file of rows for --data, with its end held out for validation."""

import hashlib
import json
import random
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from jinja2 import TemplateError

from fwdgrad.finetune._settings import Refusal, Settings, one_line
from fwdgrad.finetune._text import read_text

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
_TEXT_COLUMNS = ("prompt", "completion")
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
    rows = _json(path) if suffix.startswith(".json") else _table(path, suffix)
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
    lines = enumerate(text.split("\n"), 1)
    return {f"line {number}": parsed(line, number) for number, line in lines if line.strip()}


def _table(path: str, suffix: str) -> Rows:
    import datasets  # It takes seconds to import, and only these formats need it.

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    is_sheet = suffix != ".parquet"
    read = datasets.Dataset.from_csv if is_sheet else datasets.Dataset.from_parquet
    keywords: dict[str, Any] = {}
    if is_sheet:
        # Otherwise a completion of 007 would become 7, and a cell that says NA would be missing.
        keywords = {"converters": dict.fromkeys(_TEXT_COLUMNS, str), "keep_default_na": False}
        keywords |= {"na_values": [""], "sep": "\t" if suffix == ".tsv" else ","}
    with tempfile.TemporaryDirectory() as cache:
        # datasets takes a name for a pattern, and a link has no * or [ in its name.
        (link := Path(cache, "data" + suffix)).symlink_to(Path(path).resolve())
        try:
            table = read(str(link), cache_dir=cache, keep_in_memory=True, **keywords)
        except Exception as error:
            reason = one_line(error.__cause__ or error)
            # This is how datasets says that a header has no rows under it.
            reason = "it has no rows." if "corresponds to no data" in reason else reason
            raise Refusal(f"cannot read {path}: {reason}") from None
    # pandas takes such a row's first cells for an index, and so shifts every column.
    if is_sheet and "__index_level_0__" in table.column_names:
        raise Refusal(
            f"{path}, row 2: it has more cells than the header. Start with the header, separate "
            f"cells by {keywords['sep']!r}, and put quotes around a text that contains one."
        )
    # A spreadsheet's first row is the header.
    rows = enumerate(table.to_list(), 2 if is_sheet else 1)
    return {f"row {n}": row for n, row in rows if any(cell is not None for cell in row.values())}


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
