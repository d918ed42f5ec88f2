"""Closures that are perceptrons take the fused backend, and those that nearly are do not."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import fwdgrad
from support import ES, FG, batch, small_network

LABELS = torch.arange(6) % 3
TARGETS = batch()[:, :3]


def entropy(logits):
    return functional.cross_entropy(logits, LABELS)


class SteeperTanh(torch.autograd.Function):
    """Its value is a perceptron's, but its tangent is not."""

    @staticmethod
    def forward(context, values):
        return values.tanh()

    @staticmethod
    def jvp(context, tangent):
        return 2 * tangent


def with_constant_layer(model):
    with torch.no_grad():
        hidden = model[:2](batch())
    return entropy(model[2](hidden))


def with_hook(model):
    with model[0].register_forward_hook(lambda _module, _inputs, outputs: 2 * outputs):
        return entropy(model(batch()))


def branching_on(read):
    def loss(model):
        logits = model(batch())
        return entropy(logits) * (1 if read(logits.detach()[0, 0]) > 0 else 2)

    return loss


PERCEPTRONS = {
    "cross_entropy": lambda model: entropy(model(batch())),
    "nll_loss": lambda model: functional.nll_loss(model(batch()).log_softmax(-1), LABELS),
    "mse_loss": lambda model: nn.MSELoss()(model(batch()), TARGETS),
    "half a sum of squares": lambda model: 0.5 * ((model(batch()) - TARGETS) ** 2).sum(),
    "dropout in eval mode": lambda model: entropy(nn.Dropout().eval()(model(batch()))),
}
NEAR_MISSES = {
    "no_grad": with_constant_layer,
    "a hook": with_hook,
    "a custom function": lambda model: entropy(model[2](SteeperTanh.apply(model[0](batch())))),
    "item": branching_on(torch.Tensor.item),
    "tolist": branching_on(torch.Tensor.tolist),
    "numpy": branching_on(torch.Tensor.numpy),
}


@pytest.mark.parametrize("probe", [FG, ES])
@pytest.mark.parametrize("name", PERCEPTRONS)
def test_a_perceptron_takes_the_fused_backend_and_keeps_its_estimate(name, probe):
    model = small_network()
    fused, plain = (
        fwdgrad.Estimator(model, population=4, probe=probe, backend=backend).estimate(
            lambda: PERCEPTRONS[name](model)
        )
        for backend in ("auto", "torch")
    )
    assert (fused.backend, plain.backend) == ("fused", "torch")
    torch.testing.assert_close(fused.dense(), plain.dense())


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_not_taken_for_a_perceptron(name):
    model = small_network()
    with pytest.raises(ValueError, match="not exactly a perceptron"):
        fwdgrad.Estimator(model, backend="fused").estimate(lambda: NEAR_MISSES[name](model))


def test_autocast_inside_the_closure_is_not_taken_for_a_perceptron():
    model = small_network().float()

    def loss():
        with torch.autocast("cpu"):
            return entropy(model(batch().float()))

    with pytest.raises(ValueError, match="not exactly a perceptron"):
        fwdgrad.Estimator(model, backend="fused").estimate(loss)


def test_an_estimate_says_which_parameters_drew_densely():
    model = nn.Sequential(nn.Flatten(), nn.Linear(400, 50), nn.ReLU(inplace=True), nn.Linear(50, 3))
    images = torch.rand(6, 20, 20)
    estimate = fwdgrad.Estimator(model, population=10).estimate(lambda: entropy(model(images)))
    assert (estimate.backend, estimate.reduced_draw) == ("fused", True)
    assert [bool(reason) for reason in estimate.dense_reasons] == [False, False, True, True]


def test_a_reduced_draw_gives_contiguous_gradients():
    net = torch.nn.Sequential(torch.nn.Linear(784, 200), torch.nn.ReLU(), torch.nn.Linear(200, 10))
    inputs, labels = torch.randn(20, 784), torch.randint(10, (20,))
    estimator = fwdgrad.Estimator(net, population=50)
    estimate = estimator.estimate(lambda: torch.nn.functional.cross_entropy(net(inputs), labels))
    assert all(gradient.is_contiguous() for gradient in estimate.gradients)
