"""A text file as batches of tokens, with its end held out for validation."""

import hashlib
import random
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from fwdgrad.finetune._settings import Refusal, Settings

_VALIDATION_TOKENS = 1024
# A tokenizer takes hundreds of bytes for each character that it is given at once.
_PIECE_CHARACTERS = 100_000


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


class Batches:
    """A batch is `[sequences, context + 1]`, so that each input token has its successor."""

    def __init__(self, text: str, tokenizer: PreTrainedTokenizerBase, settings: Settings) -> None:
        self.digest = hashlib.sha256(text.encode()).hexdigest()
        self._settings = settings
        pieces = [
            tokenizer.encode(text[first : first + _PIECE_CHARACTERS], add_special_tokens=False)
            for first in range(0, len(text), _PIECE_CHARACTERS)
        ]
        tokens = torch.tensor([token for piece in pieces for token in piece], dtype=torch.long)
        length = settings.context + 1
        if len(tokens) < 10 * length:
            raise Refusal(
                f"{settings.text} is too short: it has {len(tokens):,} tokens, and a context of "
                f"{settings.context} needs {10 * length:,}, since a tenth is held out."
            )
        self.largest_token = int(tokens.max())
        cut = len(tokens) - len(tokens) // 10
        self._training = tokens[:cut].unfold(0, length, 1)
        held_out = tokens[cut:].unfold(0, length, settings.context)
        count = min(len(held_out), max(_VALIDATION_TOKENS // settings.context, settings.batch_size))
        evenly_spaced = torch.arange(count) * len(held_out) // count
        self.validation = held_out[evenly_spaced].split(settings.batch_size)

    def training(self, step: int) -> torch.Tensor:
        """Returns a step's batch, which depends only on its number and the seed."""
        draw = random.Random(f"{self._settings.seed} {step}")
        return self._training[draw.choices(range(len(self._training)), k=self._settings.batch_size)]
