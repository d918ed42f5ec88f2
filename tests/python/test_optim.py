"""The optimisers are torch.optim's kind, and resume bit for bit."""

import math

import pytest
import torch

import fwdgrad
from fwdgrad import optim
from support import ES, batch, flat, loss_of, small_network, through_file


def in_groups(model):
    return [
        {"params": model[0].parameters(), "lr": 0.02, "weight_decay": 0.5},
        {"params": model[2].parameters()},
    ]


@pytest.mark.filterwarnings("error")
def test_lean_es_with_groups_and_a_scheduler_takes_the_steps_of_sgd():
    lean_model, model = small_network(), small_network()
    lean = optim.LeanES(in_groups(lean_model), lr=0.1, population=2, probe=ES)
    sgd = torch.optim.SGD(in_groups(model), lr=0.1)
    estimator = fwdgrad.Estimator(model, population=2, probe=ES)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (lean, sgd)]
    for _ in range(3):
        assert lean.descend(loss_of(lean_model)).gradients == []
        sgd.zero_grad()
        estimator.backward(loss_of(model))
        sgd.step()
        for scheduler in schedulers:
            scheduler.step()
    torch.testing.assert_close(flat(lean_model.parameters()), flat(model.parameters()))
    assert all(parameter.grad is None for parameter in lean_model.parameters())


def test_bfg_along_the_true_gradient_is_sgd_and_runs_its_hooks_once():
    biased_model, model = small_network(), small_network()
    sgd = torch.optim.SGD(in_groups(model), lr=0.1, momentum=0.9)
    bfg = optim.BFG(
        in_groups(biased_model),
        lr=0.1,
        momentum=0.9,
        guess=fwdgrad.SyntheticGuess(fwdgrad.true_gradient_oracle),
    )
    hooked = []
    bfg.register_step_post_hook(lambda *_: hooked.append(1))
    for _ in range(3):
        bfg.step(loss_of(biased_model))
        sgd.zero_grad()
        loss_of(model)().backward()
        sgd.step()
    torch.testing.assert_close(flat(biased_model.parameters()), flat(model.parameters()))
    assert len(hooked) == 3


def decay():
    return fwdgrad.Hyperparameters([fwdgrad.Hyperparameter("decay", 0.5, low=0.1, high=1)])


OPTIMISERS = {
    "SGD": lambda model, _: optim.SGD(model, lr=0.1, momentum=0.9),
    "Adam": lambda model, _: optim.Adam(model),
    "Momentum": lambda model, _: optim.Momentum(model, lr=0.1),
    "LeanES": lambda model, _: optim.LeanES(model, lr=0.01, sigma=0.01),
    "BFG": lambda model, _: optim.BFG(model, lr=0.1, momentum=0.5, method="fg+bootstrap"),
    "GLDSearch": lambda model, _: optim.GLDSearch(model, min_radius=0.01),
    "GLDFast": lambda model, _: optim.GLDFast(model, condition_number=4),
    "Joint": lambda model, tuned: optim.JointDescent(torch.optim.Adam(model.parameters()), tuned),
    "Joint, FG": lambda model, tuned: optim.JointDescent(
        optim.Momentum(model, lr=0.1), tuned, feed=fwdgrad.Estimator(model, method="fg+bias")
    ),
    "Joint, lean": lambda model, tuned: optim.JointDescent(optim.LeanES(model, lr=0.01), tuned),
    "Accelerated": lambda model, tuned: optim.AcceleratedJointDescent(
        model, tuned, strong_convexity=0.1, smoothness=1
    ),
}


class Run:
    def __init__(self, name):
        self.model, self.tuned = small_network(), decay()
        self.optimizer = OPTIMISERS[name](self.model, self.tuned)

    def loss(self):
        return loss_of(self.model)() + self.tuned["decay"] * self.model[0].weight.square().sum()

    def steps(self, count):
        for _ in range(count):
            if isinstance(self.optimizer, optim.EstimatingSGD | optim.ClosureOptimizer):
                self.optimizer.step(self.loss)
            else:
                self.optimizer.zero_grad()
                self.loss().backward()
                self.optimizer.step()
        return flat(self.model.parameters()).tolist(), self.tuned["decay"]


@pytest.mark.parametrize("name", OPTIMISERS)
def test_an_optimiser_descends_and_resumes_bit_for_bit(name):
    run, resumed = Run(name), Run(name)
    assert isinstance(run.optimizer, torch.optim.Optimizer)
    start = run.loss()
    run.steps(8)
    saved = through_file({"model": run.model.state_dict(), "optim": run.optimizer.state_dict()})
    assert saved["optim"]["fwdgrad_format"] == 1
    resumed.model.load_state_dict(saved["model"])
    resumed.optimizer.load_state_dict(saved["optim"])
    assert resumed.steps(8) == run.steps(8)
    assert run.loss() < start


def test_a_state_dict_that_does_not_fit_is_refused():
    lean = optim.LeanES(small_network(), lr=0.1)
    state = lean.state_dict()
    for wrong, message in [
        (state | {"fwdgrad_format": 2}, "Upgrade"),
        (optim.SGD(small_network(), lr=1).state_dict(), r"class fwdgrad\.optim\.SGD"),
        (optim.LeanES(torch.ones(2), lr=1).state_dict(), "shapes"),
        (torch.optim.SGD(small_network().parameters()).state_dict(), "not saved by"),
    ]:
        with pytest.raises(ValueError, match=message):
            lean.load_state_dict(wrong)
    assert lean.state_dict() == state


@pytest.mark.parametrize("name", ["LeanES", "BFG", "GLDSearch", "Joint, FG"])
def test_a_damaged_state_dict_is_refused_and_changes_nothing(name):
    trained, run, twin = Run(name), Run(name), Run(name)
    trained.steps(6)
    state = trained.optimizer.state_dict()
    inner = state["fwdgrad_state"]
    for wrong, key in [
        ({k: v for k, v in state.items() if k != "param_groups"}, "param_groups"),
        (state | {"fwdgrad_state": inner | {"seed": 1.0}}, "seed"),
        (state | {"fwdgrad_state": {k: v for k, v in inner.items() if k != "seed"}}, "seed"),
        (state | {"param_groups": []}, "groups"),
    ]:
        with pytest.raises(ValueError, match=key):
            run.optimizer.load_state_dict(wrong)
    assert run.steps(4) == twin.steps(4)


def test_misuse_is_refused():
    model = small_network()
    lean = optim.LeanES(model, lr=0.1)
    with pytest.raises(TypeError, match="closure"):
        lean.step()
    with pytest.raises(ValueError, match="no parameter group can be added"):
        lean.add_param_group({"params": [torch.ones(1)]})
    with pytest.raises(ValueError, match="lr must be finite"):
        optim.LeanES(model, lr=math.nan)
    with pytest.raises(ValueError, match="a group cannot set sigma"):
        optim.LeanES([{"params": model.parameters(), "sigma": 1}], lr=0.1)
    with pytest.raises(TypeError, match="momentum needs a copy"):
        optim.LeanES(model, lr=0.1, momentum=0.9)
    with pytest.raises(ValueError, match="must hold a guess"):
        optim.BFG(model, lr=0.1)
    with pytest.raises(ValueError, match="beta"):
        optim.Momentum(model, lr=0.1, beta=0)


def test_each_problem_may_have_its_own_rate():
    x = torch.ones(2, 3)
    x.grad = torch.ones(2, 3)
    optim.step_with_learning_rates(optim.SGD(x, lr=1), torch.tensor([0.25, 0.5]))
    assert x.tolist() == [[0.75] * 3, [0.5] * 3]


@pytest.mark.parametrize("trainer", [torch.optim.SGD, torch.optim.LBFGS])
def test_joint_descent_counts_a_failed_step_and_keeps_the_weights(trainer):
    model = small_network()
    before = flat(model.parameters())
    joint = optim.JointDescent(trainer(model.parameters()), decay(), train_probability=0.999)
    assert joint.descend(lambda: loss_of(model)() * math.nan) == math.inf
    assert joint.evaluations == optim.Evaluations(values=0, gradients=1, failures=1)
    with pytest.raises(ZeroDivisionError):
        joint.step(lambda: 1 / 0)
    assert torch.equal(flat(model.parameters()), before)


def test_a_feed_may_be_a_function_and_a_hyperparameter_is_applied():
    applied = []
    tuned = fwdgrad.Hyperparameters([fwdgrad.Hyperparameter("y", 3, apply=applied.append)])
    x = torch.zeros(1, requires_grad=True)

    def feed(objective):
        x.grad = 2 * (x.detach() - 1)
        return objective().detach()

    joint = optim.JointDescent(optim.SGD(x, lr=0.5), tuned, feed=feed)
    for _ in range(60):
        joint.step(lambda: (x - 1).square().sum() + (tuned["y"] - 2) ** 2)
    assert (x.item(), tuned["y"]) == pytest.approx((1, 2), abs=1e-3)
    assert (applied[0], applied[-1]) == (3, tuned["y"])


def test_the_look_ahead_tuner_raises_a_small_rate_and_resumes():
    def tuner_of(model):
        adam = torch.optim.Adam(model.parameters(), lr=1e-5)
        return optim.LookAheadTuner(model, adam, budget=400, train_probability=0.9), adam

    def steps(tuner, model, count):
        def validation():
            assert not model.training
            return model(batch()).square().mean()

        moves = [tuner.step(lambda _: loss_of(model), lambda _: validation) for _ in range(count)]
        assert model.training
        return moves

    model, twin = small_network(), small_network()
    (tuner, adam), (resumed, _) = tuner_of(model), tuner_of(twin)
    assert steps(tuner, model, 12)[0].move == "warm_up"
    assert adam.param_groups[0]["lr"] == tuner.learning_rate > 1e-3
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(through_file(tuner.state_dict()))
    assert steps(resumed, twin, 10) == steps(tuner, model, 10)
    assert not tuner.finished
