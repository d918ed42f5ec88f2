"""ES measures a sigma if it is given none."""

import functools

import pytest
import torch
from torch import nn

import fwdgrad
from support import backprop, loss_of, small_network, through_file


class Sign(nn.Module):
    def forward(self, inputs):
        return inputs.sign()


def sign_network():
    """Returns the model, and a function that draws a batch of ten noisy classes."""
    torch.manual_seed(0)
    centres = torch.randn(10, 100)

    def draw(examples):
        labels = torch.randint(10, (examples,))
        return centres[labels] + 2 * torch.randn(examples, 100), labels

    return nn.Sequential(nn.Linear(100, 64), Sign(), nn.Linear(64, 10)), draw


def cross_entropy(model, inputs, labels):
    return fwdgrad.Objective.cross_entropy(lambda: model(inputs), labels)


@pytest.mark.parametrize("method", ["es", "es-lowrank", "es-guided"])
def test_a_smooth_loss_keeps_the_usual_sigma_and_its_bits(method):
    model = small_network().float()
    measured, given = (
        fwdgrad.Estimator(model, method=method, population=3, **sigma).estimate(
            lambda: model(torch.ones(2, 4)).square().mean()
        )
        for sigma in ({}, {"sigma": 1e-3})
    )
    assert measured.sigma == 1e-3
    assert torch.equal(measured.dense(), given.dense())


@pytest.mark.parametrize("scale", [1e-5, 1e5])
def test_slopes_are_right_at_any_scale_of_the_weights(scale):
    x = (scale * torch.linspace(1, 2, 20)).requires_grad_()
    estimator = fwdgrad.Estimator([x], method="es", population=8)
    expected = estimator.directions().project((x.detach() / scale).cos() / scale)
    slopes = estimator.estimate(lambda: (x / scale).sin().sum()).slopes
    assert (slopes - expected).norm() < 0.1 * expected.norm()


def test_autocast_gets_a_sigma_that_its_rounding_keeps():
    model = nn.Linear(4, 4, bias=False)
    nn.init.constant_(model.weight, 1.5)

    def loss():
        with torch.autocast("cpu", torch.bfloat16):
            return model(torch.eye(4)).float().square().mean()

    estimator = fwdgrad.Estimator(model, method="es", population=32)
    expected = estimator.directions().project(backprop(model, loss))
    assert (estimator.estimate(loss).slopes - expected).norm() < 0.1 * expected.norm()


def test_a_network_of_sign_units_learns_with_no_setting():
    def accuracy(**sigma):
        model, draw = sign_network()
        adam = torch.optim.Adam(model.parameters(), 3e-3)
        estimator = fwdgrad.Estimator(model, method="es-activation", population=10, **sigma)
        for _ in range(150):
            adam.zero_grad()
            estimator.backward(cross_entropy(model, *draw(100)))
            adam.step()
        inputs, labels = draw(2000)
        return (model(inputs).argmax(1) == labels).float().mean()

    assert accuracy() > accuracy(sigma=0.3) - 0.05 > accuracy(sigma=1e-3)


@pytest.mark.parametrize("seed", [1, 20, 27])
def test_steps_are_found_beside_a_steeper_smooth_part(seed):
    """Below the nearest step, the readout's slopes agree, and are nearly as steep as any."""
    torch.manual_seed(seed)
    labels, rates = torch.randint(2, (128,)), torch.full((128, 10, 6), 0.05)
    for label, (early, late) in enumerate([(slice(3), slice(3, 6)), (slice(3, 6), slice(3))]):
        rates[labels == label, :5, early] = rates[labels == label, 5:, late] = 0.6
    trains, layers = torch.bernoulli(rates), nn.ModuleList([nn.Linear(6, 16), nn.Linear(16, 2)])

    def logits():
        voltage = count = torch.zeros(128, 16)
        for inputs in trains.unbind(1):
            voltage = 0.8 * voltage + layers[0](inputs)
            spikes = (voltage > 1).float()
            voltage, count = voltage - spikes, count + spikes
        return layers[1](count / 10)

    estimator = fwdgrad.Estimator(layers, method="es-activation", population=10, seed=seed)
    assert estimator.estimate(fwdgrad.Objective.cross_entropy(logits, labels)).sigma > 5e-3


@pytest.mark.parametrize("method", ["es", "es-activation"])
def test_a_measured_sigma_is_saved_but_yields_to_a_given_one(method):
    model, draw = sign_network()
    first, resumed = (fwdgrad.Estimator(model, method=method, population=4) for _ in range(2))
    first.estimate(cross_entropy(model, *draw(20)))
    assert first.sigma > 5e-3
    state = through_file(first.state_dict())
    resumed.load_state_dict(state)
    loss = cross_entropy(model, *draw(20))
    assert torch.equal(resumed.estimate(loss).dense(), first.estimate(loss).dense())

    given = fwdgrad.Estimator(model, method=method, sigma=2e-3)
    given.load_state_dict(state)
    assert given.estimate(loss).sigma == 2e-3
    del state["chosen_sigma"], state["sigma_is_settled"]  # As version 0.2 saved it.
    resumed.load_state_dict(state)
    assert resumed.estimate(loss).sigma == 1e-3


def test_a_flat_first_batch_decides_nothing():
    model = small_network()
    estimator = fwdgrad.Estimator(model, method="es", population=2)
    estimator.estimate(lambda: 0 * loss_of(model)())
    assert estimator.estimate(loss_of(model)).sigma == 1e-3


@pytest.mark.parametrize("size", [0.01, 0.1])
def test_sigma_reaches_the_jumps_from_weights_near_zero(size):
    x = torch.full((20,), size)
    estimator = fwdgrad.Estimator([x], method="es", population=16)
    assert estimator.estimate(lambda: x.round().sum()).zero_slopes() < 8


def test_sigma_is_measured_again_once_the_losses_tie():
    x = torch.ones(20)
    estimator = fwdgrad.Estimator([x], method="es", population=16)
    assert estimator.estimate(lambda: x.square().sum()).sigma == 1e-3
    for _ in range(15):
        estimate = estimator.estimate(lambda: x.round().sum())
    assert estimate.zero_slopes() < 8


def test_sigma_is_measured_again_when_autocast_begins():
    model = nn.Linear(4, 4, bias=False)
    nn.init.constant_(model.weight, 1.5)
    estimator = fwdgrad.Estimator(model, method="es", population=4)

    def loss(autocast):
        with torch.autocast("cpu", enabled=autocast):
            return model(torch.eye(4)).float().square().mean()

    sigmas = [estimator.estimate(functools.partial(loss, on)).sigma for on in (False, True, True)]
    assert sigmas[0] == 1e-3 and sigmas[2] > 1e-2


def test_a_loss_function_keeps_differences_that_16_bits_would_round_away():
    torch.manual_seed(0)
    logits, labels = torch.randn(64, 50).bfloat16().requires_grad_(), torch.randint(50, (64,))
    estimator = fwdgrad.Estimator([logits], method="es", population=32, sigma=0.05)

    def loss():
        return nn.functional.cross_entropy(logits, labels)

    expected = (
        estimator.directions().dense().float()
        @ torch.autograd.grad(loss(), logits)[0].flatten().float()
    )
    assert (estimator.estimate(loss).slopes - expected).norm() < 0.2 * expected.norm()


def test_ask_and_tell_raises_sigma_until_the_losses_differ():
    x = torch.full((5,), 10.0)
    estimator = fwdgrad.Estimator([x], method="es", population=10)
    sigmas = []
    for _ in range(9):
        candidates = estimator.ask()
        estimate = estimator.tell(candidates, candidates.dense().round().sum(1))
        sigmas.append(estimate.sigma)
    assert sigmas[0] == 1e-3 and sigmas[-1] == sigmas[-2] > 0.1
    assert estimate.zero_slopes() < 10


def test_a_run_of_tied_losses_is_reported():
    x = torch.ones(3)
    optimizer = fwdgrad.optim.LeanES([x], 0.1, population=2)
    with pytest.warns(fwdgrad.FallbackWarning, match="nothing is learned"):
        for _ in range(10):
            optimizer.step(lambda: 0 * x.sum())


@pytest.mark.parametrize(("population", "loss"), [(7, 0.1), (7, -0.7), (30, 1 / 3)])
def test_standardised_losses_that_tie_move_nothing(population, loss):
    x = torch.zeros(4)
    options = {"probe": fwdgrad.Plain(1e-3), "rule": fwdgrad.StandardisedLosses()}
    optimizer = fwdgrad.optim.LeanES([x], 0.1, population=population, **options)
    optimizer.step(lambda: loss + 0 * x.sum().item())
    assert not x.any()


@pytest.mark.parametrize("options", [{}, {"method": "es", "sigma": 1e-6}])
def test_check_does_not_approve_slopes_that_cannot_learn(options):
    model, draw = sign_network()
    inputs, labels = draw(4)
    loss = cross_entropy(model.double(), inputs.double(), labels)
    report = fwdgrad.check(fwdgrad.Estimator(model, **options), loss)
    assert report.disagreeing == ["0.weight", "0.bias"]
    assert "cannot learn" in str(report)
