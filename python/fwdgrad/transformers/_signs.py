"""Watches a run of ES on rewards for signs that it learns nothing, and says so."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

_PATIENCE = 10
_PAIRS_FOR_A_VERDICT = 100


@dataclass
class Signs:
    """A gap is the difference between a pair's two rewards, or NaN if either is missing."""

    steps: int = 0
    tied_steps: int = 0
    """Steps in a row in which no pair's rewards differed."""
    unscored_steps: int = 0
    """Steps in a row in which no pair had both its rewards."""
    has_failed: bool = False
    repeated_pairs: int = 0
    """Since the last verdict: the pairs that had a gap on both of two prompts."""
    agreeing_pairs: int = 0
    """Those of them whose better member was the same on both."""

    @property
    def must_stop(self) -> bool:
        """Whether rewards have been missing for so long that going on would only waste the rate."""
        return self.unscored_steps > 0 and self.unscored_steps % _PATIENCE == 0

    def note_step(
        self, gaps: torch.Tensor, failures: Sequence[str], say: Callable[[str], None]
    ) -> None:
        """`failures` has what went wrong for each reply, if anything did."""
        failure = next(filter(None, failures), "")
        if self.steps == 0 and all(failures):
            # No work can be lost yet, and a mistake in the function is the likely cause.
            raise ValueError(f"no reply of the first step has a reward: {failure}")
        if failure and not self.has_failed:
            say(f"A reply is left out with its pair, as will be any others: {failure}")
        self.has_failed |= bool(failure)
        self.steps += 1
        scored = gaps[gaps.isfinite()]
        self.unscored_steps = 0 if len(scored) else self.unscored_steps + 1
        self.tied_steps = self.tied_steps + 1 if len(scored) and not scored.any() else 0
        if self.must_stop:
            say(
                f"Training stops, since no pair of replies has had rewards for "
                f"{self.unscored_steps} steps: {failure or 'they were None or NaN'}"
            )
        if self.tied_steps % (10 * _PATIENCE) == _PATIENCE:
            say(
                f"Nothing is being learned: the rewards of every pair have tied for "
                f"{self.tied_steps} steps. Unless the task is solved, give partial credit, or "
                "start from easier prompts."
            )

    def note_repeat(
        self, gaps: torch.Tensor, other_gaps: torch.Tensor, say: Callable[[str], None]
    ) -> float:
        """Takes the same pairs' gaps on two prompts. Returns the correlation of their signs."""
        products = (gaps * other_gaps).nan_to_num()
        repeated, agreeing = int(products.ne(0).sum()), int(products.gt(0).sum())
        self.repeated_pairs += repeated
        self.agreeing_pairs += agreeing
        if self.repeated_pairs >= _PAIRS_FOR_A_VERDICT:
            # Under chance, the count has a mean of n / 2 and a deviation of sqrt(n) / 2.
            if 2 * self.agreeing_pairs - self.repeated_pairs < math.sqrt(self.repeated_pairs):
                say(
                    "Nothing may be being learned: the better member of a pair was also the "
                    f"better on another prompt in {self.agreeing_pairs} of {self.repeated_pairs} "
                    "pairs, as by chance. Check the held-out reward, and try a larger batch or a "
                    "less noisy reward."
                )
            self.repeated_pairs = self.agreeing_pairs = 0
        return 2 * agreeing / repeated - 1 if repeated else math.nan
