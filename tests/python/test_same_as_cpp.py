"""One seed gives the same results from Python and from C++."""

import io
import subprocess
from pathlib import Path

import pytest
import torch

import fwdgrad
from support import flat

PROGRAM = Path(fwdgrad.__file__).parents[2] / "tests/python/reference_estimates"
INPUTS = torch.arange(48.0).sin().view(8, 6)
LABELS = torch.arange(8) % 3

pytestmark = pytest.mark.skipif(
    not (PROGRAM.parents[2] / "CMakeCache.txt").exists(), reason="It needs a build by make."
)


@pytest.fixture(scope="module")
def from_cpp():
    output = subprocess.run([PROGRAM], capture_output=True, check=True).stdout
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield torch.load(io.BytesIO(output), weights_only=False)
    torch.set_num_threads(threads)


@pytest.mark.parametrize("method", [method.name for method in fwdgrad.NAMED_METHODS])
def test_a_named_method_gives_the_bits_of_cpp(from_cpp, method):
    mlp = fwdgrad.Mlp([6, 5, 3], seed=1)
    estimator = fwdgrad.Estimator(mlp, method=method, population=4, seed=7)
    estimator.estimate(mlp.cross_entropy(INPUTS, LABELS))
    estimate = estimator.estimate(mlp.cross_entropy(INPUTS, LABELS))
    assert estimate.dense().any()
    assert torch.equal(estimate.dense(), from_cpp[method])


def momentum_step(mlp):
    estimator = fwdgrad.Estimator(mlp, population=4)
    momentum = fwdgrad.optim.Momentum(mlp, lr=0.1)
    return lambda loss: (momentum.zero_grad(), estimator.backward(loss), momentum.step())


STEPS = {
    "LeanES": lambda mlp: (
        fwdgrad.optim.LeanES(mlp, lr=0.01, weight_decay=0.1, population=2, seed=7).step
    ),
    "BFG": lambda mlp: (
        fwdgrad.optim.BFG(mlp, lr=0.1, seed=7, guess=fwdgrad.BootstrappedGuess(0.5)).step
    ),
    "Momentum": momentum_step,
}


@pytest.mark.parametrize("name", STEPS)
def test_an_optimiser_on_a_closure_gives_the_bits_of_cpp(from_cpp, name):
    mlp = fwdgrad.Mlp([6, 5, 3], seed=1)
    start = flat(mlp.parameters())
    step = STEPS[name](mlp)
    for _ in range(3):
        step(lambda: mlp(INPUTS).square().mean())
    assert not torch.equal(start, from_cpp[name])
    assert torch.equal(flat(mlp.parameters()), from_cpp[name])
