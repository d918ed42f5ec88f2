"""Replies to prompts and their rewards, with the rows shared among processes."""

import contextlib
import inspect
import math
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import transformers
from accelerate.utils import gather_object

from fwdgrad._candidates import Candidates
from fwdgrad._recipes import positions_of
from fwdgrad.transformers._decoding import Decoder
from fwdgrad.transformers._rewards import Example, Reply, Rewards, Score

MAX_COMPLETION_LENGTH = 512
REPLIES_AT_ONCE = 64
_BY_ROWS = "fwdgrad.Candidates.by_rows: "
_UNSUITED = (
    "ES cannot give each row of this model its own weights, as with mixtures of experts, "
    "state-space layers and DoRA"
)


def prompt_ids(tokenizer: Any, prompt: object, **template_keywords: object) -> list[int]:  # noqa: ANN401
    """Returns the tokens that a reply follows. Only chat messages take the chat template."""
    if isinstance(prompt, str):
        has_start = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)
        ids = tokenizer.encode(prompt, add_special_tokens=not has_start)
    else:
        keywords = {"add_generation_prompt": True} | template_keywords
        ids = tokenizer.apply_chat_template(checked_chat(prompt), return_dict=False, **keywords)
    if not ids:
        raise ValueError("the prompt is empty")
    return list(ids)


def checked_chat(messages: object) -> list[dict[str, Any]]:
    """Returns the messages, or raises. A template would write a missing content as nothing."""
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"expected a text or a list of chat messages, but found {messages!r:.60}")
    for message in messages:
        fields = message if isinstance(message, dict) else {}
        has_content = isinstance(fields.get("content"), str | list) or fields.get("tool_calls")
        if not (fields.get("role") and has_content):
            raise ValueError(f"a message needs a 'role' and a 'content', but is {message!r:.60}")
    return messages


@dataclass
class Rollouts:
    """Generates and scores. Every process passes the same examples, and gets all their scores."""

    model: Any
    tokenizer: Any
    rewards: Rewards
    max_completion_length: int = MAX_COMPLETION_LENGTH
    share_prompts: bool = True
    generation_keywords: dict[str, Any] = field(default_factory=dict)
    template_keywords: dict[str, Any] = field(default_factory=dict)
    process: int = 0
    processes: int = 1
    autocast: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    samples: list[str] = field(default_factory=list, init=False)
    """For the log: a line for the first reply to each prompt in the latest call."""
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list), init=False)
    """For the log: what the reward functions passed to `log_metric`, until it is cleared."""

    def __post_init__(self) -> None:
        forwards = (inspect.signature(part.forward) for part in self.model.modules())
        if not any("past_key_values" in forward.parameters for forward in forwards):
            raise ValueError(f"{_UNSUITED}: it takes no past_key_values")

    def __call__(
        self,
        examples: Sequence[Example],
        state: transformers.TrainerState,
        rows_at_once: int,
        candidates: Candidates | None = None,
    ) -> list[Score]:
        """Scores a reply to each example. Candidate i writes reply i, or else the plain model."""
        share = math.ceil(len(examples) / self.processes)
        own = range(len(examples))[self.process * share :][:share]
        scores: list[Score] = []
        self.samples = []
        for first in range(0, len(own), rows_at_once):
            rows = own[first : first + rows_at_once]
            replies = self._generate([examples[row] for row in rows], rows, candidates)
            scores += (latest := self.rewards(replies, state))
            self._record(replies, latest)
        return list(gather_object(scores)) if self.processes > 1 else scores

    def tokens_of(self, example: Example) -> list[int]:
        """Returns the prompt's tokens, or raises if the model cannot reply to it."""
        if "prompt" not in example:
            raise ValueError(f"there is no column 'prompt', but only {list(example)}")
        ids = prompt_ids(self.tokenizer, example["prompt"], **self.template_keywords)
        if len(ids) >= (positions := positions_of(self.model)):
            raise ValueError(
                f"the prompt has {len(ids):,} tokens, and the model takes {positions:,}"
            )
        return ids

    def _end_tokens(self) -> list[int]:
        settings = self.model.generation_config
        ends = self.generation_keywords.get("eos_token_id", settings.eos_token_id)
        listed = [*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id]
        return [token for token in dict.fromkeys(listed) if token is not None]

    def _generate(
        self, examples: list[Example], members: range, candidates: Candidates | None
    ) -> list[Reply]:
        # A prompt near the model's last position gets a shorter reply, and so a batch of its own.
        distinct = {id(example): example for example in examples}
        prompts = {key: self.tokens_of(example) for key, example in distinct.items()}
        batches: dict[int, list[int]] = defaultdict(list)
        for row, example in enumerate(examples):
            room = positions_of(self.model) - len(prompts[id(example)])
            batches[int(min(room, self.max_completion_length))].append(row)
        ends, written = self._end_tokens(), dict[int, list[int]]()
        decode = Decoder(self.model, ends, self.generation_keywords)
        for most_tokens, rows in batches.items():
            noise = partial(self._noise, candidates, [members[row] for row in rows])
            shares = self.share_prompts and candidates is not None
            with self.autocast():
                own = [prompts[id(examples[row])] for row in rows]
                written.update(
                    zip(rows, decode(own, most_tokens, noise, share_prompts=shares), strict=True)
                )
        replies = [written[row] for row in range(len(examples))]
        texts = self.tokenizer.batch_decode(replies, skip_special_tokens=True)
        return [
            Reply(example, tokens, text, is_clipped=tokens[-1] not in ends)
            for example, tokens, text in zip(examples, replies, texts, strict=True)
        ]

    @contextlib.contextmanager
    def _noise(
        self, candidates: Candidates | None, members: list[int], rows: list[int]
    ) -> Iterator[None]:
        live = [members[row] for row in rows]
        try:
            with candidates.by_rows(live) if candidates else contextlib.nullcontext():
                yield
        except ValueError as error:
            if (reason := str(error).removeprefix(_BY_ROWS)) == str(error):
                raise
            raise ValueError(
                f"{_UNSUITED}: {reason.partition('. Freeze it')[0].rstrip('.')}"
            ) from None

    def _record(self, replies: list[Reply], scores: list[Score]) -> None:
        for name, values in self.rewards.metrics.items():
            self.metrics[name] += values
        columns = {k: v for k, v in self.rewards.columns.items() if len(v) == len(replies)}
        for row, (reply, score) in enumerate(zip(replies, scores, strict=True)):
            if row == 0 or reply.example is not replies[row - 1].example:
                prompt = reply.example["prompt"]
                asked = prompt if isinstance(prompt, str) else str(prompt[-1].get("content"))
                self.samples.append(
                    f"{textwrap.shorten(asked, 100)!r} -> {reply.text!r:.300}, "
                    f"reward {score.reward:.3g}"
                    + "".join(f", {name} {values[row]}" for name, values in columns.items())
                )


def rewards_of(scores: Sequence[Score]) -> torch.Tensor:
    """Returns each reply's reward, in float64."""
    return torch.tensor([score.reward for score in scores], dtype=torch.float64)


def mean_of_known(values: Iterable[float]) -> float:
    """Leaves out each NaN, and returns NaN if nothing is left."""
    return statistics.fmean([value for value in values if not math.isnan(value)] or [math.nan])


def held_out_summary(
    scores: Sequence[Score], names: Sequence[str], say: Callable[[str], None]
) -> dict[str, float]:
    """Returns the `summary` and a loss, and says why any reply has no reward."""
    if failure := next((score.failure for score in scores if score.failure), ""):
        say(f"The held-out reward leaves out some replies: {failure}")
    metrics = summary(scores, names)
    return metrics | {"loss": -metrics["reward"]}


def summary(scores: Sequence[Score], names: Sequence[str]) -> dict[str, float]:
    """Returns means for the log, under TRL's names. A reply with no reward is left out of one."""
    rewards = rewards_of(scores)
    parts = torch.tensor([score.parts for score in scores], dtype=torch.float64).nanmean(0)
    return {
        "reward": rewards.nanmean().item(),
        "reward_std": (rewards - rewards.nanmean()).square().nanmean().sqrt().item(),
        "frac_unscored": rewards.isnan().double().mean().item(),
        **{f"rewards/{name}/mean": mean for name, mean in zip(names, parts.tolist(), strict=True)},
        "completions/mean_length": sum(score.length for score in scores) / len(scores),
        "completions/clipped_ratio": sum(score.is_clipped for score in scores) / len(scores),
    }
