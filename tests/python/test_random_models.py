"""Compares every path with backprop on random small models. To run other seeds than the usual:

    FWDGRAD_SEEDS=100-499 make test-python ARGS="-k random_models"

A seed gives a model, and an estimator for each path. Between its three steps the batch, the frozen
weights, the mode, the dtype or the weights' memory change.

On weights the check is exact, and needs no directions, so it also holds for the reduced draw: the
estimate is h = mean(d e) with d = g.e, and therefore h.g = mean(d^2). On activations the mean of
many estimates is compared with g, and pairs of paths with one seed are compared with each other.
The loss and the buffers must always be those of one plain pass.
"""

import os
import random
from functools import partial

import pytest
import torch

import fwdgrad
from fwdgrad.optim import LeanES
from random_models.models import Model, change

FIRST_SEED, _, LAST_SEED = os.environ.get("FWDGRAD_SEEDS", "0-35").partition("-")
SEEDS = range(int(FIRST_SEED), int(LAST_SEED or FIRST_SEED) + 1)
ES = fwdgrad.Antithetic(sigma=1e-7)

pytestmark = [
    pytest.mark.filterwarnings("ignore::fwdgrad.FallbackWarning"),
    pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel"),
]


class Step:
    """Holds backprop's answer at the model's present state, and restores that state for a path."""

    def __init__(self, model, closure):
        self.model, self.closure = model, closure
        self.tensors = [*model.parameters(), *model.buffers()]
        self.values = [tensor.detach().clone() for tensor in self.tensors]
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.reset()
        self.loss = closure().mean()
        self.gradients = torch.autograd.grad(self.loss, self.trained, materialize_grads=True)
        self.squared_norm = sum(gradient.square().sum() for gradient in self.gradients)
        self.buffers = [buffer.clone() for buffer in model.buffers()]
        self.in_float64 = self.loss.dtype == torch.float64

    def reset(self):
        torch.default_generator.manual_seed(1)
        for tensor, value in zip(self.tensors, self.values, strict=True):
            tensor.detach().copy_(value)

    def run(self, method):
        """Returns the Estimate and its gradients, which for LeanES are the weights' change."""
        self.reset()
        if isinstance(method, LeanES):
            before = [parameter.detach().clone() for parameter in self.trained]
            estimate = method.descend(self.closure)
            gradients = [old - new.detach() for old, new in zip(before, self.trained, strict=True)]
        else:
            estimate = method.estimate(self.closure)
            gradients = estimate.gradients
        assert torch.allclose(estimate.loss.mean(), self.loss, rtol=1e-4)
        for buffer, expected in zip(self.model.buffers(), self.buffers, strict=True):
            assert torch.allclose(buffer, expected, rtol=1e-4, atol=1e-5)
        return estimate, gradients


def check_identity(method, step):
    """Requires h.g = mean(d^2), and with many directions that both are near |g|^2."""
    estimate, gradients = step.run(method)
    mean_square = estimate.slopes.double().square().mean()
    along = sum((h.double() * g).sum() for h, g in zip(gradients, step.gradients, strict=True))
    tolerance = 1e-4 if step.in_float64 else 5e-3
    assert abs(along - mean_square) <= tolerance * (mean_square + step.squared_norm / 10)
    if len(estimate.slopes) >= 32:
        assert 0.2 * step.squared_norm <= mean_square <= 4 * step.squared_norm


def parameters_that_look_biased(method, step, count, limit):
    """Names those whose mean error, squared, is over `limit` times the variance of that mean."""
    samples = [step.run(method)[1] for _ in range(count)]
    names = {id(parameter): name for name, parameter in step.model.named_parameters()}

    def looks_biased(errors, limit):
        allowed = limit * errors.var(0).sum() / count + 1e-6 * step.squared_norm
        return not errors.mean(0).square().sum() <= allowed

    found = set()
    for place, (parameter, gradient) in enumerate(zip(step.trained, step.gradients, strict=True)):
        errors = (torch.stack([sample[place] for sample in samples]) - gradient).flatten(1)
        # A wrong scale shows best along the gradient. One number has wider tails than a sum.
        along_gradient = errors @ gradient.reshape(-1, 1) / (gradient.norm() + 1e-30)
        if looks_biased(errors, limit) or looks_biased(along_gradient, 3 * limit):
            found.add(names[id(parameter)])
    return found


def check_unbiased(method, step):
    """A few estimates pick out suspects, to save time, and many fresh estimates judge them."""
    if suspects := parameters_that_look_biased(method, step, count=6, limit=3):
        assert not suspects & parameters_that_look_biased(method, step, count=30, limit=7)


def check_alike(one, other, step):
    _, expected = step.run(one)
    _, actual = step.run(other)
    scale = max(gradient.abs().max() for gradient in expected)
    assert max((a - b).abs().max() for a, b in zip(actual, expected, strict=True)) <= 2e-3 * scale


def run_three_steps(model, closure, rng, checks, float64_checks):
    """Runs each check at each step. `float64_checks` are left out while the model is in float32."""
    history = []
    for number in range(3):
        history.append(change(model, rng) if number else "start")
        step = Step(model, closure)
        for name, check in (checks | float64_checks if step.in_float64 else checks).items():
            try:
                check(step)
            except Exception as error:
                error.add_note(f"Path: {name}. Steps: {history}. Batch: {list(model.y.shape)}.")
                error.add_note(f"Model: {model.label}")
                raise
        step.reset()


def started_model(seed, width, rng):
    model = Model(seed, width).double().train(rng.random() < 0.5)
    model.new_batch(rng.randint(1, 4), rng.randint(2, 5))
    return model


@pytest.mark.parametrize("seed", SEEDS)
def test_each_path_on_weights_has_backprops_slopes(seed):
    rng = random.Random(-seed)
    model = started_model(seed, rng.choice([48, 64]), rng)  # Wide enough for the reduced draw.

    def estimator(**options):
        return partial(check_identity, fwdgrad.Estimator(model, seed=seed, **options))

    def lean(**options):
        return partial(check_identity, LeanES(model, 1.0, seed=seed, **options))

    checks = {
        "FG": estimator(population=32),
        "FG in chunks": estimator(population=33, chunk_size=16),
        "FG with a rank": estimator(population=4, rank=1),
        "FG looped": estimator(population=2, batched=False),
    }
    float64_checks = {
        "ES": estimator(population=32, probe=ES),
        "ES with a rank": estimator(population=4, rank=1 + seed % 2, probe=ES),
        "ES looped": estimator(population=2, batched=False, probe=ES),
        "LeanES": lean(population=2, probe=ES),
        "LeanES with a rank": lean(population=2, rank=1, probe=ES),
    }
    run_three_steps(model, model.loss, rng, checks, float64_checks)


@pytest.mark.parametrize("seed", SEEDS)
def test_paths_on_activations_are_unbiased_and_agree(seed):
    rng = random.Random(-seed)
    model = started_model(seed, 8, rng)
    shared = {"population": 2, "perturb": "activations", "seed": seed}
    estimator = partial(fwdgrad.Estimator, model, **shared)
    lean = partial(LeanES, model, 1.0, **shared)

    checks = {"mean of FG": partial(check_unbiased, estimator(population=256, chunk_size=256))}
    pairs = {
        "FG and looped FG": (estimator(), estimator(batched=False)),
        "FG and ES": (estimator(), estimator(probe=ES)),
        "FG and LeanES": (estimator(), lean(probe=fwdgrad.Dual())),
        "LeanES with two budgets": (lean(probe=ES), lean(probe=ES, memory_budget=4)),
    }
    float64_checks = {name: partial(check_alike, *pair) for name, pair in pairs.items()}
    run_three_steps(model, model.losses if seed % 4 else model.loss, rng, checks, float64_checks)
