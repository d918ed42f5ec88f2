"""Separable natural evolution strategies."""

from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import torch

from fwdgrad import _native
from fwdgrad._candidates import Candidates, Losses, told
from fwdgrad._docs import lists_keywords
from fwdgrad._estimator import Estimator
from fwdgrad._native import Estimate, Objective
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
    maximize
        It makes the search go uphill, and `best` the highest candidate.
    """

    def __init__(
        self,
        model: Groups,
        sigma: _Sigma = 1.0,
        *,
        maximize: bool = False,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(groups_of(model), {"lr": 1.0, "maximize": maximize})
        estimated = self._estimated(model)
        native = _native.snes_options(_native.SNESOptions(**options), tensors_of(estimated))
        self._part = Estimator(estimated, **native._asdict())
        self._best = _native.BestCandidate()
        self.sigma = sigma

    def _move_along(self, objective: Objective) -> Estimate:
        asked = self._part._call(self._part._native.ask)
        losses = self._part._call(_native.snes_losses, asked, objective, not self._best.weights)
        return self._move_as_told(Candidates(self._part, asked), losses)

    def _move_as_told(self, candidates: Candidates, losses: Losses) -> Estimate:
        native, values = told(self._name, candidates, losses)
        values = -values if self._sign < 0 else values
        self.zero_grad()
        estimate = self._part.tell(candidates, values)
        self._best.consider(native, values)
        estimate.loss.mul_(self._sign)
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        parameter.sub_(parameter.grad, alpha=float(group["lr"]))
        return estimate

    @property
    def best(self) -> list[torch.Tensor]:
        """A copy of the candidate with the lowest finite loss so far, or else an empty list."""
        # A loaded state may come from another device.
        device = self._part._tensors[0].device
        return [tensor.to(device, copy=True) for tensor in self._best.weights]

    @property
    def best_loss(self) -> float:
        """The loss of `best`, or infinity."""
        return self._sign * self._best.loss

    @property
    def sigma(self) -> list[torch.Tensor]:
        """A copy of each weight's sigma, as a tensor for each trainable parameter.

        Set it to a list with a number or a tensor for each of those, or to one for them all.
        """
        return self._part._call(_native.snes_sigma, self._part._native)

    @sigma.setter
    def sigma(self, sigma: _Sigma) -> None:
        self._part._call(_native.set_snes_sigma, self._part._native, sigma)

    def _own_state(self) -> dict[str, Any]:
        return super()._own_state() | {"fwdgrad_best": self._best.state_dict()}

    def _load(self, state: dict[str, Any]) -> None:
        self._require(state, "fwdgrad_best")
        best = _native.BestCandidate()
        best.load_state_dict(state["fwdgrad_best"])
        super()._load(state)
        self._best = best

    @property
    def _sign(self) -> int:
        """The search ranks whole candidates, so all groups go the same way."""
        directions = {bool(group["maximize"]) for group in self.param_groups}
        if len(directions) > 1:
            raise ValueError(f"{self._name}: maximize must be the same in all groups.")
        return -1 if directions.pop() else 1

    def _check_options(self, group: dict[str, Any]) -> None:
        super()._check_options(group)
        for option in ("momentum", "weight_decay"):
            if group.get(option):
                raise ValueError(f"{self._name}: it has no {option}.")
