"""Five tasks for a small chat model, each with a reward on its reply."""

import calendar
import difflib
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Row = dict[str, Any]
FIRST_NAMES = ["Ada", "Carl", "Emma", "Hugo", "Ivan", "Jane", "Lena", "Nina", "Omar", "Rosa", "Tom"]
LAST_NAMES = ["Adams", "Baker", "Clark", "Davis", "Evans", "Ford", "Green", "Hill", "King", "Smith"]
CITIES = ["Berlin", "Cairo", "Delhi", "Lima", "London", "Madrid", "Oslo", "Paris", "Rome", "Tokyo"]


@dataclass
class Task:
    """The first `held_out` rows are for the test, and as many of the last for choosing settings."""

    rows: list[Row]
    score: Callable[[str, str], float]
    new_tokens: int
    held_out: int = 128

    def split(self, name: str) -> list[Row]:
        count = self.held_out
        cuts = {"test": (0, count), "train": (count, -count), "validation": (-count, None)}
        return self.rows[slice(*cuts[name])]

    def reward(self, completions: list[list[Row]], answer: list[str], **_: object) -> list[float]:
        replies = [completion[0]["content"].strip() for completion in completions]
        return list(map(self.score, replies, answer))


def row(question: str, answer: str) -> Row:
    prompt = [{"role": "system", "content": "Help."}, {"role": "user", "content": question}]
    return {"prompt": prompt, "answer": answer}


def shuffled(rows: list[Row]) -> list[Row]:
    return random.Random(0).sample(rows, len(rows))


def similarity(text: str, answer: str) -> float:
    return difflib.SequenceMatcher(None, text, answer, autojunk=False).ratio()


def dates() -> Task:
    """Rewrite a date."""
    days = [(y, m, d) for y in range(1950, 2031) for m in range(1, 13) for d in range(1, 29)]
    rows = [
        row(f"Write {calendar.month_name[m]} {d}, {y} as YYYY-MM-DD.", f"{y}-{m:02}-{d:02}")
        for y, m, d in random.Random(0).sample(days, 8128)
    ]
    return Task(rows, similarity, 14)


def sentiment(sst2: Path) -> Task:
    """Label a review. The reward is 1 for the right label, less up to a half for a long reply."""
    lines = (sst2 / "sst2.train.txt").read_text(encoding="utf-8").splitlines()
    labels = ("negative", "positive")
    rows = [
        row(f'Is this review positive or negative? "{line[2:]}"', labels[int(line[0])])
        for line in lines
        if 30 < len(line) < 70
    ]

    def score(text: str, answer: str) -> float:
        is_right = re.findall("positive|negative", text.lower())[:1] == [answer]
        return is_right - min(len(text), 50) / 100

    return Task(rows, score, 10, held_out=256)


def names() -> Task:
    """Rewrite a name for a list of references."""
    rows = [
        row(f"Write {a} {b} {last} as Surname, Initials.", f"{last}, {a[0]}. {b[0]}.")
        for a in FIRST_NAMES
        for b in FIRST_NAMES
        for last in LAST_NAMES
    ]
    return Task(shuffled(rows), similarity, 12)


def cities() -> Task:
    """Find a fact. The reward is 1 if the first city is right, less up to a half for length."""
    people = [(name, city) for name in FIRST_NAMES for city in CITIES]
    rows = [
        row(f"{a} is in {first} and {b} is in {second}. Where is {asked}?", answer)
        for a, first in people
        for b, second in people
        if a != b and first != second
        for asked, answer in ((a, first), (b, second))
    ]

    def score(text: str, answer: str) -> float:
        return (re.findall("|".join(CITIES), text)[:1] == [answer]) - min(len(text), 50) / 100

    return Task(shuffled(rows), score, 10)


def counting() -> Task:
    """Count. A right reply has 54 tokens or more if each digit is a token."""
    rows = [
        row(
            f"Count from {first} to {first + more}, with commas and no words.",
            ", ".join(map(str, range(first, first + more + 1))),
        )
        for first in range(10, 300)
        for more in range(13, 17)
    ]
    return Task(shuffled(rows), similarity, 96)


# The defaults may be chosen on `names` and `cities`, and on no other task.
GENERATED = {task.__name__: task for task in (dates, names, cities, counting)}
