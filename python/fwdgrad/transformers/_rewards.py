"""Reward functions in the form that TRL's GRPOTrainer takes them."""

import asyncio
import copy
import functools
import inspect
import itertools
import math
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
import transformers

Example: TypeAlias = dict[str, Any]
"""A row of the data. Its `prompt` is a string, or a list of chat messages."""
RewardFunction: TypeAlias = str | transformers.PreTrainedModel | Callable[..., Any]
"""A function, or a model with one output for a whole text, or the name of such a model."""


@dataclass
class Reply:
    """What the model wrote for one example."""

    example: Example
    ids: list[int]
    text: str
    is_clipped: bool

    @property
    def completion(self) -> str | list[dict[str, str]]:
        """The text, in the form of the prompt."""
        is_chat = not isinstance(self.example["prompt"], str)
        return [{"role": "assistant", "content": self.text}] if is_chat else self.text


@dataclass
class Score:
    """All that processes exchange about one reply."""

    length: int
    is_clipped: bool
    parts: list[float] = field(default_factory=list)
    """A reward from each function. NaN stands for one that does not apply."""
    reward: float = math.nan
    """The weighted sum. It is NaN if no function applies, or if one failed."""
    failure: str = ""
    """The function that failed, and how."""


class _RewardModel:
    def __init__(self, model: Any, tokenizer: Any, device: torch.device) -> None:  # noqa: ANN401
        if isinstance(model, str):
            classifier = transformers.AutoModelForSequenceClassification
            model = classifier.from_pretrained(model, num_labels=1)
        self.__name__ = model.name_or_path.split("/")[-1] or type(model).__name__
        self._tokenizer = tokenizer or transformers.AutoTokenizer.from_pretrained(
            model.name_or_path
        )
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        # The model reads its output at the last token that is not this one.
        model.config.get_text_config().pad_token_id = self._tokenizer.pad_token_id
        self._model = model.to(device).eval()

    @torch.no_grad()
    def __call__(self, prompts: list[Any], completions: list[Any], **_: object) -> torch.Tensor:
        texts: Any = [prompt + reply for prompt, reply in zip(prompts, completions, strict=True)]
        if not isinstance(texts[0], str):
            texts = self._tokenizer.apply_chat_template(texts, tokenize=False)
        inputs = self._tokenizer(
            texts, return_tensors="pt", padding=True, padding_side="right", add_special_tokens=False
        )
        logits: torch.Tensor = self._model(**inputs.to(self._model.device)).logits
        return logits[:, 0]


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop serves all calls, since an asynchronous client is tied to the loop of its first."""
    return asyncio.new_event_loop()


def _name_of(function: Any) -> str:  # noqa: ANN401
    inner = getattr(function, "func", function)  # That of a functools.partial.
    return str(getattr(inner, "__name__", type(inner).__name__))


class Rewards:
    """The weighted sum of some reward functions. A failure costs only the replies that cause it."""

    def __init__(
        self,
        functions: RewardFunction | Sequence[RewardFunction],
        device: torch.device,
        weights: Sequence[float] | None = None,
        tokenizers: Any = None,  # noqa: ANN401
    ) -> None:
        listed = list(functions) if isinstance(functions, list | tuple) else [functions]
        if not listed or not all(callable(each) or isinstance(each, str) for each in listed):
            raise TypeError(f"a reward must be a function or a list of them, but is {functions!r}")
        self._weights = [1.0] * len(listed) if weights is None else list(weights)
        if not isinstance(tokenizers, list):
            tokenizers = [tokenizers] * len(listed)
        for name, given in (("weights", self._weights), ("processing_classes", tokenizers)):
            if len(given) != len(listed):
                raise ValueError(
                    f"reward_{name} has {len(given)} entries, for {len(listed)} reward functions"
                )
        self._functions: list[Any] = [
            _RewardModel(each, tokenizer, device)
            if isinstance(each, str | transformers.PreTrainedModel)
            else each
            for each, tokenizer in zip(listed, tokenizers, strict=True)
        ]
        names = [_name_of(function) for function in self._functions]
        self.names = [
            f"{name}_{place}" if names.count(name) > 1 else name for place, name in enumerate(names)
        ]
        self.metrics: dict[str, list[float]] = defaultdict(list)
        """What the functions passed to `log_metric` in the latest call."""
        self.columns: dict[str, list[object]] = defaultdict(list)
        """The same for `log_extra`, which takes a value for each reply."""

    def __call__(self, replies: list[Reply], state: transformers.TrainerState) -> list[Score]:
        self.metrics.clear()
        self.columns.clear()
        scores = [Score(len(reply.ids), reply.is_clipped) for reply in replies]
        for name, function in zip(self.names, self._functions, strict=True):
            outcomes = self._outcomes(function, replies, state)
            for score, outcome in zip(scores, outcomes, strict=True):
                if isinstance(outcome, str):
                    score.failure, outcome = f"the reward function {name} {outcome}", math.nan
                score.parts.append(outcome)
        for score in scores:
            pairs = zip(self._weights, score.parts, strict=True)
            terms = [weight * part for weight, part in pairs if not math.isnan(part)]
            # A sum without the failed function would reward the replies that make a penalty fail.
            if terms and not score.failure:
                score.reward = math.fsum(terms)
        return scores

    def _outcomes(
        self, function: Callable[..., Any], replies: list[Reply], state: transformers.TrainerState
    ) -> list[float | str]:
        """Returns each reply's reward, or what went wrong.

        After an error, each reply is tried alone. Those that pass are then scored together, since
        a reward may compare them.
        """
        whole = self._try(function, replies, state)
        if isinstance(whole, list):
            return whole
        alone = [self._try(function, [reply], state) for reply in replies]
        sound = [
            reply for reply, each in zip(replies, alone, strict=True) if isinstance(each, list)
        ]
        together = self._try(function, sound, state) if sound else []
        rest = itertools.repeat(together) if isinstance(together, str) else iter(together)
        return [each if isinstance(each, str) else next(rest) for each in alone]

    def _try(
        self, function: Callable[..., Any], replies: list[Reply], state: transformers.TrainerState
    ) -> list[float | str] | str:
        try:
            values = self._call(function, replies, state)
        except (Exception, SystemExit) as error:  # A reward may run code that calls exit().
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f" ({frame.filename}, line {frame.lineno})" * (frame.filename != __file__)
            return f"failed with {type(error).__name__}: {error}{place}"
        return [f"returned {value}" if math.isinf(value) else value for value in values]

    def _call(
        self, function: Callable[..., Any], replies: list[Reply], state: transformers.TrainerState
    ) -> list[float]:
        # A prompt's members share its row, which a function may change.
        rows = [copy.deepcopy(reply.example) for reply in replies]
        keys = {key for row in rows for key in row} - {"prompt", "completion"}
        keywords = {key: [row.get(key) for row in rows] for key in keys} | {
            "prompts": [row["prompt"] for row in rows],
            "completions": [reply.completion for reply in replies],
            "completion_ids": [list(reply.ids) for reply in replies],
            "trainer_state": state,
            "log_metric": lambda name, value: self.metrics[name].append(float(value)),
            "log_extra": lambda column, values: self.columns[column].extend(values),
        }
        values = function(**keywords)
        if inspect.isawaitable(values):
            # A notebook's thread already runs a loop, and cannot run a second.
            with ThreadPoolExecutor(1) as thread:
                values = thread.submit(_event_loop().run_until_complete, values).result()
        if not hasattr(values, "__len__") or len(values) != len(replies):
            raise TypeError(f"it must return a list with a number for each reply, not {values!r}")
        return [math.nan if value is None else float(value) for value in values]
