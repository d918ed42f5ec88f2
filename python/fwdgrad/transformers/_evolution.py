"""ES on rewards, with a member in each row of a batch (Sarkar et al. 2025, arXiv:2511.16652).

Each of S pairs has noise E of rank 1 on every trained matrix, and replies to one prompt at
W + sigma E and at W - sigma E. With z the sign of the difference between the two rewards,
scaled to a deviation of 1,

    W += rate * size * sum(z E) / S

where `size` is that of a typical weight. The sign lets a small gain, such as a shorter reply, count
beside the large and erratic ones of right answers. `LeanES` draws the noise and makes the update.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import torch
import transformers

import fwdgrad
from fwdgrad.transformers._base import SteppedEarly, name_patterns
from fwdgrad.transformers._rewards import Example
from fwdgrad.transformers._rollouts import Rollouts, rewards_of, summary
from fwdgrad.transformers._signs import Signs
from fwdgrad.transformers._targets import targets

GENERATIONS = 16
FIRST_SIGMA = 0.2
SIGMA_RANGE = (0.01, 0.5)
DIFFERING_PAIRS = 0.8
LEAST_RATE = 1e-3
_SIGMA_FACTOR = 1.1
# With fewer pairs than this, the rate is lowered so that a step is no longer than it is with these.
_PAIRS_AT_FULL_RATE = 32
_STEPS_BETWEEN_REPEATS = 10


class Evolution(SteppedEarly):
    """Moves a model towards higher rewards. Its one group's `share` turns a rate into its `lr`."""

    def __init__(
        self,
        rollouts: Rollouts,
        rate: float,
        *,
        replies: int,
        rows_at_once: int,
        say: Callable[[str], None],
        sigma: float = FIRST_SIGMA,
        differing_pairs: float | None = DIFFERING_PAIRS,
        target_modules: Sequence[str] | None = None,
        weight_decay: float = 0,
        seed: int = 0,
    ) -> None:
        self.moved, size = targets(rollouts.model, target_modules)
        pairs = replies // 2
        share = size / 2 * math.sqrt(min(pairs / _PAIRS_AT_FULL_RATE, 1))
        group = {"params": list(self.moved.items()), "share": share, "size": size}
        super().__init__(
            [group],
            rate * share,
            weight_decay=weight_decay,
            population=pairs,
            rank=1,
            probe=fwdgrad.Antithetic(sigma=sigma * size),
            rule=fwdgrad.StandardisedLosses(),
            seed=seed,
        )
        self.signs = Signs()
        self._rollouts, self._rows_at_once, self._say = rollouts, rows_at_once, say
        self._differing_pairs = differing_pairs
        say(f"ES trains {name_patterns(self.moved)}, with {replies} replies in a step.")

    def learn(
        self, examples: Sequence[Example], state: transformers.TrainerState
    ) -> dict[str, float]:
        """Takes a step, with the pairs spread evenly over `examples`. Returns figures to log."""
        candidates = self.ask()
        pairs = len(candidates) // 2
        prompt_of_row = (torch.arange(pairs) * len(examples) // pairs).repeat_interleave(2)

        def play(shift: int) -> list[Any]:
            rows = [examples[(i + shift) % len(examples)] for i in prompt_of_row.tolist()]
            return self._rollouts(rows, state, self._rows_at_once, candidates)

        scores = play(0)
        rewards = rewards_of(scores)
        gaps = rewards[::2] - rewards[1::2]
        self.signs.note_step(gaps, [score.failure for score in scores], self._say)
        size = self.param_groups[0]["size"]
        metrics = summary(scores, self._rollouts.rewards.names) | {"sigma": self.sigma / size}
        differing = metrics["differing_pairs"] = gaps.abs().sign()[gaps.isfinite()].mean().item()
        votes = gaps.nan_to_num().sign()
        if len(examples) > 1 and self.signs.steps % _STEPS_BETWEEN_REPEATS == 0:
            # The same members reply to other prompts, which shows whether their ranking is luck.
            again = rewards_of(play(1))
            other_gaps = again[::2] - again[1::2]
            metrics["agreement"] = self.signs.note_repeat(gaps, other_gaps, self._say)
            votes += other_gaps.nan_to_num().sign()
        if votes.any():
            self.tell(candidates, torch.stack([-votes, votes], 1).flatten())
        else:
            self._part.step += 1  # Nothing can be learned, but the next step needs new noise.
        if self._differing_pairs is not None and not math.isnan(differing):
            factor = _SIGMA_FACTOR if differing < self._differing_pairs else 1 / _SIGMA_FACTOR
            least, most = SIGMA_RANGE
            self.sigma = min(max(self.sigma * factor, least * size), most * size)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """Returns all that a run needs to resume."""
        return super().state_dict() | {"fwdgrad_signs": asdict(self.signs), "sigma": self.sigma}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes from a `state_dict`."""
        self._require(state_dict, "fwdgrad_signs", "sigma")
        super().load_state_dict(state_dict)
        self.signs, self.sigma = Signs(**state_dict["fwdgrad_signs"]), state_dict["sigma"]
