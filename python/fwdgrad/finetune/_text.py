"""A text file as batches of tokens, with its end held out for validation."""

import hashlib
import random
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from fwdgrad.finetune._settings import Refusal, Settings

NO_TARGET = -100
_VALIDATION_TOKENS = 1024
# A tokenizer takes hundreds of bytes for each character that it is given at once.
_PIECE_CHARACTERS = 100_000


class Batch(NamedTuple):
    """Tokens, and the successor of each or `NO_TARGET`. Both are `[sequences, tokens]`."""

    inputs: torch.Tensor
    targets: torch.Tensor

    def count_targets(self) -> int:
        return int(self.targets.ne(NO_TARGET).sum())

    def to(self, device: torch.device) -> "Batch":
        return Batch(self.inputs.to(device), self.targets.to(device))


def read_text(path: str) -> str:
    """Returns the file's text, the same whatever its line ends and any byte order mark."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise Refusal(f"{path} is not UTF-8: {error.reason}. Save it as UTF-8.") from None
    if "\0" in text:
        raise Refusal(f"{path} is not UTF-8 text: it has zero bytes, as UTF-16 does.")
    return text


def _start_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns what the tokenizer puts before any text."""
    encoded = tokenizer("a word", return_special_tokens_mask=True)
    return list(encoded["input_ids"][: encoded["special_tokens_mask"].index(0)])


class Batches:
    """Windows of the text, each of `context` inputs."""

    def __init__(self, text: str, tokenizer: PreTrainedTokenizerBase, settings: Settings) -> None:
        self.digest = hashlib.sha256(text.encode()).hexdigest()
        self._settings = settings
        pieces = [
            tokenizer.encode(text[first : first + _PIECE_CHARACTERS], add_special_tokens=False)
            for first in range(0, len(text), _PIECE_CHARACTERS)
        ]
        tokens = torch.tensor([token for piece in pieces for token in piece], dtype=torch.long)
        start = _start_tokens(tokenizer) if settings.start_token else []
        self._start = torch.tensor(start[: settings.context], dtype=torch.long)
        self.longest = settings.context
        length = settings.context + 1 - len(self._start)
        if len(tokens) < 10 * length:
            raise Refusal(
                f"{settings.text} is too short: it has {len(tokens):,} tokens, and a context of "
                f"{settings.context} needs {10 * length:,}, since a tenth is held out."
            )
        self.largest_token = max([int(tokens.max()), *start])
        cut = len(tokens) - len(tokens) // 10
        self._training = tokens[:cut].unfold(0, length, 1)
        held_out = tokens[cut:].unfold(0, length, max(length - 1, 1))
        count = min(len(held_out), max(_VALIDATION_TOKENS // settings.context, settings.batch_size))
        evenly_spaced = torch.arange(count) * len(held_out) // count
        self.validation = [
            self._batch(windows) for windows in held_out[evenly_spaced].split(settings.batch_size)
        ]

    def training(self, step: int) -> Batch:
        """Returns a step's batch, which depends only on its number and the seed."""
        draw = random.Random(f"{self._settings.seed} {step}")
        chosen = draw.choices(range(len(self._training)), k=self._settings.batch_size)
        return self._batch(self._training[chosen])

    def _batch(self, windows: torch.Tensor) -> Batch:
        tokens = torch.cat([self._start.expand(len(windows), -1), windows], 1)
        return Batch(tokens[:, :-1], tokens[:, 1:])
