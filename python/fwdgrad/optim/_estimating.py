"""The optimisers that make their own estimates, and so take the loss at each step."""

from typing import Any, Unpack

import torch

from fwdgrad import _native
from fwdgrad._candidates import Candidates, Losses
from fwdgrad._closures import Loss, as_objective
from fwdgrad._estimator import Estimator
from fwdgrad._native import Estimate, Objective
from fwdgrad._options import EstimatorOptions, with_es_probe
from fwdgrad._parameters import Parameters
from fwdgrad.optim._checked import Groups, Measuring, groups_of

_NO_MOMENTUM = "momentum needs a copy of the weights. Use an Estimator with SGD."


class EstimatingSGD(Measuring):
    """The base of `LeanES`, `BFG` and `SNES`, which each have an `Estimator` of their own."""

    _part: Estimator
    _latest: Estimate
    _told: tuple[Candidates, Losses] | None = None

    def step(self, closure: Loss | None = None) -> torch.Tensor:  # type: ignore[override]
        """Takes one step, and returns the loss. `closure` does not call `backward`."""
        for group in self.param_groups:
            self._check_options(group)
        if self._told:
            self._latest = self._move_as_told(*self._told)
        else:
            self._latest = self._move_along(as_objective(closure))
        return self._latest.loss

    def descend(self, loss: Loss) -> Estimate:
        """As `step`, and returns all that was measured."""
        self.step(loss)  # Schedulers and hooks watch that method.
        return self._latest

    def _check_options(self, group: dict[str, Any]) -> None:
        super()._check_options(group)
        if shared := sorted(group.keys() & EstimatorOptions.__annotations__):
            raise ValueError(
                f"{self._name}: one estimate spans all groups, so a group cannot set {shared[0]}."
            )

    def _estimated(self, model: Groups) -> Parameters:
        """Returns the module, or else the groups' tensors with any names that they were given."""
        if isinstance(model, torch.nn.Module):
            return model
        tensors = [each for group in self.param_groups for each in group["params"]]
        names = [name for group in self.param_groups for name in group.get("param_names", [])]
        return list(zip(names, tensors, strict=True)) if names else tensors

    def _move_along(self, objective: Objective) -> Estimate:
        raise NotImplementedError

    def _move_as_told(self, candidates: Candidates, losses: Losses) -> Estimate:
        raise NotImplementedError


class Asking(EstimatingSGD):
    """The base of the optimisers that also take a step in two halves."""

    def ask(self) -> Candidates:
        """Returns the weights at which this step needs the loss. It changes nothing."""
        return self._part.ask()

    def tell(self, candidates: Candidates, losses: Losses) -> Estimate:
        """Takes the step, given a loss for each candidate in order. NaN marks a failure."""
        self._told = candidates, losses
        try:
            self.step()  # Schedulers and hooks watch that method.
        finally:
            self._told = None
        return self._latest


class _LeanEstimator(Estimator):
    def _suited(self, options: _native.EstimatorOptions) -> _native.EstimatorOptions:
        return _native.lean_es_options(options)


class LeanES(Asking):
    """ES in the memory of inference: a step of SGD with no `.grad` and no stored noise.

        optimizer = fwdgrad.optim.LeanES(model, lr=1e-4, population=4)
        optimizer.step(lambda: model(**batch).loss)

    It takes all of `Estimator`'s keywords, and the step that an `Estimator` and SGD would take
    without the reduced draw. With a `rank` it forms neither a layer's noise nor its perturbed
    weight, and is faster. A noise other than Gaussian or Rademacher, a guess and `batched=False`
    each take a few copies of the weights. The `Estimate` of a step has no gradients.

    On weights the default probe is `Antithetic`, and on activations it is `Dual`. With a
    `HeadBackpropGuess` and `GuessAlone` it draws no noise, and is NOT FORWARD-ONLY.
    """

    def __init__(
        self,
        model: Groups,
        lr: float,
        *,
        weight_decay: float = 0,
        maximize: bool = False,
        **options: Unpack[EstimatorOptions],
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(groups_of(model), defaults)
        if "momentum" in options:
            raise TypeError(f"{self._name}: {_NO_MOMENTUM}")
        self._part = _LeanEstimator(self._estimated(model), **with_es_probe(options))

    @property
    def sigma(self) -> float:
        """As in `Estimator`."""
        return self._part.sigma

    @sigma.setter
    def sigma(self, sigma: float) -> None:
        self._part.sigma = sigma

    def _check_options(self, group: dict[str, Any]) -> None:
        super()._check_options(group)
        if group.get("momentum"):
            raise ValueError(f"{self._name}: {_NO_MOMENTUM}")

    def ask(self) -> Candidates:
        """As in `Estimator`. The candidates hold no copy of the weights, and last for one step."""
        return self._with_rates().ask()

    def _move_along(self, objective: Objective) -> Estimate:
        return self._with_rates().estimate(objective)

    def _move_as_told(self, candidates: Candidates, losses: Losses) -> Estimate:
        return self._with_rates().tell(candidates, losses)

    def _with_rates(self) -> Estimator:
        """Returns the estimator, with the groups' present rates."""
        rates = []
        for group in self.param_groups:
            # Going uphill turns the gradient round, but not the decay.
            sign = -1 if group["maximize"] else 1
            rate, decay = sign * float(group["lr"]), sign * float(group["weight_decay"])
            rates += [(parameter, rate, decay) for parameter in group["params"]]
        with self._part._lock:
            self._part._native.make_lean(rates)
        return self._part


class _BiasedEstimator(Estimator):
    def _suited(self, options: _native.EstimatorOptions) -> _native.EstimatorOptions:
        return _native.bfg_options(options)


class BFG(EstimatingSGD, torch.optim.SGD):
    """Biased forward gradients: SGD on the gradient's projection on a guess, from one slope.

        optimizer = fwdgrad.optim.BFG(model, lr=0.1, guess=guess)
        optimizer.step(lambda: criterion(model(inputs), labels))

    `Estimator`'s keywords must give it a guess, and it is forward-only if that is. They may choose
    a probe, and `BestStepAlongGuess`. A step replaces any `.grad`.
    """

    def __init__(
        self,
        model: Groups,
        lr: float,
        *,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        maximize: bool = False,
        **options: Unpack[EstimatorOptions],
    ) -> None:
        groups = groups_of(model)
        super().__init__(groups, lr, momentum, dampening, weight_decay, nesterov, maximize=maximize)
        self._part = _BiasedEstimator(self._estimated(model), **options)

    def _move_along(self, objective: Objective) -> Estimate:
        self.zero_grad()
        estimate = self._part.backward(objective)
        # PyTorch wraps each class's step to run the hooks, which this class's step has done.
        step = torch.optim.SGD.step
        (step.__wrapped__ if getattr(step, "hooked", False) else step)(self)  # type: ignore[attr-defined]
        return estimate
