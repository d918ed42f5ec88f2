"""What a Python closure may do, and what is refused by name."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fwdgrad
from support import ES, FG, assert_slopes_are_backprops, batch, flat, loss_of, small_network

both_probes = pytest.mark.parametrize("probe", [FG, ES], ids=["fg", "es"])
may_loop = pytest.mark.filterwarnings("ignore::fwdgrad.FallbackWarning")


@both_probes
def test_slopes_equal_backprops_without_a_loop(probe):
    model = small_network()
    assert not assert_slopes_are_backprops(model, loss_of(model), probe).looped


def with_item(model):
    outputs = model(batch())
    return outputs.square().mean() if outputs.sum().item() < 100 else outputs.sum()


def with_mask(model):
    outputs = model(batch())
    return outputs[outputs > 0].square().sum()


@pytest.mark.parametrize("loss", [with_item, with_mask])
def test_what_cannot_be_batched_loops_and_warns_once(loss):
    model = small_network()
    with pytest.warns(fwdgrad.FallbackWarning):
        assert assert_slopes_are_backprops(model, lambda: loss(model), ES).looped

    estimator = fwdgrad.Estimator(model, population=3, probe=ES)
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        for _ in range(3):
            estimator.backward(lambda: loss(model))
    (warning,) = given
    assert warning.filename == __file__
    assert "one at a time" in str(warning.message)
    assert "vmap" in str(warning.message)


@may_loop
@pytest.mark.parametrize("loss", [with_item, with_mask])
def test_fg_is_exact_through_item_and_masks(loss):
    model = small_network()
    assert_slopes_are_backprops(model, lambda: loss(model), FG)


def test_a_loop_that_was_asked_for_gives_no_warning():
    model = small_network()
    assert assert_slopes_are_backprops(model, lambda: with_item(model), ES, batched=False).looped


@may_loop
@pytest.mark.parametrize(
    "values_of",
    [lambda x: x.tolist(), lambda x: x.detach().numpy(), lambda x: x.data.numpy()],
    ids=["tolist", "numpy", "data"],
)
@pytest.mark.parametrize("lean", [False, True])
def test_es_follows_weights_that_are_read_outside_pytorch(values_of, lean):
    x = nn.Parameter(torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64))

    def loss():
        return x[0] + sum(value**2 for value in values_of(x))

    expected = fwdgrad.Estimator([x], population=3).estimate(lambda: x[0] + x.square().sum())
    if lean:
        estimate = fwdgrad.optim.LeanES([x], lr=0, population=3, probe=ES).descend(loss)
    else:
        estimate = fwdgrad.Estimator([x], population=3, probe=ES).estimate(loss)
    torch.testing.assert_close(estimate.slopes, expected.slopes)


def test_a_closure_may_return_a_number():
    model = small_network()
    loss = loss_of(model)
    assert_slopes_are_backprops(model, lambda: loss().item(), ES, reference=loss, batched=False)


class StraightThrough(torch.autograd.Function):
    """Its derivative is not that of its forward, so a result shows which was used."""

    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient

    @staticmethod
    def jvp(ctx, tangent):
        return tangent


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient

    @staticmethod
    def jvp(ctx, tangent):
        return 3 * ctx.saved_tensors[0] ** 2 * tangent


class NoJvp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


@may_loop
@pytest.mark.parametrize(
    ("function", "probe"), [(StraightThrough, FG), (Cube, FG), (Cube, ES), (NoJvp, ES)]
)
def test_a_custom_function_works_on_activations_and_on_weights(function, probe):
    model = small_network()

    def loss():
        return (
            function.apply(3 * model(batch())).sin().sum() + function.apply(model[0].weight).sum()
        )

    assert_slopes_are_backprops(model, loss, probe)


def test_fg_names_a_function_without_a_jvp():
    model = small_network()
    with pytest.raises(NotImplementedError, match=r"Function<NoJvp>.*fwdgrad\.Antithetic"):
        fwdgrad.Estimator(model, population=3).estimate(lambda: NoJvp.apply(model(batch())).sum())


@torch.library.custom_op("fwdgrad_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


double.register_autograd(lambda _, gradient: 2 * gradient)


def test_a_custom_operator_works_for_es_and_is_named_for_fg():
    model = small_network()

    def loss():
        return double(model(batch())).square().sum() + model[0].weight.sum()

    assert_slopes_are_backprops(model, loss, ES)
    with pytest.raises(NotImplementedError, match="fwdgrad_tests::double drops its tangents"):
        fwdgrad.Estimator(model, population=3).estimate(loss)


@both_probes
def test_cond_is_refused_by_name(probe):
    model = small_network()

    def loss():
        outputs = model(batch())
        return torch.cond(outputs.sum() > 0, torch.sin, torch.cos, (outputs,)).sum()

    with pytest.raises(RuntimeError, match=r"calls torch\.cond"):
        fwdgrad.Estimator(model, population=3, probe=probe).estimate(loss)


@may_loop
@both_probes
def test_checkpointing_works(probe):
    model = small_network()
    estimate = assert_slopes_are_backprops(
        model, lambda: checkpoint(model, batch(), use_reentrant=False).square().sum(), probe
    )
    assert not estimate.looped or torch.__version__ < "2.14"


def by_func_grad(model):
    return torch.func.grad(lambda inputs: model(inputs).sum())(batch())


def by_jacrev(model):
    return torch.func.vmap(torch.func.jacrev(model))(batch())


def by_autograd(model):
    with torch.enable_grad():
        inputs = batch().requires_grad_()
        return torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)[0]


OUTSIDE = batch()[0].requires_grad_()


def by_functional(model):
    return torch.autograd.functional.jacobian(model, OUTSIDE, create_graph=True)


def vmap_over_a_weight(model):
    return torch.vmap(torch.sin)(model[0].weight)


def grad_in_the_weights(model):
    def loss(weights):
        return torch.func.functional_call(model, weights, batch()).square().sum()

    return torch.func.grad(loss)(dict(model.named_parameters()))["0.weight"]


@may_loop
@both_probes
@pytest.mark.parametrize(
    "term",
    [by_func_grad, by_jacrev, by_autograd, by_functional, vmap_over_a_weight, grad_in_the_weights],
)
def test_a_closure_may_differentiate_and_transform(term, probe):
    model = small_network()

    def loss():
        return loss_of(model)() + term(model).square().sum()

    estimate = assert_slopes_are_backprops(model, loss, probe)
    torch.testing.assert_close(estimate.loss, loss().detach())

    lean = fwdgrad.optim.LeanES(model, lr=0, population=3, probe=ES, seed=7)
    if term in (vmap_over_a_weight, grad_in_the_weights):
        with pytest.raises(RuntimeError, match=r"passes 0\.weight itself"):
            lean.step(loss)
    else:
        torch.testing.assert_close(lean.descend(loss).slopes, estimate.slopes)


@may_loop
def test_fg_is_exact_through_spectral_norm_in_training():
    model = small_network()
    nn.utils.parametrizations.spectral_norm(model[2], n_power_iterations=50)
    assert_slopes_are_backprops(model, loss_of(model), FG)


@pytest.mark.parametrize("batched", [True, False])
def test_fg_takes_what_runs_under_no_grad_as_a_constant(batched):
    model = small_network()

    def loss():
        outputs = model(batch())
        with torch.no_grad():
            target = model(batch().flip(0))
            first_row = outputs[0]
        return (outputs * first_row - target).square().mean()

    assert_slopes_are_backprops(model, loss, FG, batched=batched)
    with pytest.raises(ValueError, match=r"torch\.no_grad"):
        fwdgrad.Estimator(model).estimate(torch.no_grad()(loss))


@may_loop
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_reentrant_checkpointing_works_for_es_and_is_named_for_fg():
    model = small_network()

    def loss():
        return checkpoint(model[1:], model[0](batch()), use_reentrant=True).square().sum()

    assert_slopes_are_backprops(model, loss, ES, reference=lambda: model(batch()).square().sum())
    with pytest.raises(NotImplementedError, match="CheckpointFunction"):
        fwdgrad.Estimator(model, population=3).estimate(loss)


@pytest.mark.parametrize("probe", [FG, fwdgrad.Antithetic(0.05)], ids=["fg", "es"])
def test_autocast_works(probe):
    model = small_network().float()

    def loss():
        with torch.autocast("cpu", torch.bfloat16):
            outputs = model(batch().float())
        assert outputs.dtype == torch.bfloat16
        return outputs.float().square().mean()

    # bfloat16 keeps 8 bits.
    assert_slopes_are_backprops(model, loss, probe, tolerance=0.1)


@both_probes
def test_hooks_run_and_are_left_with_a_plain_pass(probe):
    model = small_network()
    seen = {}
    model[0].register_forward_hook(lambda _, inputs, output: 2 * output)
    model[2].register_forward_pre_hook(lambda _, inputs: seen.update(hidden=inputs[0]))
    assert_slopes_are_backprops(model, loss_of(model), probe)

    fwdgrad.Estimator(model, population=3, probe=probe).estimate(loss_of(model))
    assert torch.equal(seen["hidden"], model[:2](batch()))


@both_probes
def test_a_compiled_module_runs_uncompiled_and_only_for_the_estimate(probe):
    model = small_network()
    runs = []

    def backend(graph, _):
        return lambda *inputs: (runs.append(1), graph(*inputs))[1]

    compiled = torch.compile(model, backend=backend)
    compiled(batch())
    assert_slopes_are_backprops(compiled, loss_of(compiled), probe, reference=loss_of(model))
    assert len(runs) == 1
    compiled(batch())
    assert len(runs) == 2


def test_a_step_may_be_taken_inside_a_compiled_function():
    model = small_network()
    estimator = fwdgrad.Estimator(model, population=3)
    step = torch.compile(lambda: estimator.estimate(loss_of(model)).slopes, backend="eager")
    expected = fwdgrad.Estimator(model, population=3).estimate(loss_of(model)).slopes
    assert torch.equal(step(), expected)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="PyTorch 2.16 removed it.")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@both_probes
def test_a_scripted_module_works_after_it_was_optimised(probe):
    scripted = torch.jit.script(small_network())
    for _ in range(4):
        scripted(batch())
    assert_slopes_are_backprops(scripted, loss_of(scripted), probe)


class Remembering(nn.Module):
    """It keeps state in each way that no operator shows."""

    def __init__(self):
        super().__init__()
        self.inner = small_network()
        self.calls = 0
        self.history = []
        self.register_buffer("mean", torch.zeros(3, dtype=torch.float64))

    def forward(self, inputs):
        self.calls += 1
        outputs = self.inner(inputs) * self.calls - self.mean
        self.mean = 0.9 * self.mean + 0.1 * outputs.detach().mean(0)
        self.history.append(outputs.detach())
        return outputs


@both_probes
def test_a_modules_attributes_advance_as_in_one_pass(probe):
    probed, plain = Remembering(), Remembering()
    estimator = fwdgrad.Estimator(probed, population=4, chunk_size=2, probe=probe)
    for _ in range(2):
        directions = estimator.directions()
        slopes = estimator.estimate(loss_of(probed)).slopes
        gradient = flat(torch.autograd.grad(loss_of(plain)(), list(plain.parameters())))
        torch.testing.assert_close(slopes, directions.project(gradient))
    assert probed.calls == 2
    assert torch.equal(probed.mean, plain.mean)
    assert torch.equal(flat(probed.history), flat(plain.history))


def test_tensors_in_a_reference_cycle_do_not_count_as_kept():
    model = small_network()

    def loss():
        cycle = [model(batch())]
        cycle.append(cycle)
        return cycle[0].square().mean()

    assert not assert_slopes_are_backprops(model, loss, ES).looped


def test_a_list_outside_the_module_that_keeps_every_call_is_refused():
    model = small_network()
    kept = []

    def loss():
        kept.append(loss_of(model)())
        return kept[-1]

    with pytest.raises(ValueError, match=r"keeps a tensor.*batched=False"):
        fwdgrad.Estimator(model, population=3, probe=ES).estimate(loss)


@both_probes
@may_loop
def test_a_closure_may_clamp_its_weights(probe):
    model = small_network()

    def loss():
        with torch.no_grad():
            model[0].weight.clamp_(-0.2, 0.2)
        return loss_of(model)()

    assert_slopes_are_backprops(model, loss, probe)
    assert model[0].weight.abs().max() == 0.2


def test_examples_that_share_a_slope_warn_with_the_reason():
    model = small_network()
    estimator = fwdgrad.Estimator(model, perturb="activations")
    assert estimator.estimate(lambda: model(batch()).square().sum(1)).per_example
    with pytest.warns(fwdgrad.FallbackWarning, match=r"share one slope.*returns one loss"):
        estimator.estimate(loss_of(model))
    estimator.estimate(loss_of(model))

    model.append(nn.BatchNorm1d(3, affine=False).double())
    with pytest.warns(fwdgrad.FallbackWarning, match=r"share one slope.*interact"):
        fwdgrad.Estimator(model, perturb="activations").estimate(
            lambda: model(batch()).square().sum(1)
        )


class Routed(torch.nn.Module):
    """Sends the expert only the examples whose gate is open, which noise on the gate changes."""

    def __init__(self):
        super().__init__()
        self.gate, self.expert, self.unused = (torch.nn.Linear(6, 2) for _ in range(3))
        self.register_buffer("inputs", torch.randn(5, 6))
        # Any noise decides the first example's gate, and its output has no effect on the loss.
        self.inputs[0] = 0
        torch.nn.init.zeros_(self.gate.bias)

    def forward(self):
        gates = self.gate(self.inputs)
        chosen = self.inputs[gates[:, 0] > 0]
        return gates.sin().sum() + (self.expert(chosen).sum(1) * chosen[:, 0]).sum()


@pytest.mark.filterwarnings("ignore::fwdgrad.FallbackWarning")
def test_a_layer_that_noise_reshapes_takes_weight_noise_and_an_unused_one_no_grad():
    torch.manual_seed(0)
    model = Routed().double()
    expected = torch.autograd.grad(model(), [model.gate.weight, model.expert.weight])
    estimator = fwdgrad.Estimator(model, method="es-activation", population=2000, sigma=1e-4)
    estimate = estimator.backward(model)
    assert (estimate.with_weight_noise, estimate.unreached) == ([2, 3], [4, 5])
    assert model.unused.weight.grad is None
    for layer, gradient in zip((model.gate, model.expert), expected, strict=True):
        assert (layer.weight.grad - gradient).norm() < 0.35 * gradient.norm()
