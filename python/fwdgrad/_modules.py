"""The library's own two modules."""

from collections.abc import Callable, Sequence
from typing import Literal, Self, TypeAlias

import torch
from torch.nn import functional

from fwdgrad import _native
from fwdgrad._native import Objective

Activation: TypeAlias = Literal["relu", "elu", "tanh", "gelu"]
"""What follows each hidden layer of an `Mlp`."""

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": functional.relu,
    "elu": functional.elu,
    "tanh": torch.tanh,
    "gelu": functional.gelu,
}


class Mlp(torch.nn.Module):
    """A multi-layer perceptron whose loss the fused backend can see into.

    `sizes` runs from the inputs to the outputs, so `[784, 100, 10]` has one hidden layer. `seed`
    decides the initial weights, which are those of C++. Its parameters are named as in an
    `nn.Sequential` of its linear layers: `0.weight`, `0.bias`, `1.weight` and so on.
    """

    def __init__(
        self, sizes: Sequence[int], *, activation: Activation = "relu", seed: int = 0
    ) -> None:
        super().__init__()
        tensors = _native.mlp_weights(sizes, activation, seed)
        self.sizes = tuple(sizes)
        self.activation = activation
        for place, (weight, bias) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
            layer = torch.nn.Linear(weight.size(1), weight.size(0), device="meta")
            layer.weight, layer.bias = torch.nn.Parameter(weight), torch.nn.Parameter(bias)
            self.add_module(str(place), layer)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Returns the logits: `[..., inputs]` to `[..., outputs]`."""
        values = inputs
        for place, layer in enumerate(self.children()):
            values = layer(_ACTIVATIONS[self.activation](values) if place > 0 else values)
        return values

    def cross_entropy(self, inputs: torch.Tensor, labels: torch.Tensor) -> Objective:
        """Returns the mean cross-entropy of a batch, as an objective for the fused backend.

        `inputs` is `[examples, inputs]`, and `labels` is `[examples]`, int64. The objective does
        not call `forward`, so it is refused if a layer has been replaced or has a hook.
        """
        tensors = []
        for name, part in self.named_modules():
            replaced = part is not self and type(part) is not torch.nn.Linear
            if replaced or part._forward_hooks or part._forward_pre_hooks:
                raise ValueError(
                    f"fwdgrad.Mlp: {f'layer {name}' if name else 'the module'} has a hook or has "
                    "been replaced, which the fused backend cannot run. Pass a closure instead."
                )
            if isinstance(part, torch.nn.Linear):
                tensors += [part.weight, part.bias]
        return _native.mlp_objective(tensors, self.activation, inputs, labels)

    def extra_repr(self) -> str:
        """Names the activation when the module is printed."""
        return f"activation={self.activation!r}"


class Quadratic(torch.nn.Module):
    """The loss y = x^T H x / 2 + b^T x of its one parameter, `x`. Make one with a factory.

    `x` is `[..., D]`, and starts as a copy of `start`. Leading dimensions hold separate points.
    """

    hessian: torch.Tensor
    linear: torch.Tensor

    def __init__(self, start: torch.Tensor, hessian: torch.Tensor, linear: torch.Tensor) -> None:
        super().__init__()
        self.x = torch.nn.Parameter(start)
        self.register_buffer("hessian", hessian)
        self.register_buffer("linear", linear)

    @classmethod
    def spherical(cls, start: torch.Tensor, intrinsic_dimension: int | None = None) -> Self:
        """Half the sum of squares of the first `intrinsic_dimension` coordinates, or of all."""
        return cls(*_native.spherical_quadratic(start, intrinsic_dimension))

    @classmethod
    def diagonal(cls, start: torch.Tensor, eigenvalues: torch.Tensor) -> Self:
        """H has the diagonal `eigenvalues`, `[D]`."""
        return cls(*_native.diagonal_quadratic(start, eigenvalues))

    @classmethod
    def dense(
        cls, start: torch.Tensor, hessian: torch.Tensor, linear: torch.Tensor | None = None
    ) -> Self:
        """H is the symmetric part of `hessian`, `[D, D]`, and b is `linear`, `[D]`, or zero."""
        return cls(*_native.dense_quadratic(start, hessian, linear))

    def forward(self) -> torch.Tensor:
        """Returns y: `[...]`."""
        return (self.x * self.linear.add(self._hessian_times_x(), alpha=0.5)).sum(-1)

    def gradient(self) -> torch.Tensor:
        """Returns the exact gradient H x + b, from its formula: `[..., D]`."""
        return (self._hessian_times_x() + self.linear).detach()

    def _hessian_times_x(self) -> torch.Tensor:
        return self.x * self.hessian if self.hessian.dim() == 1 else self.x @ self.hessian
