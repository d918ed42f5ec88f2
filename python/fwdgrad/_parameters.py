"""The forms in which a user may hand over the tensors to train."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import torch

Parameters: TypeAlias = (
    torch.nn.Module
    | torch.Tensor
    | Iterable[torch.Tensor]
    | Iterable[tuple[str, torch.Tensor]]
    | Mapping[str, torch.Tensor]
)
"""A module, a tensor, or several tensors with or without their names."""


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the plain tensors that a tensor consists of, such as a quantised weight's."""
    if _is_plain(tensor):
        return [tensor]
    parts, _ = getattr(tensor, "__tensor_flatten__", lambda: ((), None))()
    return [inner for part in parts for inner in inner_tensors(getattr(tensor, part))]


def named_tensors(model: Parameters) -> list[tuple[str, torch.Tensor]]:
    """Returns each tensor with its name. One without a name goes by its place in the list."""
    items: object = model
    if isinstance(model, torch.nn.Module):
        items = model.named_parameters()
    elif isinstance(model, torch.Tensor):
        items = [model]
    elif isinstance(model, Mapping):
        items = model.items()
    if isinstance(items, set | frozenset) or not isinstance(items, Iterable):
        raise TypeError(
            f"fwdgrad needs a module or a list of tensors, but was given {type(model).__name__}."
        )
    named, skipped = [], False
    for place, item in enumerate(items):
        is_named = isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)
        name, tensor = item if is_named else (f"parameter {place}", item)
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"fwdgrad: {name} must be a tensor, but is {type(tensor).__name__}.")
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"fwdgrad: {name} has no shape yet. Run the lazy module once first.")
        if not _is_plain(tensor):
            if tensor.requires_grad:
                raise TypeError(
                    f"fwdgrad: {name} is a {type(tensor).__name__}, which cannot be perturbed. "
                    "Only plain tensors can be trained, so freeze it."
                )
            skipped = True
            continue
        named.append((name, tensor))
    if skipped and not named:
        raise ValueError(
            "fwdgrad: all of these weights are frozen tensors of a special kind, such as quantised "
            "ones, which cannot be perturbed. Add adapters, such as LoRA, and train those."
        )
    return named


def tensors_of(model: Parameters) -> list[torch.Tensor]:
    """Returns the tensors alone."""
    return [tensor for _, tensor in named_tensors(model)]
