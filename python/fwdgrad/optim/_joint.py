"""Gradientless Descent and Joint Descent, which compare values of the loss."""

from collections.abc import Callable
from typing import Literal, TypeAlias, TypedDict, TypeVar, Unpack

import torch

from fwdgrad import _native
from fwdgrad._closures import Loss, as_objective
from fwdgrad._docs import lists_keywords
from fwdgrad._estimator import Estimator
from fwdgrad._native import Evaluations, Hyperparameters, Objective
from fwdgrad._parameters import Parameters, tensors_of
from fwdgrad.optim._checked import Measuring
from fwdgrad.optim._gradient import Momentum

Tunables: TypeAlias = Hyperparameters | Parameters
"""What a search tunes."""
GradientFeed: TypeAlias = Estimator | Callable[[Objective], torch.Tensor] | None
"""Where a joint method's gradients come from. None is backprop, and an `Estimator` makes the run
forward-only. A function adds the objective's gradient to each `.grad`, and returns the loss."""

_Result = TypeVar("_Result")


class _SearchOptions(TypedDict, total=False):
    max_radius: float
    min_radius: float
    cache_loss: bool
    seed: int


class _FastOptions(TypedDict, total=False):
    radius: float
    condition_number: float
    cache_loss: bool
    seed: int


class _JointOptions(_SearchOptions, total=False):
    train_probability: float


class _AcceleratedOptions(TypedDict, total=False):
    strong_convexity: float
    smoothness: float
    variance_bound: Literal["safe", "tight"]
    variance_constant: float
    train_probability: float
    smoothing: float
    seed: int


def _tunables(tuned: Tunables) -> _native.Tunables:
    return _native.Tunables(tuned if isinstance(tuned, Hyperparameters) else tensors_of(tuned))


class Training:
    """The optimiser and the feed that a joint method trains with, as the library takes them."""

    def __init__(self, feed: GradientFeed, optimizer: torch.optim.Optimizer | None = None) -> None:
        if not (feed is None or isinstance(feed, Estimator) or callable(feed)):
            raise TypeError(f"fwdgrad: feed must be an Estimator or a function, but is {feed!r}.")
        self._source = feed
        self._optimizer = optimizer
        self._groups = 0 if optimizer is None else len(optimizer.param_groups)

    def feed(self) -> _native.GradientFeed:
        """Returns the feed."""
        source = self._source
        if source is None:
            return _native.GradientFeed()
        return _native.GradientFeed(source._native if isinstance(source, Estimator) else source)

    def trainer(self) -> _native.Trainer:
        """Returns the optimiser."""
        rebuilds_state = isinstance(self._optimizer, torch.optim.SGD | torch.optim.LBFGS | Momentum)
        return _native.Trainer(
            self._optimizer, isinstance(self._optimizer, Measuring), rebuilds_state
        )

    def call(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        """Calls the library, which may use both."""
        if self._optimizer is not None and len(self._optimizer.param_groups) != self._groups:
            raise ValueError("fwdgrad: no group can be added to a joint method's optimiser.")
        if isinstance(self._source, Estimator):
            return self._source._call(function, *arguments)
        return function(*arguments)


class ClosureOptimizer(Measuring):
    """The base of Gradientless Descent and Joint Descent. Its groups have no options."""

    _part: _native.ClosureOptimizer

    def __init__(self, part: _native.ClosureOptimizer, training: Training | None = None) -> None:
        super().__init__([{"params": tensors} for tensors in part.groups()], {})
        self._part = part
        self._training = training or Training(None)

    def step(self, closure: Loss | None = None) -> torch.Tensor:  # type: ignore[override]
        """Takes one iteration, and returns what `descend` does as a float64 scalar."""
        loss = self._training.call(self._part.descend, as_objective(closure))
        return torch.tensor(loss, dtype=torch.float64)

    def descend(self, loss: Loss) -> float:
        """Takes one iteration, and returns a loss that it measured, or inf if that was not finite.

        If the loss raises, no trial point is left in the variables.
        """
        return self.step(loss).item()

    @property
    def iterations(self) -> int:
        """The number of iterations taken."""
        return self._part.iterations

    @property
    def evaluations(self) -> Evaluations:
        """How often it has called the loss."""
        return self._part.evaluations


@lists_keywords(_native.GLDSearchOptions)
class GLDSearch(ClosureOptimizer):
    """Gradientless Descent: tries a random move at each of several radii, and keeps the best.

    It needs no knowledge of the curvature. Within an iteration the loss must depend only on
    `variables`. A step returns the loss at their new values.
    """

    def __init__(self, variables: Tunables, **options: Unpack[_SearchOptions]) -> None:
        super().__init__(
            _native.GLDSearch(_tunables(variables), _native.GLDSearchOptions(**options))
        )


@lists_keywords(_native.GLDFastOptions)
class GLDFast(ClosureOptimizer):
    """As `GLDSearch`, with fewer radii, for a loss whose condition number has a known bound."""

    def __init__(self, variables: Tunables, **options: Unpack[_FastOptions]) -> None:
        super().__init__(_native.GLDFast(_tunables(variables), _native.GLDFastOptions(**options)))


@lists_keywords(_native.JointDescentOptions)
class JointDescent(ClosureOptimizer):
    """Each iteration tosses a coin, and takes a step of `trainer` or searches in `tuned`.

        sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        joint = fwdgrad.optim.JointDescent(sgd, tuned, feed=estimator)
        joint.step(lambda: loss_of(model(batch), tuned["width"]))

    Gradients come from backprop, unless `feed` is an `Estimator` or a function. A step returns the
    loss before training, or after tuning. The state dict includes `trainer` and any estimator.
    """

    def __init__(
        self,
        trainer: torch.optim.Optimizer,
        tuned: Tunables,
        *,
        feed: GradientFeed = None,
        **options: Unpack[_JointOptions],
    ) -> None:
        training = Training(feed, trainer)
        native = _native.JointDescentOptions(**options)
        super().__init__(
            _native.JointDescent(training.trainer(), _tunables(tuned), native, training.feed()),
            training,
        )


@lists_keywords(_native.AcceleratedJointDescentOptions)
class AcceleratedJointDescent(ClosureOptimizer):
    """Joint Descent with Nesterov's momentum, for a strongly convex loss of known curvature.

    It trains `trained` itself, with gradients from `feed`. The loss need not fall at every step.
    """

    _part: _native.AcceleratedJointDescent

    def __init__(
        self,
        trained: Parameters,
        tuned: Tunables,
        *,
        feed: GradientFeed = None,
        **options: Unpack[_AcceleratedOptions],
    ) -> None:
        training = Training(feed)
        native = _native.AcceleratedJointDescentOptions(**options)
        super().__init__(
            _native.AcceleratedJointDescent(
                tensors_of(trained), _tunables(tuned), native, training.feed()
            ),
            training,
        )

    @property
    def variance_constant(self) -> float:
        """rho, as given or from the bound."""
        return self._part.variance_constant

    def momentum_point(self) -> list[float]:
        """Returns v, flattened: the trained variables, then the tuned. Empty while it equals z."""
        return self._part.momentum_point()

    def restart(self) -> None:
        """Drops the momentum. Call it after moving the variables yourself."""
        self._part.restart()
