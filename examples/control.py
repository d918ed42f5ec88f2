"""Trains a linear policy for a Gymnasium task with continuous actions, by persistent ES.

    pip install "gymnasium[mujoco]" matplotlib tqdm
    python examples/control.py HalfCheetah-v5 --steps 3000000

Each member keeps its simulator in one process of a pool, and the policy is updated after every
window of an episode. It draws control.png, and saves the policy in control.npz.
"""

import argparse
import itertools
import multiprocessing
import os
from collections.abc import Generator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from matplotlib import pyplot
from numpy.typing import NDArray
from tqdm import tqdm  # type: ignore[import-untyped]

import fwdgrad

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Settings:
    """The defaults were chosen on HalfCheetah. Another task needs its own sigma and rate."""

    window: int = 50
    windows: int = 4
    lr: float = 0.005
    # After this many steps, the learning rate has fallen to a half.
    decay: float = 1e6
    whiten: bool = True
    es: fwdgrad.EstimatorOptions = field(
        default_factory=lambda: fwdgrad.EstimatorOptions(population=32, sigma=0.03, normalise=True)
    )


# Swimmer does better with whole episodes, and without whitening.
SETTINGS = {
    "Swimmer-v5": Settings(
        window=100,
        windows=10,
        lr=0.1,
        decay=2e5,
        whiten=False,
        es={"population": 10, "sigma": 0.3, "normalise": True},
    )
}


class Policy(NamedTuple):
    weights: Array
    mean: Array
    spread: Array


# A process's own simulators, each with its latest observation, or None once its episode has ended.
simulators: dict[tuple[str, int], tuple[Any, Array | None]] = {}


def run(
    task: str, member: int, policy: Policy, steps: int, seed: int | None
) -> tuple[float, Array]:
    """Returns a member's reward and observations in its next steps. A seed starts an episode."""
    if (task, member) not in simulators:
        simulators[task, member] = gymnasium.make(task), None
    env, observation = simulators[task, member]
    if seed is not None:
        observation, _ = env.reset(seed=seed)
    weights, low, high = policy.weights / policy.spread, env.action_space.low, env.action_space.high
    total = 0.0
    seen: list[Array] = []
    while observation is not None and len(seen) < steps:
        seen.append(observation)
        action = np.minimum(np.maximum(weights @ (observation - policy.mean), low), high)
        observation, reward, terminated, truncated, _ = env.step(action)
        total += float(reward)
        observation = None if terminated or truncated else observation
    simulators[task, member] = env, observation
    return total, np.reshape(seen, (-1, len(policy.mean)))


def score(task: str, policy: Policy, episodes: int) -> float:
    """Returns the mean return of whole episodes, from seeds that training does not use."""
    return float(np.mean([run(task, -1, policy, 10**6, seed)[0] for seed in range(episodes)]))


def train(
    task: str, settings: Settings, seed: int, workers: int
) -> Generator[tuple[int, Policy], None, None]:
    """Yields the simulator's steps so far and the policy, at first and after each update."""
    env: Any = gymnasium.make(task)
    weights = torch.zeros(*env.action_space.shape, *env.observation_space.shape, dtype=torch.double)
    es = fwdgrad.PersistentES([weights], windows=settings.windows, **settings.es | {"seed": seed})
    sgd = torch.optim.SGD([weights], lr=settings.lr)
    random = np.random.default_rng(seed)
    steps, (mean, sums, squares) = 0, np.zeros((3, weights.shape[1]))
    spread = np.ones_like(mean)

    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pool = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(workers)]
        while True:
            yield steps, Policy(weights.numpy().copy(), mean, spread)
            candidates = es.ask()
            # The two members of a pair start alike, so that only their weights set them apart.
            seeds = random.integers(2**32, 2**62, len(candidates) // 2).repeat(2).tolist()
            members = zip(candidates.stacked()[0].numpy(), seeds, es.restarts(), strict=True)
            jobs = [
                pool[i % workers].submit(
                    run, task, i, Policy(own, mean, spread), settings.window, start if new else None
                )
                for i, (own, start, new) in enumerate(members)
            ]
            rewards, observations = zip(*(job.result() for job in jobs), strict=True)

            sgd.zero_grad()
            es.tell(candidates, [-reward / settings.window for reward in rewards])
            sgd.param_groups[0]["lr"] = settings.lr / (1 + steps / settings.decay)
            sgd.step()

            seen = np.concatenate(observations)
            steps, sums, squares = steps + len(seen), sums + seen.sum(0), squares + (seen**2).sum(0)
            if settings.whiten:
                mean = sums / steps
                spread = np.sqrt(np.maximum(squares / steps - mean**2, 1e-8))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", nargs="?", default="Swimmer-v5")
    parser.add_argument("--steps", type=int, default=500_000, help="of the simulator")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    flags = parser.parse_args()
    if min(flags.steps, flags.workers) < 1:
        parser.error("--steps and --workers must be at least 1.")
    env = gymnasium.make(flags.task)
    for space in (env.observation_space, env.action_space):
        if not isinstance(space, gymnasium.spaces.Box) or len(space.shape) != 1:
            parser.error(f"Observations and actions must be real vectors, and not {space}.")
    torch.set_num_threads(1)

    curve: dict[int, float] = {}
    training = train(flags.task, SETTINGS.get(flags.task, Settings()), flags.seed, flags.workers)
    with tqdm(total=flags.steps, unit="step", unit_scale=True) as bar:
        for steps, policy in itertools.takewhile(lambda now: now[0] <= flags.steps, training):
            bar.update(steps - bar.n)
            if steps >= len(curve) * flags.steps / 20:
                curve[steps] = score(flags.task, policy, episodes=2)
                bar.set_postfix({"return": curve[steps]})
    training.close()

    np.savez("control.npz", **policy._asdict())
    pyplot.plot([each / 1000 for each in curve], list(curve.values()))
    pyplot.gca().set(title=flags.task, xlabel="Thousands of simulator steps", ylabel="Return")
    pyplot.savefig("control.png")
    final = score(flags.task, policy, episodes=100)
    print(f"After {steps:,} steps, the mean return of 100 episodes is {final:.1f}")


if __name__ == "__main__":
    main()
