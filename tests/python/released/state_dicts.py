"""A short run for each class that has a state dict."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import fwdgrad
from fwdgrad import optim
from released.values import ripples, with_fixed_weights

ES = {"probe": fwdgrad.Antithetic(sigma=0.1)}


class Problem:
    """A small regression. `target` is a hyperparameter for the classes that tune one."""

    def __init__(self):
        self.model = with_fixed_weights(fwdgrad.Mlp([2, 2, 2], activation="tanh"))
        self.parameters = list(self.model.parameters())
        target = fwdgrad.Hyperparameter(name="target", value=3, low=-5, high=5)
        self.tuned = fwdgrad.Hyperparameters([target])

    def loss(self):
        return (self.model(ripples(4, 2)) - self.tuned["target"]).square().mean()

    def weights(self):
        return torch.nn.utils.parameters_to_vector(self.parameters).detach()

    def set_weights(self, weights):
        sizes = [parameter.numel() for parameter in self.parameters]
        for parameter, values in zip(self.parameters, weights.split(sizes), strict=True):
            parameter.detach().copy_(values.view_as(parameter))

    def position(self):
        return functional.pad(self.weights(), (0, 1), value=self.tuned["target"])


class Run(NamedTuple):
    saved: Any
    """The object whose state dict is stored."""
    step: Callable[[], object]
    change_settings: Callable[[], object] = lambda: None
    """Sets what a program may set between steps. A loaded run gets that only from the file."""
    more_values: Callable[[], list[torch.Tensor]] = list
    """Returns any state that the later weights would not show."""


def sgd_step(problem, backward):
    problem.model.zero_grad()
    backward()
    torch.optim.SGD(problem.parameters, lr=0.01).step()


def estimator_run(problem, seed, **options):
    estimator = fwdgrad.Estimator(problem.model, population=4, seed=seed, **options)
    return Run(estimator, lambda: sgd_step(problem, lambda: estimator.backward(problem.loss)))


def set_sigma_run(problem, seed):
    run = estimator_run(problem, seed, **ES)
    return run._replace(change_settings=lambda: setattr(run.saved, "sigma", 0.3))


def scaled_noise_run(problem, seed):
    noise = fwdgrad.ScaledNoise([1.0])
    run = estimator_run(problem, seed, noise=noise, **ES)
    return run._replace(change_settings=lambda: setattr(noise, "scales", [2.0, 0.5, 1.5, 0.1]))


def guess_run(make_guess, problem, _seed, **options):
    """Only the guess is saved, so every step has a new estimator with the same seed."""
    guess = make_guess()
    objective = problem.model.cross_entropy(ripples(4, 2), torch.tensor([0, 1, 1, 0]))

    def backward():
        fwdgrad.Estimator(problem.model, population=4, guess=guess, **options).backward(objective)

    return Run(guess, lambda: sgd_step(problem, backward))


def head_guess_run(problem, _seed):
    """The guess learns nothing, so its state dict is only a header."""
    guess = fwdgrad.HeadBackpropGuess()
    estimator = fwdgrad.Estimator(
        problem.model, perturb="activations", guess=guess, guess_use=fwdgrad.GuessAlone()
    )
    block, head = problem.model.children()

    def losses():
        return head(ripples(4, 2) + block(ripples(4, 2))).square().mean(1)

    return Run(guess, lambda: sgd_step(problem, lambda: estimator.backward(losses)))


def persistent_run(variant, problem, seed):
    start = {"hidden": ripples(2, start=1), "count": torch.tensor(0)}
    es = fwdgrad.PersistentES(
        problem.model, windows=4, start=start, variant=variant, population=3, seed=seed, **ES
    )

    def window(state):
        hidden, count = problem.model(state["hidden"]), state["count"] + 1
        return {"hidden": hidden, "count": count}, (hidden - count).square().sum()

    step = partial(sgd_step, problem, lambda: es.backward(window))
    return Run(es, step, change_settings=lambda: setattr(es, "sigma", 0.05))


def gradient_run(make_optimizer, problem, _seed):
    optimizer = make_optimizer(problem.parameters, lr=0.01)

    def step():
        optimizer.zero_grad()
        problem.loss().backward()
        optimizer.step()

    return Run(optimizer, step)


def closure_run(optimizer, problem):
    return Run(optimizer, lambda: optimizer.step(problem.loss))


def lean_run(problem, seed):
    run = closure_run(optim.LeanES(problem.model, 0.01, population=2, seed=seed, **ES), problem)
    return run._replace(change_settings=lambda: setattr(run.saved, "sigma", 0.3))


def bfg_run(problem, seed):
    guess = fwdgrad.SyntheticGuess(fwdgrad.true_gradient_oracle, beta=0.3)
    bfg = optim.BFG(problem.model, 0.01, momentum=0.5, guess=guess, seed=seed)
    return closure_run(bfg, problem)


def snes_run(problem, seed):
    snes = optim.SNES(problem.model, sigma=0.1, seed=seed)
    return closure_run(snes, problem)._replace(
        more_values=lambda: [*snes.sigma, *snes.best, torch.tensor(snes.best_loss, dtype=float)]
    )


def feed(problem, seed):
    return {"feed": fwdgrad.Estimator(problem.model, population=2, seed=seed), "seed": seed}


def joint_run(problem, seed):
    adam = torch.optim.Adam(problem.parameters, lr=0.01)
    return closure_run(optim.JointDescent(adam, problem.tuned, **feed(problem, seed)), problem)


def accelerated_run(problem, seed):
    curvature = {"strong_convexity": 1, "smoothness": 4, "smoothing": 0.1}
    joint = optim.AcceleratedJointDescent(
        problem.parameters, problem.tuned, **curvature, **feed(problem, seed)
    )
    return closure_run(joint, problem)


def look_ahead_run(problem, seed):
    adam = optim.Adam(problem.parameters, lr=0.01)
    tuner = optim.LookAheadTuner(
        problem.model, adam, problem.tuned, coarse_rounds=1, fine_rounds=1, **feed(problem, seed)
    )
    return Run(tuner, lambda: tuner.step(lambda _: problem.loss, lambda _: problem.loss))


def search_run(search, problem, seed, **options):
    return closure_run(search(problem.model, seed=seed, **options), problem)


BOOTSTRAPPED = partial(fwdgrad.BootstrappedGuess, 0.1)

# Each takes a `Problem` and a seed, and returns a `Run`.
CASES = {
    "Estimator": estimator_run,
    "Estimator with a guess": lambda *both: estimator_run(*both, guess=BOOTSTRAPPED()),
    "Estimator with a set sigma": set_sigma_run,
    "Estimator with a guide": partial(estimator_run, guide=fwdgrad.Guide(history=2)),
    "Estimator with ScaledNoise": scaled_noise_run,
    "Estimator with SNESNoise": lambda *both: estimator_run(*both, noise=fwdgrad.SNESNoise(), **ES),
    "Estimator with PGPENoise": lambda *both: estimator_run(*both, noise=fwdgrad.PGPENoise(), **ES),
    "PersistentES, noise_reuse": partial(persistent_run, "noise_reuse"),
    "PersistentES, persistent": partial(persistent_run, "persistent"),
    "PersistentES, truncated": partial(persistent_run, "truncated"),
    "BootstrappedGuess": partial(guess_run, BOOTSTRAPPED),
    "LearnedGuess": partial(
        guess_run, partial(fwdgrad.LearnedGuess, form="diagonal_and_bias", beta=0.1)
    ),
    "SyntheticGuess": partial(
        guess_run, partial(fwdgrad.SyntheticGuess, fwdgrad.true_gradient_oracle, beta=0.3)
    ),
    "LearnedSyntheticGuess": partial(
        guess_run, fwdgrad.LearnedSyntheticGuess, perturb="activations"
    ),
    "HeadBackpropGuess": head_guess_run,
    "SGD": partial(gradient_run, partial(optim.SGD, momentum=0.5)),
    "Momentum": partial(gradient_run, optim.Momentum),
    "Adam": partial(gradient_run, optim.Adam),
    "LeanES": lean_run,
    "BFG": bfg_run,
    "SNES": snes_run,
    "GLDSearch": partial(search_run, optim.GLDSearch),
    "GLDFast": partial(search_run, optim.GLDFast, condition_number=4),
    "JointDescent": joint_run,
    "AcceleratedJointDescent": accelerated_run,
    "LookAheadTuner": look_ahead_run,
}


def values_now_and_later(problem, run):
    """Returns the run's values as they are, and after eight more steps: `[2, N]`."""

    def values():
        return torch.cat([each.flatten() for each in [problem.position(), *run.more_values()]])

    now = values()
    for _ in range(8):
        run.step()
    return torch.stack([now, values()])


def write(folder):
    stored = {}
    for name, make_run in CASES.items():
        problem = Problem()
        run = make_run(problem, 1)
        for step in range(6):
            if step == 5:
                run.change_settings()
            run.step()
        # PyTorch's optimisers return their own tensors, which later steps would change.
        state_dict = copy.deepcopy(run.saved.state_dict())
        stored[name] = {"state_dict": state_dict, "values": values_now_and_later(problem, run)}
    torch.save(stored, folder / "state_dicts.pt")
