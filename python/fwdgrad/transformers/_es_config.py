"""The settings of `ESTrainer`."""

import math
from dataclasses import dataclass
from typing import Any

import transformers

from fwdgrad._recipes import REWARDS
from fwdgrad.transformers._decoding import FIXED_SETTINGS
from fwdgrad.transformers._evolution import (
    DIFFERING_PAIRS,
    FIRST_SIGMA,
    GENERATIONS,
    LEAST_RATE,
    SIGMA_RANGE,
)
from fwdgrad.transformers._rollouts import MAX_COMPLETION_LENGTH, REPLIES_AT_ONCE

_MOST_REPLIES = 65_536


@dataclass
class ESConfig(transformers.TrainingArguments):
    """Takes the place of TRL's `GRPOConfig`. It has all of `TrainingArguments`' settings.

    A member is the model with noise on its weights, and writes one reply. Members come in pairs,
    with opposite noise and the same prompt. `learning_rate` and `sigma` are shares of the size of
    a typical weight, so one value suits all models, with or without LoRA.
    """

    learning_rate: float = REWARDS.rate
    """That of the first step. Under the default schedule it falls as 1 / (1 + step / 15)."""
    lr_scheduler_type: transformers.SchedulerType | str = "constant_with_warmup"
    per_device_train_batch_size: int = REPLIES_AT_ONCE
    """Replies in one call of `generate`. A step has one such call for each process and each of
    the `gradient_accumulation_steps`."""
    per_device_eval_batch_size: int = REPLIES_AT_ONCE
    num_generations: int = GENERATIONS
    """Members that reply to each prompt. It must be even."""
    max_completion_length: int = MAX_COMPLETION_LENGTH
    reward_weights: list[float] | None = None
    sigma: float = FIRST_SIGMA
    """The size of the noise in the first step."""
    differing_pairs: float | None = DIFFERING_PAIRS
    """Sigma is steered so that this share of the pairs differ in reward. None keeps it fixed."""
    target_modules: list[str] | str | None = None
    """Ends of the names of the linear layers to train, or "all-linear". The default is the last
    layer of attention and of the feed-forward part, in the later half of the blocks."""
    share_prompts: bool = True
    """Runs each prompt once with no noise, for all its members. That is faster, and biased: it
    leaves out what the weights do to the prompt."""
    generation_kwargs: dict[str, Any] | None = None
    """For `generate`. Replies are greedy, with no penalty, unless these say otherwise."""
    chat_template_kwargs: dict[str, Any] | None = None
    model_init_kwargs: dict[str, Any] | None = None
    """For `from_pretrained`, if the model is given by name."""
    shuffle_dataset: bool = True
    log_completions: bool = True
    """Whether each entry of the log comes with sample replies."""
    num_completions_to_print: int = 2
    logging_steps: float = 10
    max_grad_norm: float = 0
    use_cache: bool = True
    """The Trainer writes this into the model's configuration, and so into the saved model."""

    @property
    def replies_in_a_step(self) -> int:
        """Those of all processes together."""
        calls = self.gradient_accumulation_steps * self.world_size
        return int(self.per_device_train_batch_size * calls)

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[no-untyped-call]
        if isinstance(self.target_modules, str):
            self.target_modules = [self.target_modules]
        least, most = SIGMA_RANGE
        replies, generations = self.replies_in_a_step, self.num_generations
        share = self.differing_pairs
        steered = share is not None
        rules = [
            ("num_generations", "even and positive", generations > 0 and generations % 2 == 0),
            (
                "replies_in_a_step",
                f"a multiple of num_generations, {generations}, up to {_MOST_REPLIES:,}. It is "
                "per_device_train_batch_size times gradient_accumulation_steps times the processes",
                0 < replies <= _MOST_REPLIES and replies % max(generations, 1) == 0,
            ),
            ("max_completion_length", "at least 1", (self.max_completion_length or 0) > 0),
            (
                "learning_rate",
                f"0, or at least {LEAST_RATE} and finite. It is a share of a typical weight, so "
                "a rate that suits GRPO would learn nothing. Leave it out",
                self.learning_rate == 0 or LEAST_RATE <= self.learning_rate < math.inf,
            ),
            (
                "sigma",
                f"from {least} to {most}" if steered else "positive and finite",
                least <= self.sigma <= most if steered else 0 < self.sigma < math.inf,
            ),
            ("differing_pairs", "between 0 and 1", share is None or 0 < share < 1),
            (
                "generation_kwargs",
                f"without {', '.join(FIXED_SETTINGS)}. A reply ends at an eos_token_id, or after "
                "max_completion_length tokens",
                FIXED_SETTINGS.keys().isdisjoint(self.generation_kwargs or {}),
            ),
        ]
        for name, rule, holds in rules:
            if not holds:
                raise ValueError(
                    f"fwdgrad.transformers.ESConfig: {name} is {getattr(self, name)}, but must be "
                    f"{rule}."
                )
