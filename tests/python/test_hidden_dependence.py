"""A closure can depend on the weights, or on its own past, in ways that no operator shows."""

import functools
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn

import fwdgrad
from support import ES, FG, assert_slopes_are_backprops, batch, flat, loss_of, small_network

PROBES = pytest.mark.parametrize("probe", [FG, ES])
WAYS = pytest.mark.parametrize(
    "make",
    [
        lambda model: fwdgrad.Estimator(model).estimate,
        lambda model: fwdgrad.Estimator(model, population=3, probe=ES).estimate,
        lambda model: fwdgrad.optim.LeanES(model, lr=0.1, rank=1).descend,
    ],
)


@WAYS
def test_features_from_before_the_closure_are_refused_unless_detached(make):
    model = small_network()
    step, features = make(model), model[:2](batch())
    with pytest.raises(RuntimeError, match=r"computed from 0\.(weight|bias) before the closure"):
        step(lambda: model[2](features).square().mean())
    estimate = step(lambda: model[2](features.detach()).square().mean() + features.argmax())
    assert estimate.unreached == [0, 1]


@PROBES
def test_a_parameter_that_is_never_read_gets_no_gradient(probe):
    model = nn.ModuleList([small_network(), nn.Linear(2, 2).double()])
    fwdgrad.Estimator(model, population=3, probe=probe).backward(loss_of(model[0]))
    assert [each.grad is None for each in model.parameters()] == [False] * 4 + [True] * 2
    before = flat(model[1].parameters())
    fwdgrad.optim.LeanES(model, 0.1, weight_decay=0.5, probe=probe).step(loss_of(model[0]))
    assert torch.equal(flat(model[1].parameters()), before)


def on_two_threads(model, other):
    def loss():
        with ThreadPoolExecutor(1) as pool:
            return (model[0](batch()) + pool.submit(model[other], -batch()).result()).square()

    return loss


@PROBES
@pytest.mark.parametrize("other", [0, 1])
def test_a_layer_on_another_thread_is_perturbed_by_a_loop(probe, other):
    model = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)]).double()
    with pytest.warns(fwdgrad.FallbackWarning, match="another thread"):
        assert_slopes_are_backprops(model, lambda: on_two_threads(model, other)().mean(), probe)


def test_methods_that_cannot_loop_refuse_a_layer_on_another_thread():
    model = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)]).double()
    losses, before = on_two_threads(model, 1), flat(model.parameters())
    with pytest.raises(ValueError, match="another thread"):
        fwdgrad.optim.LeanES(model, 0.1).step(lambda: losses().mean())
    with pytest.raises(ValueError, match="another thread"):
        fwdgrad.Estimator(model, method="fg-activation").estimate(lambda: losses().sum(1))
    assert torch.equal(flat(model.parameters()), before)


def test_es_refuses_an_array_that_was_taken_before_the_closure():
    x, y = torch.ones(3).double(), torch.ones(3).double()
    array = y.numpy()
    estimator = fwdgrad.Estimator({"x": x, "y": y}, population=2, probe=ES)
    with pytest.raises(ValueError, match="reads y through an array"):
        estimator.estimate(lambda: x.square().sum() + float(array.sum()))
    assert y.eq(1).all()


@PROBES
def test_a_parameters_hooks_act_on_its_estimate(probe):
    table, accumulated = nn.Embedding(4, 2).double(), []
    table.weight.register_hook(lambda g: g * torch.tensor([[0], [0], [1], [1]]))
    table.weight.register_post_accumulate_grad_hook(lambda w: accumulated.append(w.grad.clone()))

    def loss():
        return table(torch.arange(4)).square().sum()

    estimator = fwdgrad.Estimator(table, population=3, probe=probe)
    estimator.backward(loss)
    assert accumulated[0].any(1).tolist() == [False, False, True, True]
    assert fwdgrad.check(estimator, loss)
    before = table.weight.detach().clone()
    fwdgrad.optim.LeanES(table, 0.1, probe=probe).step(loss)
    assert table.weight.ne(before).any(1).tolist() == [False, False, True, True]


@WAYS
@pytest.mark.parametrize("asks_first", [False, True])
def test_a_hook_on_an_activation_is_refused_if_it_changes_the_gradient(make, asks_first):
    model = small_network()

    def loss(hook):
        features = model[0](batch())
        if features.requires_grad or not asks_first:
            features.register_hook(hook)
        return model[1:](features).square().mean()

    for hook in (torch.neg, torch.relu, lambda gradient: gradient.clamp(-5, 5)):
        with pytest.raises(RuntimeError, match=r"backward hook|register a hook"):
            make(model)(functools.partial(loss, hook))
    if asks_first:
        assert make(model)(lambda: loss(lambda gradient: None)).slopes.all()


@pytest.mark.parametrize(("knows_the_module", "steps"), [(True, 1), (False, 100)])
def test_a_modules_backward_hook_is_refused_although_it_comes_late(knows_the_module, steps):
    model = small_network()
    estimator = fwdgrad.Estimator(model if knows_the_module else model.parameters())
    estimator.estimate(loss_of(model))
    model[2].register_full_backward_hook(lambda module, inputs, outputs: (-inputs[0],))
    with pytest.raises(RuntimeError, match="backward hook"):
        for _ in range(steps):
            estimator.estimate(loss_of(model))


@pytest.mark.parametrize("seed", range(10))
def test_rounding_in_a_loss_near_zero_is_not_taken_for_another_thread(seed):
    torch.manual_seed(seed)
    model = nn.RNN(4, 64, batch_first=True)
    inputs, weights = torch.randn(3, 6, 4), torch.randn(3, 6, 64)

    def loss():
        return (model(inputs)[0].log_softmax(2) * (weights - weights.mean())).mean()

    assert not fwdgrad.Estimator(model, population=2).estimate(loss).loop_reason


@pytest.mark.filterwarnings("ignore")
def test_fg_refuses_a_quantised_layer_that_drops_tangents():
    model = torch.ao.quantization.quantize_dynamic(small_network().float(), {"2"})
    with pytest.raises(NotImplementedError, match="linear_dynamic"):
        fwdgrad.Estimator(model, population=2).estimate(lambda: model(batch().float()).sum())


def test_a_modules_attributes_advance_once_although_only_tensors_were_given():
    class Counting(nn.Linear):
        calls = 0

        def forward(self, inputs):
            self.calls += 1
            return super().forward(inputs) * self.calls

    model = Counting(4, 1).double()
    optimizer = fwdgrad.optim.LeanES([{"params": model.parameters()}], 1e-3, population=4)
    for calls in (1, 2):
        optimizer.step(loss_of(model))
        assert model.calls == calls
    assert not torch.nn.modules.module._global_forward_pre_hooks


def test_the_check_that_a_loss_repeats_runs_again_for_another_mode():
    class Augmenting(nn.Linear):
        def forward(self, inputs):
            noise = generator.normal(0, self.training, inputs.shape)
            return super().forward(inputs + torch.from_numpy(noise))

    generator, model = numpy.random.default_rng(0), Augmenting(4, 1).double().eval()
    optimizer = fwdgrad.optim.LeanES(model, 1e-3, population=8)
    optimizer.step(loss_of(model))
    before = flat(model.train().parameters())
    with pytest.raises(ValueError, match="does not repeat"):
        optimizer.step(loss_of(model))
    assert torch.equal(flat(model.parameters()), before)


@pytest.mark.parametrize("population", [1, 50])
def test_pure_noise_is_refused_for_every_seed(population):
    for seed in range(30):
        draw, x = random.Random(seed).gauss, torch.ones(1)
        estimator = fwdgrad.Estimator([x], probe=ES, population=population, seed=seed)
        with pytest.raises(ValueError, match="does not repeat"):
            estimator.estimate(lambda x=x, draw=draw: x.sum() + draw(0, 1))


def test_activations_refuse_a_batch_that_the_closure_draws():
    model, draw = small_network(), random.Random(0)
    estimator = fwdgrad.Estimator(model, method="fg-activation", population=2)
    with pytest.raises(ValueError, match="does not repeat"):
        estimator.estimate(lambda: model(batch(99)[draw.sample(range(99), 4)]).sum(1))


@pytest.mark.filterwarnings("ignore::fwdgrad.FallbackWarning")
def test_no_grad_holds_beside_a_gradient_penalty_and_after_one():
    model = small_network()

    def bootstrapped():
        with torch.no_grad():
            target = 1 + model(-batch())
        return (model(batch()) - target).square().mean()

    def penalised():
        inputs = batch().requires_grad_()
        (slopes,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return slopes.square().mean() + bootstrapped()

    estimator = fwdgrad.Estimator(model, population=3)
    for loss in (penalised, bootstrapped, penalised):
        gradient = flat(torch.autograd.grad(loss(), list(model.parameters())))
        expected = estimator.directions().project(gradient)
        estimate = estimator.estimate(loss)
        assert torch.allclose(estimate.slopes, expected)
        assert not estimate.slopes.requires_grad


@pytest.mark.filterwarnings("ignore::fwdgrad.FallbackWarning")
def test_a_link_between_two_examples_is_found_in_the_step_that_first_has_it():
    model, edges = nn.Linear(4, 1).double(), torch.eye(100).double()
    estimator = fwdgrad.Estimator(model, method="fg-activation", population=2)
    for linked in [0, 0, 1] * 4:
        edges[3, 7] = linked
        estimate = estimator.estimate(lambda: (edges @ model(batch(100))).square().sum(1))
        assert estimate.per_example != linked


def test_examples_that_the_operators_keep_apart_cost_no_test():
    model, calls = small_network(), []

    def losses():
        calls.append(None)
        return nn.functional.cross_entropy(model(batch()), torch.arange(6) % 3, reduction="none")

    estimator = fwdgrad.Estimator(model, method="fg-activation", population=2)
    for _ in range(3):
        calls.clear()
        assert estimator.estimate(losses).per_example
    assert len(calls) == 2  # One finds the layers, and one measures.


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_another_threads_random_numbers_never_repeat(dropout):
    x, drawn, masks = torch.ones(30), [], set()

    def loss():
        loader = threading.Thread(target=lambda: drawn.append(int(torch.randint(2**60, ()))))
        first = nn.functional.dropout(torch.ones(30), dropout)
        loader.start()
        loader.join()
        second = nn.functional.dropout(first, dropout)
        masks.add(tuple(second.tolist()))
        return (x * second).square().sum()

    fwdgrad.optim.LeanES([x], 1e-3, population=4).step(loss)
    assert len(set(drawn)) == len(drawn)
    assert len(masks) == 1


def test_ctrl_c_in_the_pass_that_moves_the_weights_leaves_a_whole_step():
    def run(stop_at):
        model, calls = small_network(), []

        def losses():
            calls.append(None)
            hidden = model[:2](batch(50))
            if len(calls) == stop_at:
                signal.default_int_handler(signal.SIGINT, None)
            return model[2](hidden).square().mean(1)

        options = {"perturb": "activations", "credit": fwdgrad.OwnCredit(), "memory_budget": 1}
        try:
            fwdgrad.optim.LeanES(model, 1e-4, **options).step(losses)
        except KeyboardInterrupt:
            calls.clear()
        return len(calls), flat(model.parameters()) - flat(small_network().parameters())

    calls, whole = run(stop_at=None)
    interrupted, move = run(stop_at=calls)
    assert interrupted == 0
    # The last layer's inputs come from a first layer that has already moved by about 1e-4.
    assert (move - whole).norm() < 1e-3 * whole.norm()
