"""The command's run under --reward."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from fwdgrad.finetune._data import Split, read_rows
from fwdgrad.finetune._output import say
from fwdgrad.finetune._settings import Refusal, Settings, one_line
from fwdgrad.finetune._training import BaseStepper, BaseTraining
from fwdgrad.transformers._evolution import GENERATIONS, Evolution
from fwdgrad.transformers._rewards import Example, Rewards
from fwdgrad.transformers._rollouts import REPLIES_AT_ONCE, Rollouts, held_out_summary


def _load_reward(reference: str, device: torch.device) -> Rewards:
    """`reference` is FILE.py:NAME, for a function or a list of functions."""
    file, _, name = reference.rpartition(":")
    spec = importlib.util.spec_from_file_location("fwdgrad_reward", file)
    if spec is None or spec.loader is None or not name:
        raise Refusal(f"--reward must be FILE.py:NAME, but is {reference}.")
    # As for a script, the file may import its neighbours.
    sys.path.append(str(Path(file).parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        if not hasattr(module, name):
            raise NameError(f"the file defines no {name}")
        return Rewards(getattr(module, name), device)
    except Exception as error:
        reason = f"{type(error).__name__}: {one_line(error)}"
        raise Refusal(f"cannot load --reward {reference}: {reason}") from None


class RewardTraining(BaseTraining):
    """Takes `ESTrainer`'s steps, with its defaults. The loss is minus the reward."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        rows, rewards = read_rows(settings.data), _load_reward(settings.reward, device)
        super().__init__(settings, device)
        self._rollouts = Rollouts(
            self.model, self._tokenizer, rewards, settings.max_completion_length
        )
        self._split = Split(rows, self._checked, settings)
        self.digests["data"] = self._split.digest
        rate = settings.lr or settings.recipe.rate
        self._evolution = Evolution(
            self._rollouts,
            rate,
            replies=settings.batch_size,
            rows_at_once=REPLIES_AT_ONCE,
            say=say,
            seed=settings.seed,
        )
        self.stepper = BaseStepper(settings.recipe, rate, self._evolution, self._evolution.moved)
        self.model.get_input_embeddings().register_forward_hook(self._count_pass)

    @property
    def must_stop(self) -> bool:
        """Whether the rewards have failed for many steps in a row."""
        return self._evolution.signs.must_stop

    def step(self) -> float:
        """Takes the next step, and returns minus its mean reward."""
        examples = self._split.draw(self.stepper.steps, self.settings.batch_size // GENERATIONS)
        with self.stepper.stepping():
            return -self._evolution.learn(examples, self._state())["reward"]

    def validation_loss(self) -> float:
        """Returns minus the mean reward of replies to the held-out prompts, and shows one."""
        passes = self.stepper.passes
        scores = self._rollouts(self._split.validation, self._state(), REPLIES_AT_ONCE)
        self.stepper.passes = passes
        say("  " + self._rollouts.samples[0])
        return held_out_summary(scores, self._rollouts.rewards.names, say)["loss"]

    def _checked(self, row: dict[str, Any]) -> list[Example]:
        self._refuse_unknown_token(max(self._rollouts.tokens_of(row)))
        return [row]

    def _count_pass(self, *_: object) -> None:
        self.stepper.passes += 1

    def _state(self) -> transformers.TrainerState:
        self._rollouts.metrics.clear()  # The command logs none of a reward function's own.
        return transformers.TrainerState(global_step=self.stepper.steps, max_steps=self.last_step)
