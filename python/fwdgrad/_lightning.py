"""Lets an optimiser that measures the loss itself take the closure that Lightning passes."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def without_backward(closure: object) -> Callable[[], torch.Tensor] | None:
    """Returns a closure that only computes the loss, or None if `closure` is not Lightning's.

    Lightning's closure runs `training_step`, and hands the loss to the module's hook `backward`.
    """
    modules = closure.args if isinstance(closure, functools.partial) else ()
    if not modules or not hasattr(modules[0], "automatic_optimization"):
        return None
    module: Any = modules[0]
    if module.trainer.accumulate_grad_batches != 1:
        raise ValueError(
            "fwdgrad: this optimiser measures one batch in each step, so Lightning's "
            "accumulate_grad_batches must be 1. Use a larger batch."
        )

    def loss() -> torch.Tensor:
        losses: list[torch.Tensor] = []
        module.backward = lambda value, *_, **__: losses.append(value)
        try:
            closure()  # type: ignore[operator]
        finally:
            del module.backward
        # A batch that `training_step` skips counts as one that failed, and so moves nothing.
        trainable = (weights for weights in module.parameters() if weights.requires_grad)
        return losses[0] if losses else next(trainable).sum() * torch.nan

    return loss
