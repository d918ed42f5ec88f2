"""Joint Descent for what does not enter the loss, above all the learning rate."""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict, Unpack

import torch

from fwdgrad import _native
from fwdgrad._closures import Loss, as_objective
from fwdgrad._docs import lists_keywords
from fwdgrad._native import Evaluations, Hyperparameters, LookAheadStep, Objective
from fwdgrad.optim._joint import GradientFeed, Training


class _LookAheadOptions(TypedDict, total=False):
    budget: float
    validation_cost: float
    look_ahead_steps: int
    min_learning_rate: float
    max_learning_rate: float
    spread: float
    coarse_rounds: int
    coarse_radius: float
    fine_rounds: int
    fine_radius: float
    back_off: float | None
    train_probability: float
    radius: float
    bias: float | None
    seed: int


@lists_keywords(_native.LookAheadOptions)
class LookAheadTuner:
    """Trains a module with your optimiser, and meanwhile tunes its rate and any `others`.

        tuner = fwdgrad.optim.LookAheadTuner(model, adam, budget=4000)
        while not tuner.finished:
            tuner.step(draw_training_batch, draw_validation_batch)

    It starts from the rate of the optimiser's first group. The other groups keep their ratio to
    that, and no scheduler may set them. A rejected candidate leaves no trace in the weights, the
    buffers that change in place, the optimiser, an estimator in `feed` or the global generator.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        others: Hyperparameters | None = None,
        *,
        feed: GradientFeed = None,
        **options: Unpack[_LookAheadOptions],
    ) -> None:
        self._module = module
        self._training = Training(feed, optimizer)
        self._native = _native.LookAheadTuner(
            _native.HeldTensors(list(module.parameters()), list(module.buffers())),
            self._training.trainer(),
            Hyperparameters([]) if others is None else others,
            _native.LookAheadOptions(**options),
            self._training.feed(),
        )

    def step(
        self, training: Callable[[int], Loss], validation: Callable[[int], Loss]
    ) -> LookAheadStep:
        """Takes one iteration. Each function draws a batch, and returns its loss as a closure.

        Their argument is a new seed for each batch: draw from it for a run that resumes exactly.
        The validation loss must not be negative, and is evaluated in `eval()` mode.
        """
        return self._training.call(
            self._native.step,
            lambda seed: as_objective(training(seed)),
            lambda seed: self._in_eval_mode(as_objective(validation(seed))),
        )

    @property
    def finished(self) -> bool:
        """Whether the budget has no room for another step."""
        return self._native.finished

    @property
    def cost(self) -> float:
        """How much of the budget it has spent."""
        return self._native.cost

    @property
    def learning_rate(self) -> float:
        """The present rate of the optimiser's first group."""
        return self._native.learning_rate

    @property
    def iterations(self) -> int:
        """The number of iterations taken."""
        return self._native.iterations

    @property
    def evaluations(self) -> Evaluations:
        """How often it has called the losses."""
        return self._native.evaluations

    def state_dict(self) -> dict[str, Any]:
        """Returns the counts, the hyperparameters, the optimiser and any estimator."""
        return self._native.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes from a `state_dict`. One for other shapes, names or classes changes nothing."""
        self._native.load_state_dict(dict(state))

    def __repr__(self) -> str:
        return f"<LookAheadTuner at cost={self.cost:g}, learning_rate={self.learning_rate:g}>"

    def _in_eval_mode(self, objective: Objective) -> Objective:
        def evaluate() -> torch.Tensor:
            # Setting a module's mode sets its children's, and parents are listed first.
            modes = [(part, part.training) for part in self._module.modules()]
            try:
                self._module.eval()
                return objective()
            finally:
                for part, was_training in modes:
                    part.train(was_training)

        return Objective(evaluate)
