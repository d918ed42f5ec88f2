"""Inputs that are the same everywhere, and a short summary of results that are too big to store."""

import math

import torch


def ripples(*shape, start=0):
    """Returns irregular float64 values that depend on no random number generator."""
    return torch.arange(start, start + math.prod(shape)).double().square().sin().view(shape)


def with_fixed_weights(model):
    """Returns the model in float64, with weights that depend on no random number generator."""
    for place, parameter in enumerate(model.double().parameters()):
        values = ripples(*parameter.shape, start=1 + 1000 * place)
        parameter.detach().copy_(values / math.sqrt(parameter[0].numel() + 1))
    return model


def sketch(tensors):
    """Returns each tensor's norm and two fixed projections, which any change moves: `[N, 3]`."""
    rows = []
    for tensor in tensors:
        values = tensor.detach().double().flatten()
        rows.append(torch.cat([values.norm().view(1), ripples(2, len(values), start=77) @ values]))
    return torch.stack(rows)


def assert_same_sketch(actual, expected, tolerance):
    """Allows each tensor an error of `tolerance` times the tensor's own norm."""
    assert actual.shape == expected.shape
    norms = expected[..., :1]
    assert norms.max() > 0
    gaps = ((actual - expected).abs() / (norms + 1e-300)).amax(-1)
    assert gaps.max() <= tolerance, f"the relative gap of each tensor is\n{gaps}"
