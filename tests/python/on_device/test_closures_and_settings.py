"""What works on a CPU without effort, and needs care on any other device."""

import math

import pytest
import torch
from torch import nn

import fwdgrad
from devices import CPU, assert_same_as_on_cpu, gap
from support import batch, flat, small_network


def network_on(device):
    return small_network().to(device), batch().to(device)


@pytest.mark.parametrize("on_host", [float, torch.Tensor.cpu], ids=["a number", "a CPU tensor"])
@pytest.mark.parametrize("lean", [False, True], ids=["Estimator", "LeanES"])
def test_a_loss_on_the_host(device, on_host, lean):
    def result(device):
        model, inputs = network_on(device)
        start = flat(model.parameters())

        def loss():
            return on_host(model(inputs).square().mean())

        if lean:
            fwdgrad.optim.LeanES(model, 1e-3, rank=1).step(loss)
            return flat(model.parameters()) - start
        estimator = fwdgrad.Estimator(model, method="es", population=2, batched=False)
        return estimator.estimate(loss).dense()

    assert_same_as_on_cpu(result, device)


@pytest.mark.parametrize("method", ["fg", "es"])
def test_a_closure_that_takes_a_gradient(device, method):
    def estimate(device):
        model, inputs = network_on(device)

        def loss():
            with torch.enable_grad():
                x = inputs.clone().requires_grad_()
                return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

        return (
            fwdgrad.Estimator(model, method=method, batched=method == "fg").estimate(loss).dense()
        )

    assert_same_as_on_cpu(estimate, device)


def test_a_closure_that_sets_cudnns_flags(device):
    def estimate(device):
        model, inputs = network_on(device)

        def loss():
            with torch.backends.cudnn.flags(enabled=False):
                return model(inputs).square().mean()

        estimator = fwdgrad.Estimator(model, method="es", population=2, batched=False)
        return estimator.estimate(loss).dense()

    assert_same_as_on_cpu(estimate, device)


def test_a_step_of_es_does_not_pin_tf32(device, monkeypatch):
    model, inputs = nn.Linear(4, 1).to(device), batch().float().to(device)
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    fwdgrad.optim.LeanES(model, lr=1e-3).step(lambda: model(inputs).square().mean())
    torch.backends.fp32_precision = "ieee"
    assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "ieee"


@pytest.fixture
def fused_rms_norm(device):
    """CUDA's kernel returns a float32 second result for bfloat16. This imitates it elsewhere."""

    def kernel(values, shape, weight, eps):
        inverse = (values.float().square().mean(-1, keepdim=True) + (eps or 1e-6)).rsqrt()
        return (values * inverse * weight).to(values.dtype), inverse

    with torch.library._scoped_library("aten", "IMPL") as library:
        if device.type != "cuda":
            library.impl("_fused_rms_norm", kernel, "CPU" if device == CPU else "PrivateUse1")
        yield


@pytest.mark.parametrize("population", [1, 16])
@pytest.mark.usefixtures("fused_rms_norm")
def test_fg_on_rms_norm_in_bfloat16(device, population):
    def slopes(device, dtype):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.RMSNorm(8, 1e-6), nn.Linear(8, 8))
        model, inputs = model.to(device, dtype), batch().to(device, dtype)
        estimator = fwdgrad.Estimator(model, population=population, reduced_draw=False)
        return estimator.estimate(lambda: model(inputs).float().sin().mean()).slopes

    # bfloat16 has 8 bits, and a slope sums terms of both signs.
    assert gap(slopes(device, torch.bfloat16), slopes(CPU, torch.float32)) < 0.1


def test_a_step_whose_losses_all_fail_moves_nothing(device):
    model, inputs = network_on(device)
    estimator = fwdgrad.Estimator(model, method="es", population=2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)

    def step(factor):
        optimizer.zero_grad()
        estimator.backward(lambda: factor * model(inputs).square().mean())
        optimizer.step()
        return flat(model.parameters())

    assert torch.equal(step(1), step(math.nan))


@pytest.mark.parametrize("method", ["fg-activation", "sofo"])
def test_outputs_and_labels_on_the_host(device, method):
    def result(device):
        model, inputs = network_on(device)
        labels = torch.zeros(len(inputs), dtype=torch.long)
        objective = fwdgrad.Objective.cross_entropy(lambda: model(inputs).cpu(), labels)
        return fwdgrad.Estimator(model, method=method, population=3).estimate(objective).dense()

    assert_same_as_on_cpu(result, device)


def test_members_as_rows(device):
    def result(device):
        model, inputs = network_on(device)
        optimizer = fwdgrad.optim.LeanES(model, 1e-3, population=len(inputs), rank=2)
        candidates = optimizer.ask()
        with candidates.by_rows(range(len(candidates))):
            losses = model(inputs.repeat_interleave(2, 0)).square().sum(1)
        optimizer.tell(candidates, losses)
        return flat(model.parameters())

    assert_same_as_on_cpu(result, device)
