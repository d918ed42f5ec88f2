"""What decides a run, and the error for anything that the user can put right."""

import textwrap
from dataclasses import dataclass

from fwdgrad._recipes import RECIPES, REWARDS, Recipe


class Refusal(Exception):
    """Its message is one line, which names the cause."""


def one_line(error: BaseException) -> str:
    """Returns a library's message, or its start, without line breaks."""
    return textwrap.shorten(str(error), 400) or type(error).__name__


@dataclass(frozen=True)
class Settings:
    """A run can be resumed only with the same, but for the rate."""

    model: str
    text: str = ""
    method: str = "head-bp"
    batch_size: int = 4
    context: int = 32
    lora: int = 0
    """The adapters' rank, or 0 to train the model's own weights."""
    dtype: str = "float32"
    lr: float | None = None
    """None stands for the method's default."""
    seed: int = 0
    data: str = ""
    """A run has either this or a text."""
    reward: str = ""
    max_completion_length: int = 0
    start_token: bool = True
    """Whether a text's sequences get the tokenizer's start token. In format 1 they did not."""

    @property
    def recipe(self) -> Recipe:
        """That of the method, or of ES if there is a reward."""
        return REWARDS if self.reward else RECIPES[self.method]

    @property
    def measure(self) -> tuple[str, int]:
        """What the user follows, and the sign that turns a loss into that."""
        return ("reward", -1) if self.reward else ("loss", 1)
