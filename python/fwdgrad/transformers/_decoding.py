"""Replies to a batch of prompts by `generate`, with no work that a reply does not need."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

Noise = Callable[[list[int]], contextlib.AbstractContextManager[None]]
"""Given the rows that the batch still has, it returns the context in which they run."""

# Once this share of a batch's replies has ended, the others go on in a smaller batch.
_ENDED_SHARE = 0.25
# Under these settings, two calls of `generate` give what one would. Others, such as
# `min_new_tokens`, count from the start of each call, or end a reply without its end token.
_MEMORYLESS_SETTINGS = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "use_cache"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("output_attentions", "output_hidden_states", "transformers_version", "_from_model_config"),
}
FIXED_SETTINGS: dict[str, object] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "max_length": None,
    "max_new_tokens": None,
    "stop_strings": None,
    "cache_implementation": None,
    "return_dict_in_generate": True,
}
"""Settings of `generate` that a user may not change, and that override the model's own."""


class _PauseForEnded(transformers.StoppingCriteria):
    def __init__(self, ends: torch.Tensor) -> None:
        self._ends = ends

    def __call__(self, input_ids: torch.Tensor, *_: object, **__: object) -> Any:  # noqa: ANN401
        # A reply that has ended is padded with an end token.
        ended = torch.isin(input_ids[:, -1], self._ends)
        return torch.full_like(ended, int(ended.sum()) >= _ENDED_SHARE * len(ended))


@dataclass
class Decoder:
    """Writes greedy replies with no penalty, unless the `keywords` for `generate` say otherwise."""

    model: Any
    ends: list[int]
    """The tokens that end a reply."""
    keywords: dict[str, Any]

    @torch.no_grad()
    def __call__(
        self,
        prompt_by_row: Sequence[list[int]],
        most_tokens: int,
        noise: Noise,
        *,
        share_prompts: bool,
    ) -> list[list[int]]:
        """Returns each row's reply, with its end token if it has one."""
        places: dict[tuple[int, ...], int] = {}
        prompt_of_row = [places.setdefault(tuple(each), len(places)) for each in prompt_by_row]
        prompts = list(map(list, places))
        device, width = self.model.eval().device, max(map(len, prompts))
        # A penalty on repetition sees the padding, so that is a token which the prompt has anyway.
        ids = torch.tensor(
            [each[:1] * (width - len(each)) + each for each in prompts], device=device
        )
        mask = torch.tensor(
            [[0] * (width - len(each)) + [1] * len(each) for each in prompts], device=device
        )
        cache = None
        if share_prompts and width > 1:
            # The last token is left for the members, so that noise can change a reply's first.
            plain = self._generate(ids[:, :-1], mask[:, :-1], max_new_tokens=1, min_new_tokens=0)
            cache = plain.past_key_values
        limit = width + most_tokens
        ends = torch.tensor(self.ends, device=device)
        settings = self.model.generation_config.to_diff_dict().keys() | self.keywords.keys()
        may_pause = settings <= _MEMORYLESS_SETTINGS | FIXED_SETTINGS.keys()
        pauses = [_PauseForEnded(ends)] if may_pause else []

        replies: dict[int, list[int]] = {}
        rows, kept = list(range(len(prompt_of_row))), torch.tensor(prompt_of_row, device=device)
        while rows:
            more: dict[str, Any] = {"stopping_criteria": pauses} if pauses else {}
            if cache is not None:
                cache.reorder_cache(kept)
                more["past_key_values"] = cache
            ids = ids[kept]
            mask = torch.nn.functional.pad(mask[kept], (0, ids.size(1) - mask.size(1)), value=1)
            with noise(rows):
                output = self._generate(ids, mask, max_new_tokens=limit - ids.size(1), **more)
            ids, cache = output.sequences, output.past_key_values
            replies.update(zip(rows, ids[:, width:].tolist(), strict=True))
            may_go_on = bool(pauses) and ids.size(1) < limit
            kept = (~torch.isin(ids[:, -1], ends) & may_go_on).nonzero().flatten()
            rows = [rows[place] for place in kept.tolist()]
        return [self._up_to_the_end(replies[row]) for row in range(len(prompt_of_row))]

    def _generate(self, ids: torch.Tensor, mask: torch.Tensor, **more: object) -> Any:  # noqa: ANN401
        defaults = {"do_sample": False, "repetition_penalty": 1.0}
        defaults |= {"use_cache": True, "disable_compile": True}
        ends = {"eos_token_id": self.ends or None, "pad_token_id": self.ends[0] if self.ends else 0}
        keywords = defaults | self.keywords | FIXED_SETTINGS | ends | more
        return self.model.generate(input_ids=ids, attention_mask=mask, **keywords)

    def _up_to_the_end(self, tokens: list[int]) -> list[int]:
        return tokens[: next((i + 1 for i, token in enumerate(tokens) if token in self.ends), None)]
