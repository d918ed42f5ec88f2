"""Separable natural evolution strategies."""

from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import torch

from fwdgrad import _native
from fwdgrad._candidates import Candidates, Losses, told
from fwdgrad._closures import Loss, as_objective
from fwdgrad._docs import lists_keywords
from fwdgrad._estimator import Estimator
from fwdgrad._native import Objective
from fwdgrad._parameters import tensors_of
from fwdgrad.optim._checked import Groups, groups_of
from fwdgrad.optim._estimating import Asking

_Sigma = float | torch.Tensor | Sequence[float | torch.Tensor]


class _Options(TypedDict, total=False):
    population: int
    seed: int
    path_weight: float
    accept_noisy_loss: bool


@lists_keywords(_native.SNESOptions)
class SNES(Asking):
    """Separable natural evolution strategies, for a black box with badly scaled variables.

        optimizer = fwdgrad.optim.SNES([x], sigma=1.0, seed=0)
        candidates = optimizer.ask()
        optimizer.tell(candidates, [simulate(*candidate) for candidate in candidates])

    The parameters hold the mean of the search, and each weight learns its own sigma. Only the order
    of the losses matters. `step` calls its closure once for each candidate, and returns the mean of
    the finite losses. A step replaces any `.grad`.

    sigma
        It is the first sigma, in any form that the property takes. About a third of the distance
        to the optimum suits.
    """

    def __init__(self, model: Groups, sigma: _Sigma = 1.0, **options: Unpack[_Options]) -> None:
        super().__init__(groups_of(model), {"lr": 1.0})
        estimated = self._estimated(model)
        native = _native.snes_options(_native.SNESOptions(**options), tensors_of(estimated))
        self._part = Estimator(estimated, **native._asdict())
        self._best = _native.BestCandidate()
        self.sigma = sigma

    def step(self, closure: Loss | None = None) -> torch.Tensor:  # type: ignore[override]
        """Takes one step, for which it calls `closure` while the parameters hold each candidate."""
        for group in self.param_groups:
            self._check_options(group)
        candidates, losses = self._told or self._evaluated(as_objective(closure))
        native, values = told(self._name, candidates, losses)
        self.zero_grad()
        self._latest = self._part.tell(candidates, values)
        self._best.consider(native, values)
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        parameter.sub_(parameter.grad, alpha=float(group["lr"]))
        return self._latest.loss

    @property
    def best(self) -> list[torch.Tensor]:
        """A copy of the candidate with the lowest finite loss so far, or else an empty list."""
        # A loaded state may come from another device.
        device = self._part._tensors[0].device
        return [tensor.to(device, copy=True) for tensor in self._best.weights]

    @property
    def best_loss(self) -> float:
        """The loss of `best`, or infinity."""
        return self._best.loss

    @property
    def sigma(self) -> list[torch.Tensor]:
        """A copy of each weight's sigma, as a tensor for each trainable parameter.

        Set it to a list with a number or a tensor for each of those, or to one for them all.
        """
        return self._part._call(_native.snes_sigma, self._part._native)

    @sigma.setter
    def sigma(self, sigma: _Sigma) -> None:
        self._part._call(_native.set_snes_sigma, self._part._native, sigma)

    def state_dict(self) -> dict[str, Any]:
        """Returns all that a run needs to resume, for `torch.load` with `weights_only=True`."""
        return super().state_dict() | {"fwdgrad_best": self._best.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes from a `state_dict`. One for another class or other shapes changes nothing."""
        self._check_header(state_dict)
        self._require(state_dict, "fwdgrad_best")
        best = _native.BestCandidate()
        best.load_state_dict(state_dict["fwdgrad_best"])
        super().load_state_dict(state_dict)
        self._best = best

    def _check_options(self, group: dict[str, Any]) -> None:
        super()._check_options(group)
        for option in ("momentum", "weight_decay", "maximize"):
            if group.get(option):
                raise ValueError(f"{self._name}: it has no {option}.")

    def _evaluated(self, objective: Objective) -> tuple[Candidates, Losses]:
        asked = self._part._call(self._part._native.ask)
        losses = self._part._call(_native.snes_losses, asked, objective, not self._best.weights)
        return Candidates(self._part, asked), losses
