"""The matrices that ES on rewards moves, and the size that its noise and rate are shares of."""

import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from fwdgrad._recipes import inputs_of, root_mean_square


def targets(
    model: Any,  # noqa: ANN401
    suffixes: Sequence[str] | None = None,
) -> tuple[dict[str, nn.Parameter], float]:
    """Returns the trainable matrices of the chosen layers by name, and their typical size.

    By default those are the later half of the layers that add to the residual stream, or all layers
    if none of those is trainable. Noise on the earlier ones harms a reply more than it teaches. Of
    a LoRA, only the second matrix moves. Its size counts as that at which it would change the
    layer's output as much as the frozen weight does.
    """
    layers = _layers(model)
    moved = {name: found for name, layer in layers.items() if (found := _matrix_of(layer))}
    if suffixes is None:
        # A block's last layer with the stream's width comes last among its siblings.
        width = model.get_input_embeddings().embedding_dim
        writers = {
            name.rpartition(".")[0]: name
            for name, layer in layers.items()
            if _base(layer).weight.numel() == width * inputs_of(_base(layer))
        }
        names = [name for name in writers.values() if name in moved]
        # A block has two, and is kept whole.
        moved = {name: moved[name] for name in names[len(names) // 4 * 2 :]} or moved
    elif "all-linear" not in suffixes:
        for suffix in suffixes:
            if not any(name.endswith(suffix) for name in moved):
                raise ValueError(f"target_modules has {suffix!r}, which is no trainable layer")
        moved = {name: found for name, found in moved.items() if name.endswith(tuple(suffixes))}
    if not moved:
        raise ValueError("all the linear layers are frozen or quantised. Add LoRA adapters")
    chosen = {id(matrix) for matrix, _ in moved.values()}
    named = {name: each for name, each in model.named_parameters() if id(each) in chosen}
    return named, statistics.median(size for _, size in moved.values())


def _base(layer: Any) -> Any:  # noqa: ANN401
    return getattr(layer, "base_layer", layer)


def _layers(model: Any) -> dict[str, nn.Module]:  # noqa: ANN401
    """Returns the blocks' linear layers. One with adapters counts once, as PEFT's wrapper."""
    found: dict[str, nn.Module] = {}
    inside = set(model.get_output_embeddings().modules())
    for name, part in model.named_modules():
        if part not in inside and isinstance(_base(part), nn.Linear | Conv1D):
            found[name] = part
            inside.update(part.modules())
    return found


def _matrix_of(layer: Any) -> tuple[torch.Tensor, float] | None:  # noqa: ANN401
    """Returns the matrix that moves and its size, or None for a frozen layer."""
    weight = _base(layer).weight
    for adapter, second in getattr(layer, "lora_B", {}).items():
        if second.weight.requires_grad:
            first = layer.lora_A[adapter].weight
            gain = layer.scaling[adapter] * root_mean_square(first) * len(first) ** 0.5
            return second.weight, root_mean_square(weight) / gain
    is_plain = type(weight) is nn.Parameter and weight.is_floating_point()
    return (weight, root_mean_square(weight)) if is_plain and weight.requires_grad else None
