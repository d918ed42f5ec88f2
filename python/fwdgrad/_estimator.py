"""The estimator: a typed front on the library's own."""

import operator
from typing import Unpack

import torch

from fwdgrad import _native
from fwdgrad._candidates import Candidates, Losses, told
from fwdgrad._closures import Loss, as_objective
from fwdgrad._docs import lists_keywords
from fwdgrad._estimator_base import EstimatorBase
from fwdgrad._native import Directions, Estimate
from fwdgrad._options import EstimatorOptions, native_options
from fwdgrad._parameters import Parameters


@lists_keywords(_native.EstimatorOptions)
class Estimator(EstimatorBase[_native.Estimator]):
    """Takes the place of `loss.backward()` in a training loop.

        estimator = fwdgrad.Estimator(model, population=100, seed=7)
        optimizer.zero_grad()
        estimator.backward(lambda: criterion(model(inputs), labels))
        optimizer.step()

    It estimates for those of a module's parameters that require gradients at the time of each
    call. Of a list of tensors it takes those that do, or all if none does. The closure may run
    several times for one estimate, but the module's buffers and attributes advance as in one pass.

    These are its keywords, with their defaults.

    method
        It is one of NAMED_METHODS, such as 'es' or 'fg+learned', whose choices the other keywords
        replace. It also takes the settings sigma, damping and guess_beta.
    """

    _name = "fwdgrad.Estimator"

    def __init__(self, model: Parameters, **options: Unpack[EstimatorOptions]) -> None:
        super().__init__(model)
        suited = self._suited(native_options(self._tensors, options))
        self._native = _native.Estimator(self._model, self._tensors, suited)

    def estimate(self, loss: Loss) -> Estimate:
        """Estimates the gradient of `loss()` with this step's directions, and moves on a step.

        Parameters and their `.grad` are left alone. If it raises, the step is not used up.
        """
        return self._call(self._native.estimate, as_objective(loss))

    def backward(self, loss: Loss) -> Estimate:
        """As `estimate`, and adds the result to each parameter's `.grad`, as backprop does."""
        return self._call(self._native.backward, as_objective(loss))

    def ask(self) -> Candidates:
        """Returns the weights at which this step of ES needs the loss. It changes nothing."""
        return Candidates(self, self._call(self._native.ask))

    def tell(self, candidates: Candidates, losses: Losses) -> Estimate:
        """Finishes what `ask` began, as `backward` does, from a loss for each candidate in order.

        Give NaN for one that failed.
        """
        return self._call(self._native.tell, *told(self._name, candidates, losses))

    def directions(self) -> Directions:
        """Returns the next estimate's directions.

        To keep to them, this step then takes no reduced draw. So ask before the estimate, and not
        after it.
        """
        return self._call(self._native.directions)

    @property
    def step(self) -> int:
        """The number of estimates made. Set it to repeat a step's directions."""
        return self._native.step

    @step.setter
    def step(self, step: int) -> None:
        self.set_step(step)

    def set_step(self, step: int) -> None:
        """Sets `step`."""
        if not 0 <= operator.index(step) < 2**64:
            raise ValueError(f"fwdgrad.Estimator: step must be from 0 to 2**64 - 1, but is {step}.")
        with self._lock:
            self._native.step = step

    def _suited(self, options: _native.EstimatorOptions) -> _native.EstimatorOptions:
        """An optimiser's own estimator checks and completes its options here."""
        return options


def is_unbiased(**options: Unpack[EstimatorOptions]) -> bool:
    """Returns whether an `Estimator` with these keywords has the gradient as its mean.

    For ES that is as sigma goes to zero. For a noise or rule of your own, it goes by their traits.
    """
    # A named method's step sizes depend on the model, but its bias does not.
    return _native.is_unbiased(native_options([torch.empty(1, 1)], options))
