"""Sigma, scaled noise and SNES."""

import math
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import fwdgrad
from support import flat, loss_of, small_network, through_file


def ellipsoid(x):
    return x.square() @ torch.logspace(0, 6, x.shape[-1], dtype=x.dtype)


def loss_of_candidate(candidate):
    return float(ellipsoid(candidate[0]))


def losses_of_candidates(candidates):
    return ellipsoid(candidates.dense()).tolist()


def generations(optimizer, count):
    for _ in range(count):
        candidates = optimizer.ask()
        optimizer.tell(candidates, ellipsoid(candidates.dense()))


def test_sigma_is_set_between_steps_and_saved():
    def lean(sigma):
        model = small_network()
        return model, fwdgrad.optim.LeanES(model, lr=0.1, sigma=sigma)

    (first, changed), (second, resumed), (third, fresh) = lean(1.0), lean(1.0), lean(0.25)
    changed.sigma = 0.25
    resumed.load_state_dict(through_file(changed.state_dict()))
    for model, optimizer in [(first, changed), (second, resumed), (third, fresh)]:
        optimizer.step(loss_of(model))
    assert torch.equal(flat(first.parameters()), flat(third.parameters()))
    assert torch.equal(flat(second.parameters()), flat(third.parameters()))
    with pytest.raises(TypeError, match="ScaledNoise"):
        changed.sigma = [0.1, 0.2]


def test_scales_may_be_numbers_and_tensors():
    x = [torch.zeros(2), torch.zeros(())]
    noise = fwdgrad.ScaledNoise([torch.tensor([2.0, 4.0]), 8])
    scaled = fwdgrad.Estimator(x, method="es", sigma=1, noise=noise)
    plain = fwdgrad.Estimator(x, method="es", sigma=1).ask().dense()
    assert torch.equal(scaled.ask().dense(), plain * torch.tensor([2, 4, 8]))
    noise.scales = 0.5
    assert torch.equal(scaled.ask().dense(), plain / 2)
    with pytest.raises(TypeError, match="number or a tensor"):
        noise.scales = ["1"]


@pytest.mark.parametrize(
    "parts",
    [
        lambda: {"noise": fwdgrad.PGPENoise(), "rule": fwdgrad.CentredRanks()},
        lambda: {"noise": fwdgrad.SNESNoise(), "rule": fwdgrad.NESUtilities()},
    ],
)
def test_adaptive_noise_shrinks_most_where_the_loss_is_steepest(parts):
    x, options = torch.zeros(3), parts()
    estimator = fwdgrad.Estimator([x], method="es", sigma=1, population=20, **options)
    for _ in range(30):
        estimator.estimate(lambda: ellipsoid(x))
    scales = options["noise"].scales[0]
    assert scales[2] < 0.9 * scales[0]


def test_snes_solves_an_ellipsoid_through_its_closure():
    x = torch.full((5,), 3.0, requires_grad=True)
    optimizer = fwdgrad.optim.SNES([x], sigma=1.0, seed=0)
    for _ in range(200):
        optimizer.step(lambda: float(ellipsoid(x.detach())))
    assert optimizer.best_loss < 1e-8
    assert float(ellipsoid(optimizer.best[0])) == optimizer.best_loss


def test_snes_refuses_a_closure_that_reads_an_earlier_array():
    x = torch.ones(3)
    array = x.numpy()
    with pytest.raises(ValueError, match="does not see the candidates"):
        fwdgrad.optim.SNES([x], sigma=array).step(lambda: float(array.sum()))


def test_snes_takes_the_steps_of_its_parts():
    x, y = torch.ones(4), torch.ones(4)
    generations(fwdgrad.optim.SNES([x], sigma=0.5, seed=2), 3)
    noise = fwdgrad.SNESNoise()
    noise.scales = 0.5
    parts = {"noise": noise, "rule": fwdgrad.NESUtilities()}
    estimator = fwdgrad.Estimator([y], population=8, probe=fwdgrad.Plain(1), seed=2, **parts)
    for _ in range(3):
        candidates = estimator.ask()
        y -= estimator.tell(candidates, ellipsoid(candidates.dense())).dense()
    assert torch.equal(x, y)


def test_snes_resumes_bit_for_bit():
    x = torch.ones(4)
    first = fwdgrad.optim.SNES({"x": x}, sigma=torch.tensor([1, 2, 3, 4]), seed=5)
    generations(first, 5)
    y = x.clone()
    second = fwdgrad.optim.SNES({"x": y})
    second.load_state_dict(through_file(first.state_dict()))
    assert second.best_loss == first.best_loss < math.inf
    assert torch.equal(second.best[0], first.best[0])
    generations(first, 5)
    generations(second, 5)
    assert torch.equal(x, y)
    assert torch.equal(first.sigma[0], second.sigma[0])


@pytest.mark.filterwarnings("error")
def test_a_scheduler_sees_snes_being_told():
    x = torch.ones(3)
    optimizer = fwdgrad.optim.SNES([x])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0)
    generations(optimizer, 1)
    scheduler.step()
    moved = x.clone()
    generations(optimizer, 1)
    assert torch.equal(x, moved)
    assert not torch.equal(x, torch.ones(3))


def test_candidates_go_to_worker_processes_singly_or_together():
    optimizer = fwdgrad.optim.SNES([torch.ones(3, dtype=torch.float64)])
    candidates = optimizer.ask()
    expected = losses_of_candidates(candidates)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(losses_of_candidates, candidates).result() == expected
        optimizer.tell(candidates, pool.map(loss_of_candidate, candidates))
    assert optimizer.best_loss == pytest.approx(min(expected))


def test_a_copy_of_candidates_has_their_values_and_cannot_be_told():
    model = small_network()
    estimator = fwdgrad.Estimator(model, probe=fwdgrad.OneSided(0.1), population=200)
    candidates = estimator.ask()
    copy = pickle.loads(pickle.dumps(candidates))
    assert torch.equal(copy.dense(), candidates.dense())
    assert torch.allclose(torch.stack([flat(each) for each in candidates]), copy.dense(), 0, 1e-15)
    assert torch.equal(torch.stack([flat(each) for each in copy]), copy.dense())
    with pytest.raises(ValueError, match="a copy"):
        estimator.tell(copy, [0.0] * len(copy))
    with pytest.raises(ValueError, match="only values"):
        copy.evaluate(0, loss_of(model))
