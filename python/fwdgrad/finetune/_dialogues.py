"""Chat messages, or prompts and completions, as batches with a loss on the replies alone."""

import os
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from fwdgrad.finetune._data import Rows, Split
from fwdgrad.finetune._settings import Settings
from fwdgrad.finetune._text import NO_TARGET, Batch
from fwdgrad.transformers._rollouts import checked_chat, prompt_ids


class Dialogues:
    """Each reply is a sequence of its own, after all that comes before it in its row.

    So the reply follows the very tokens that it would in use, also under a template that rewrites
    earlier turns.
    """

    def __init__(self, rows: Rows, tokenizer: Any, settings: Settings, positions: float) -> None:  # noqa: ANN401
        self._tokenizer, self._positions, self._size = tokenizer, positions, settings.batch_size
        self._split = Split(rows, self._sequences, settings)
        self.digest = self._split.digest
        held_out = self._split.validation
        self.validation = [
            _padded(held_out[first : first + self._size])
            for first in range(0, len(held_out), self._size)
        ]
        sequences = self._split.training + held_out
        self.largest_token = max(int(torch.cat(each).max()) for each in sequences)
        self.longest = max(len(each.inputs) for each in sequences)

    def training(self, step: int) -> Batch:
        """Returns a step's batch, which depends only on its number and the seed."""
        return _padded(self._split.draw(step, self._size))

    def _sequences(self, row: dict[str, Any]) -> list[Batch]:
        prompt, completion = row.get("prompt"), row.get("completion")
        if row.get("messages") is not None:
            return self._replies([], checked_chat(row["messages"]))
        if "prompt" not in row or "completion" not in row:
            raise ValueError(
                "with no --reward, a row needs 'messages', or 'prompt' and 'completion', but it "
                f"has {list(row)}"
            )
        if isinstance(prompt, list) and isinstance(completion, list):
            return self._replies(checked_chat(prompt), checked_chat(completion))
        if not (isinstance(prompt, str) and isinstance(completion, str) and completion):
            raise ValueError(
                "'prompt' and 'completion' must both be texts that are not empty, or both lists "
                f"of messages, but are {prompt!r:.60} and {completion!r:.60}"
            )
        whole, end = prompt_ids(self._tokenizer, prompt + completion), self._tokenizer.eos_token_id
        # Without the end token, the model would never learn to stop.
        return [self._sequence(prompt, whole if end in (None, whole[-1]) else [*whole, end])]

    def _replies(self, before: list[dict[str, Any]], turns: list[dict[str, Any]]) -> list[Batch]:
        messages = before + turns
        places = [
            place
            for place in range(max(len(before), 1), len(messages))
            if messages[place]["role"] == "assistant"
        ]
        if not places:
            raise ValueError("no message with the role 'assistant' follows another message")
        return [
            self._sequence(
                messages[:place],
                prompt_ids(self._tokenizer, messages[: place + 1], add_generation_prompt=False),
            )
            for place in places
        ]

    def _sequence(self, prompt: object, whole: list[int]) -> Batch:
        # A token may span the end of the prompt and the start of the reply, and counts as reply.
        start = len(os.path.commonprefix([prompt_ids(self._tokenizer, prompt), whole]))
        if max(start, 1) >= len(whole):
            raise ValueError("the reply has no tokens")
        if len(whole) - 1 > self._positions:
            raise ValueError(
                f"it has {len(whole):,} tokens, and the model takes {self._positions:,}"
            )
        tokens = torch.tensor(whole)
        return Batch(
            tokens[:-1], tokens.masked_fill(torch.arange(len(whole)) < start, NO_TARGET)[1:]
        )


def _padded(sequences: list[Batch]) -> Batch:
    """The padding comes last, so no real token attends to it."""
    inputs, targets = map(list, zip(*sequences, strict=True))
    return Batch(pad_sequence(inputs, True), pad_sequence(targets, True, NO_TARGET))
