"""The optimisers that step along `.grad`, whoever filled it."""

from collections.abc import Callable
from typing import Any

import torch

from fwdgrad.optim._checked import Checked, Groups, groups_of


class SGD(Checked, torch.optim.SGD):
    """PyTorch's SGD, with its keywords, and a state dict that is checked when it is loaded."""

    def __init__(self, params: Groups, lr: float, **options: Any) -> None:  # noqa: ANN401
        super().__init__(groups_of(params), lr=lr, **options)


class Adam(Checked, torch.optim.Adam):
    """PyTorch's Adam, with its keywords, and a state dict that is checked when it is loaded."""

    def __init__(self, params: Groups, lr: float = 1e-3, **options: Any) -> None:  # noqa: ANN401
        super().__init__(groups_of(params), lr=lr, **options)


class Momentum(Checked):
    """Momentum as a moving average: m' = (1 - beta) m + beta g, and then x' = x - lr m'.

    `beta` weights the new term, so the usual momentum of 0.9 is a `beta` of 0.1.
    """

    def __init__(
        self, params: Groups, lr: float, beta: float = 0.1, *, maximize: bool = False
    ) -> None:
        super().__init__(groups_of(params), {"lr": lr, "beta": beta, "maximize": maximize})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # noqa: ANN401
        """Takes one step along `.grad`, after calling any `closure`, whose result it returns."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is None:
                        continue
                    state = self.state[parameter]
                    if not state:
                        state["average"] = torch.zeros_like(parameter)
                    gradient = -parameter.grad if group["maximize"] else parameter.grad
                    state["average"].lerp_(gradient, group["beta"])
                    parameter.sub_(state["average"], alpha=group["lr"])
        return loss

    def _check_options(self, group: dict[str, Any]) -> None:
        super()._check_options(group)
        if not 0 < group["beta"] <= 1:
            raise ValueError(
                f"{self._name}: beta must be above 0 and at most 1, but is {group['beta']}."
            )


def step_with_learning_rates(
    optimizer: torch.optim.Optimizer, rates: torch.Tensor, closure: Callable[[], Any] | None = None
) -> object:
    """Takes the optimiser's step with its learning rate multiplied by a rate for each problem.

    `rates` spans the first dimensions of every parameter. The optimiser's move must be
    proportional to its rate, and its state free of it, as for SGD, momentum, Adam and BFG.
    """
    tensors = [each.detach() for group in optimizer.param_groups for each in group["params"]]
    for tensor in tensors:
        if tensor.shape[: rates.dim()] != rates.shape:
            raise ValueError(
                f"fwdgrad.optim.step_with_learning_rates: rates of shape {list(rates.shape)} do "
                f"not span the first dimensions of a parameter of shape {list(tensor.shape)}."
            )
    starts = [tensor.clone() for tensor in tensors]
    loss = optimizer.step(closure)
    for tensor, start in zip(tensors, starts, strict=True):
        shares = (
            rates.detach().to(tensor).reshape(rates.shape + (1,) * (tensor.dim() - rates.dim()))
        )
        torch.lerp(start, tensor, shares, out=tensor)
    return loss
