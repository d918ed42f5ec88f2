"""A seed gives the same directions on every device, so each method must take the CPU's steps."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import fwdgrad
from devices import CPU, assert_same_as_on_cpu, gap
from support import flat, through_file

STEPS = 3


class Problem:
    """A small classifier of sequences, whose layers are those of a language model."""

    def __init__(self, device, dtype=torch.float64):
        torch.manual_seed(0)
        layers = nn.Embedding(11, 8), nn.Linear(8, 24), nn.GELU(), nn.LayerNorm(24)
        self.model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(72, 3)).to(device, dtype)
        self.tokens = torch.randint(11, (6, 3)).to(device)
        self.labels = torch.randint(3, (6,)).to(device)
        self.start = flat(self.model.parameters()).double()

    def losses(self):
        logits = self.model(self.tokens).double()
        return functional.cross_entropy(logits, self.labels, reduction="none")

    def loss(self):
        return self.losses().mean()

    def move(self):
        return flat(self.model.parameters()).double() - self.start


@pytest.mark.parametrize(
    "options",
    [
        {"method": "fg"},
        {"method": "fg", "batched": False},
        {"method": "fg", "distribution": "orthogonal"},
        {"method": "es"},
        {"method": "es", "batched": False},
        {"method": "es", "rank": 1},
        {"method": "es", "rule": fwdgrad.CentredRanks(), "distribution": "rademacher"},
        {"method": "es-guided"},
        {"method": "fg+diag+bias"},
        {"method": "fg-activation"},
        {"method": "es-activation"},
    ],
    ids=str,
)
def test_an_estimator_with_momentum(device, options):
    def move(device):
        problem = Problem(device)
        estimator = fwdgrad.Estimator(problem.model, population=4, **options)
        optimizer = torch.optim.SGD(problem.model.parameters(), 0.01, momentum=0.9)
        for _ in range(STEPS):
            optimizer.zero_grad()
            estimator.backward(problem.losses if "activ" in options["method"] else problem.loss)
            optimizer.step()
        return problem.move()

    assert_same_as_on_cpu(move, device)


@pytest.mark.parametrize("method", ["fg", "es", "sofo", "fg+learned"])
def test_an_mlps_estimate(device, method):
    def estimate(device):
        torch.manual_seed(0)
        model = fwdgrad.Mlp([40, 12, 3]).to(device, torch.float64)
        inputs, labels = torch.randn(6, 40).double().to(device), torch.arange(6).to(device) % 3
        estimator = fwdgrad.Estimator(model, method=method, population=8)
        return estimator.estimate(model.cross_entropy(inputs, labels)).dense()

    assert_same_as_on_cpu(estimate, device)


def lean_steps(device, dtype, lr, **options):
    problem = Problem(device, dtype)
    optimizer = fwdgrad.optim.LeanES(problem.model, lr, population=4, weight_decay=0.1, **options)
    for _ in range(STEPS):
        optimizer.step(problem.loss)
    return problem.move()


@pytest.mark.parametrize("rank", [0, 1, 2])
@pytest.mark.parametrize("distribution", ["gaussian", "rademacher"])
def test_lean_es(device, rank, distribution):
    options = {"rank": rank, "distribution": distribution}
    assert_same_as_on_cpu(lambda on: lean_steps(on, torch.float64, 0.01, **options), device)


@pytest.mark.parametrize("rank", [0, 1])
def test_lean_es_in_bfloat16_stays_near_float64(device, rank):
    options = {"rank": rank, "sigma": 0.03}
    exact = lean_steps(CPU, torch.float64, 0.01, **options)
    # Devices round their products differently, so the CPU's own error is the measure. Other noise
    # would leave a gap above 1.
    cpus_gap = gap(lean_steps(CPU, torch.bfloat16, 0.01, **options), exact)
    assert gap(lean_steps(device, torch.bfloat16, 0.01, **options), exact) < 2 * cpus_gap < 0.5


@pytest.mark.parametrize("rank", [0, 1])
def test_lean_es_at_a_rate_of_zero_leaves_every_bit_of_bfloat16(device, rank):
    assert not lean_steps(device, torch.bfloat16, 0, rank=rank, sigma=0.03).any()


@pytest.mark.parametrize("tells", [False, True], ids=["step", "ask and tell"])
def test_snes(device, tells):
    def search(device):
        x = torch.ones(6, dtype=torch.float64, device=device)
        scales = torch.logspace(0, 2, 6, dtype=torch.float64).to(device)
        optimizer = fwdgrad.optim.SNES([x], sigma=0.5)
        for _ in range(STEPS):
            if tells:
                candidates = optimizer.ask()
                optimizer.tell(candidates, [float(scales @ y.square()) for (y,) in candidates])
            else:
                optimizer.step(lambda: scales @ x.square())
        return torch.cat([x - 1, *optimizer.sigma, *optimizer.best])

    assert_same_as_on_cpu(search, device)


def test_snes_resumes_on_another_device(device):
    def resumed(device):
        x, y = torch.ones(4).double(), torch.ones(4).double().to(device)
        before, after = fwdgrad.optim.SNES([x]), fwdgrad.optim.SNES([y])
        before.step(lambda: x.square().sum())
        after.load_state_dict(through_file(before.state_dict()))
        after.step(lambda: 100 + y.square().sum())  # So that the best stays the saved one.
        return torch.cat([y, *after.sigma, *after.best])

    assert_same_as_on_cpu(resumed, device)


class Recurrent(nn.Module):
    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(3, 3).to(device, torch.float64)
        self.start = torch.ones(3, dtype=torch.float64, device=device)

    def forward(self, state):
        state = self.layer(state).tanh()
        return state, state.square().sum()

    def es(self, **options):
        options |= {"windows": 3, "start": self.start, "population": 4, "sigma": 0.1}
        return fwdgrad.PersistentES(self, **options)


@pytest.mark.parametrize("variant", ["noise_reuse", "persistent", "truncated"])
def test_persistent_es_over_two_episodes(device, variant):
    def estimates(device):
        model = Recurrent(device)
        es = model.es(variant=variant)
        return torch.stack([es.backward(model).dense() for _ in range(6)])

    assert_same_as_on_cpu(estimates, device)


def test_persistent_es_is_told_numbers_and_restarted_from_a_list(device):
    def estimates(device):
        es = Recurrent(device).es()
        found = []
        for _ in range(4):
            candidates = es.ask()
            weights, biases = candidates.stacked()
            states = ((weights @ es.states().unsqueeze(-1)).squeeze(-1) + biases).tanh()
            found.append(es.tell(candidates, states.square().sum(1).tolist(), states).dense())
            es.restart([True] + [False] * 7)
        return torch.stack(found)

    assert_same_as_on_cpu(estimates, device)


def test_persistent_es_resumes_on_another_device(device):
    def resumed(source, target):
        first, second = Recurrent(source), Recurrent(target)
        before, after = first.es(variant="persistent"), second.es(variant="persistent")
        before.backward(first)
        after.load_state_dict(through_file(before.state_dict()))
        return after.backward(second).dense()

    assert_same_as_on_cpu(lambda on: resumed(CPU, on), device)
    assert gap(resumed(device, CPU), resumed(CPU, CPU)) < 1e-7
