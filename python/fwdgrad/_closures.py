"""How a user's closure reaches the library."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch._dynamo import eval_frame
from torch.autograd import functional

from fwdgrad._lightning import without_backward
from fwdgrad._native import HeldAttribute, Objective

Loss: TypeAlias = Objective | Callable[[], torch.Tensor | float]
"""An `Objective`, or a closure that returns the loss and does not call `backward`."""


def as_objective(loss: Loss | None) -> Objective:
    """Returns `loss` as an `Objective`, or raises if it cannot be called."""
    if isinstance(loss, Objective):
        return loss
    if not callable(loss):
        given = "a loss that is already computed" if torch.is_tensor(loss) else repr(loss)
        raise TypeError(
            f"fwdgrad needs a function that computes the loss, but was given {given}. "
            "Pass a closure, such as `lambda: criterion(model(inputs), labels)`."
        )
    return Objective(without_backward(loss) or loss)


# Inside this context, code from torch.compile runs as it was written. A compiled kernel reads the
# weights' memory itself, and so would miss every perturbation. It does what
# torch.compiler.set_stance does, but Ctrl-C cannot leave it half undone.
uncompiled = HeldAttribute(eval_frame, "_stance", eval_frame.DynamoStance("force_eager"))

_prepare_inputs: Callable[..., object] = functional._grad_preprocess


def _require_graph(*arguments: object, **keywords: object) -> object:
    if torch._C._functorch.peek_interpreter_stack() is not None:
        raise RuntimeError("the loss calls torch.autograd.functional")
    if not torch.zeros((), requires_grad=True).neg().requires_grad:
        raise RuntimeError("the outputs of torch.autograd.functional do not require grad")
    return _prepare_inputs(*arguments, **keywords)


# The functions of torch.autograd.functional take a missing graph for a derivative of zero. Inside
# this context they raise instead, and the library then loops over the members and records a graph.
graph_required = HeldAttribute(functional, "_grad_preprocess", _require_graph)
