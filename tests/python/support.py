"""What several test files share."""

import io

import torch
from torch import nn

import fwdgrad

FG = fwdgrad.Dual()
# In float64 this leaves about 1e-10 of rounding, and less of curvature.
ES = fwdgrad.Antithetic(sigma=1e-6)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def small_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double()


def batch(examples=6):
    return torch.arange(examples * 4, dtype=torch.float64).sin().view(examples, 4)


def loss_of(model):
    return lambda: model(batch()).square().mean()


def backprop(model, loss):
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return flat(torch.autograd.grad(loss(), trainable, materialize_grads=True))


def assert_slopes_are_backprops(model, loss, probe, tolerance=1e-6, reference=None, **options):
    """Returns the estimate. Both ways start from one state of the global generator."""
    estimator = fwdgrad.Estimator(model, population=3, probe=probe, seed=7, **options)
    directions = estimator.directions()
    torch.manual_seed(1)
    estimate = estimator.estimate(loss)
    torch.manual_seed(1)
    expected = directions.project(backprop(model, reference or loss))
    assert expected.norm() > 0
    assert (estimate.slopes - expected).norm() <= tolerance * expected.norm()
    return estimate


def through_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)
