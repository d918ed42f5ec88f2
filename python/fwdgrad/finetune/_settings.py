"""What decides a run, and the error for anything that the user can put right."""

import textwrap
from dataclasses import dataclass


class Refusal(Exception):
    """Its message is one line, which names the cause."""


def one_line(error: BaseException) -> str:
    """Returns a library's message, or its start, without line breaks."""
    return textwrap.shorten(str(error), 400) or type(error).__name__


@dataclass(frozen=True)
class Settings:
    """A run can be resumed only with the same, but for the rate."""

    model: str
    text: str
    method: str = "head-bp"
    batch_size: int = 4
    context: int = 32
    lora: int = 0
    """The adapters' rank, or 0 to train the model's own weights."""
    dtype: str = "float32"
    lr: float | None = None
    """None stands for the method's default."""
    seed: int = 0
