"""The estimator's interface, the diagnostics and the theory."""

import copy
import gc
import inspect
import pickle
import typing
import weakref

import pytest
import torch

import fwdgrad
from fwdgrad import theory
from support import ES, batch, flat, loss_of, small_network, through_file


def test_backward_adds_the_mean_of_slopes_times_directions_to_grad():
    model = small_network()
    estimator = fwdgrad.Estimator(model, population=5, seed=7)
    directions = estimator.directions()
    first = estimator.backward(loss_of(model))
    torch.testing.assert_close(first.dense(), directions.dense().t() @ first.slopes / 5)
    second = estimator.backward(loss_of(model))
    assert torch.equal(flat(p.grad for p in model.parameters()), first.dense() + second.dense())
    estimator.step = 0
    assert torch.equal(estimator.estimate(loss_of(model)).dense(), first.dense())


@pytest.mark.parametrize(
    "form",
    [
        torch.nn.Module.parameters,
        torch.nn.Module.named_parameters,
        lambda m: dict(m.named_parameters()),
    ],
)
def test_tensors_in_any_form_give_what_the_module_does(form):
    model = small_network()
    expected = fwdgrad.Estimator(model).estimate(loss_of(model)).dense()
    assert torch.equal(fwdgrad.Estimator(form(model)).estimate(loss_of(model)).dense(), expected)


def test_plain_tensors_are_all_trained_but_a_frozen_module_is_refused():
    x = torch.ones(3, 4)
    estimate = fwdgrad.Estimator(x, problem_dims=1).backward(lambda: x.square().sum(1))
    assert estimate.loss.shape == (3,)
    assert torch.equal(x.grad, estimate.gradients[0])
    frozen = small_network().requires_grad_(False)
    with pytest.raises(ValueError, match="frozen"):
        fwdgrad.Estimator(frozen).estimate(loss_of(frozen))


def test_keywords_replace_a_named_methods_choices():
    model = small_network()
    options = fwdgrad.Estimator(model, method="es-activation", sigma=0.5, chunk_size=2).options
    assert options["probe"] == fwdgrad.Antithetic(0.5)
    assert (options["perturb"], options["chunk_size"]) == ("activations", 2)
    guess = fwdgrad.method_options("fg+bias", model, population=3)["guess"]
    assert isinstance(guess, fwdgrad.LearnedGuess)
    assert guess.beta == fwdgrad.guess_beta("fg+bias", model, population=3)
    assert fwdgrad.is_unbiased(method="fg+learned")
    assert not fwdgrad.is_unbiased(probe=ES, rule=fwdgrad.CentredRanks())
    assert not fwdgrad.named_method("bfg").forward_only


def test_ask_and_tell_give_the_estimate_of_backward():
    model = small_network()
    expected = fwdgrad.Estimator(model, population=3, probe=ES).estimate(loss_of(model))
    estimator = fwdgrad.Estimator(model, population=3, probe=ES)
    candidates = estimator.ask()
    assert torch.equal(torch.stack([flat(each) for each in candidates]), candidates.dense())
    assert torch.equal(flat(candidates[-1]), flat(candidates[4:][1]))
    losses = [candidates.evaluate(index, loss_of(model)) for index in range(len(candidates))]
    torch.testing.assert_close(estimator.tell(candidates, losses).dense(), expected.dense())
    with pytest.raises(ValueError, match="Tell once"):
        estimator.tell(candidates, losses)


@pytest.mark.parametrize("method", [method.name for method in fwdgrad.NAMED_METHODS])
def test_a_state_dict_resumes_bit_for_bit(method):
    mlp = fwdgrad.Mlp([4, 5, 3]).double()
    objective = mlp.cross_entropy(batch(), torch.arange(6) % 3)
    first = fwdgrad.Estimator(mlp, method=method, population=3, seed=2**64 - 1)
    for _ in range(2):
        first.estimate(objective)
    state = first.state_dict()
    expected = first.estimate(objective).dense()
    resumed = fwdgrad.Estimator(mlp, method=method, population=3)
    resumed.load_state_dict(through_file(state))
    assert torch.equal(resumed.estimate(objective).dense(), expected)


def test_a_state_dict_that_does_not_fit_is_refused():
    estimator = fwdgrad.Estimator(small_network(), seed=3)
    state = estimator.state_dict()
    for wrong, message in [
        (state | {"fwdgrad_format": 99}, "Upgrade"),
        (fwdgrad.Estimator(torch.ones(2)).state_dict(), "shapes"),
        (fwdgrad.Estimator(small_network(), method="fg+bias").state_dict(), "holds a guess"),
        (small_network().state_dict(), "not one of fwdgrad's"),
        ({}, "not saved by"),
    ]:
        with pytest.raises(ValueError, match=message):
            estimator.load_state_dict(wrong)
    assert estimator.state_dict() == state


def test_a_module_that_holds_its_estimator_is_freed():
    model = small_network()
    model.estimator = fwdgrad.Estimator(model)
    model.estimator.backward(loss_of(model))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("activation", typing.get_args(fwdgrad.Activation))
def test_an_mlps_objective_is_the_loss_of_its_forward(activation):
    mlp = copy.deepcopy(fwdgrad.Mlp([4, 5, 3], activation=activation)).double()
    labels = torch.arange(6) % 3
    fused = fwdgrad.Estimator(mlp, reduced_draw=False).estimate(mlp.cross_entropy(batch(), labels))
    plain = fwdgrad.Estimator(mlp, backend="torch").estimate(
        fwdgrad.Objective.cross_entropy(lambda: mlp(batch()), labels)
    )
    assert (fused.backend, plain.backend) == ("fused", "torch")
    torch.testing.assert_close(fused.dense(), plain.dense())
    mlp.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="hook"):
        mlp.cross_entropy(batch(), labels)


def test_a_quadratics_gradient_is_backprops():
    start = torch.tensor([1.0, -2.0])
    for quadratic in [
        fwdgrad.Quadratic.spherical(start, 1),
        fwdgrad.Quadratic.diagonal(start, torch.tensor([2.0, 3.0])),
        fwdgrad.Quadratic.dense(start, torch.tensor([[2.0, 1.0], [0.0, 3.0]]), torch.ones(2)),
    ]:
        quadratic().backward()
        torch.testing.assert_close(quadratic.gradient(), quadratic.x.grad)


def test_diagnose_finds_the_variance_of_theory():
    model = small_network()
    estimator = fwdgrad.Estimator(model, population=4)
    expected = theory.variance_constant(dimension=43, population=4)
    assert expected == 11
    direct = fwdgrad.diagnose(estimator, loss_of(model), samples=300)
    assert direct.predicted_variance == pytest.approx(expected, rel=1e-12)
    assert estimator.step == 0
    by_function = fwdgrad.diagnose(
        lambda: estimator.estimate(loss_of(model)), model, loss_of(model), samples=300
    )
    for diagnosis in (direct, by_function):
        assert abs(diagnosis.variance.value - expected) < 4 * diagnosis.variance.standard_error


def test_check_names_the_parameter_that_disagrees():
    model = small_network()
    assert fwdgrad.check(fwdgrad.Estimator(model), loss_of(model))
    report = fwdgrad.check(
        fwdgrad.Estimator(model, probe=ES),
        lambda: loss_of(model)() + 9 * model[2].bias.detach().sum(),
    )
    assert report.disagreeing == ["2.bias"]
    assert "2.bias" in str(report)


def test_the_spherical_trial_of_the_exact_gradient_is_perfect():
    result = fwdgrad.spherical_trial(
        lambda x, loss: torch.autograd.grad(loss(), x)[0], dimension=9, samples=10
    )
    assert result.best_rate.value == pytest.approx(0, abs=1e-12)
    assert result.plain_best == theory.Spherical(variance=10).best()


def test_the_theory_gives_the_closed_forms():
    best = theory.Spherical(method="forward_gradient", variance=9).best()
    assert (best.learning_rate, best.rate) == pytest.approx((0.1, 0.9))
    assert theory.Diagonal(eigenvalues=[1] * 8).best().rate == pytest.approx(0.9)
    assert theory.PlBound(variance=9).best().rate == pytest.approx(0.9)
    assert theory.population_needed(rate=0.51, dimension=99) == 97
    assert [name for name in typing.get_args(theory.Method) if not theory.is_random(name)] == [
        "backprop",
        "synthetic",
        "biased",
    ]


def test_values_print_compare_and_pickle():
    guide = fwdgrad.Guide(history=3)
    assert eval(repr(guide), vars(fwdgrad)) == guide == pickle.loads(pickle.dumps(guide))
    assert guide != fwdgrad.Guide()
    with pytest.raises(AttributeError):
        guide.history = 4
    x = torch.ones(2)
    estimator = fwdgrad.Estimator(x, population=3)
    assert repr(estimator.estimate(x.sum)) == (
        "<Estimate: loss tensor(2.), slopes of shape [3], torch backend>"
    )
    assert repr(estimator) == "<Estimator of 2 values, step=1, population=3>"


def test_the_typed_keywords_are_those_of_the_library():
    library = set(fwdgrad.Estimator(torch.ones(1)).options)
    extra = {"method", "sigma", "damping", "guess_beta"}
    assert set(fwdgrad.EstimatorOptions.__annotations__) == library | extra
    joint = ("GLDSearch", "GLDFast", "JointDescent", "AcceleratedJointDescent", "LookAhead")
    for name in ("SNES", *joint):
        typed = getattr(fwdgrad.optim, name.replace("Ahead", "AheadTuner")).__init__
        (keywords,) = typing.get_args(typed.__annotations__["options"])
        native = getattr(fwdgrad._native, f"{name}Options")
        assert set(keywords.__annotations__) == set(native.__match_args__)


@pytest.mark.parametrize("module", [fwdgrad, fwdgrad.optim, theory])
def test_everything_public_has_a_docstring(module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value) or inspect.isroutine(value):
            assert value.__doc__, name
        if inspect.isclass(value):
            for member in vars(value):
                assert member.startswith("_") or getattr(value, member).__doc__, (name, member)
