"""Compares persistent ES with backprop, FG and plain ES on two unrolls, for docs/benchmarks.md.

It takes about ten minutes of one core.
"""

import argparse
import math
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

import fwdgrad
import tables

SEEDS = 5
VARIANTS: dict[str, fwdgrad.UnrollVariant] = {
    "Noise-reuse ES": "noise_reuse",
    "PES": "persistent",
    "Truncated ES": "truncated",
}
# These take whole episodes of the Lorenz system. Each has its updates, and the range of the powers
# of ten that are tried as its rate. ES takes as many simulator steps as the variants above.
WHOLE_EPISODES = {
    "Whole-episode ES": (100, -6, -2),
    "Backprop through time": (250, -12, -2),
    "FG": (250, -12, -2),
}
WINDOWS, WINDOW = 20, 100
FIRST = torch.tensor([3.116, 3.7], dtype=torch.float64)
TRUTH = torch.tensor([10, 28], dtype=torch.float64).log()


def balance(method: str, seed: int) -> Tensor:
    """Returns theta after each update of influence balancing, with windows of one step."""
    theta = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    a = (torch.eye(23) + torch.ones(22).diag(1)).double() / 2
    c = torch.tensor([1] * 10 + [-1] * 13).double()

    def window(state: Tensor) -> tuple[Tensor, Tensor]:
        state = a @ state + theta * c
        return state, (state[0] - 1) ** 2 / 2

    state, path = torch.ones_like(c), []
    variant = VARIANTS.get(method, "truncated")
    es = fwdgrad.PersistentES(
        [theta], windows=None, start=state, variant=variant, population=500, sigma=0.1, seed=seed
    )
    sgd = torch.optim.SGD([theta], lr=1e-4)
    for _ in range(3000):
        sgd.zero_grad()
        if method in VARIANTS:
            es.backward(window)
        else:
            state, loss = window(state.detach())
            loss.backward()
        sgd.step()
        path.append(theta.item())
    return torch.tensor(path)


Point = tuple[Tensor, ...]
START: Point = torch.tensor([1.2, 1.3, 1.6], dtype=torch.float64).unbind()


def lorenz(point: Point, logs: Tensor, steps: int) -> tuple[Point, Tensor]:
    """Takes Euler steps, and returns the last point and every z: `[..., steps]`."""
    a, r = logs.exp().unbind(-1)
    x, y, z = (each.expand_as(a) for each in point)
    heights = []
    for _ in range(steps):
        dx, dy, dz = a * (y - x), x * (r - z) - y, (x * y).sub(z, alpha=8 / 3)
        x, y, z = x.add(dx, alpha=0.005), y.add(dy, alpha=0.005), z.add(dz, alpha=0.005)
        heights.append(z)
    return (x, y, z), torch.stack(heights, -1)


@cache
def true_heights() -> Tensor:
    return lorenz(START, TRUTH, WINDOWS * WINDOW)[1]


def by_windows(method: str, seed: int) -> Tensor:
    """Returns ln a and ln r after each update, at the published rates."""
    logs, truth = FIRST.clone(), true_heights().view(WINDOWS, WINDOW)

    def window(state: tuple[Point, Tensor]) -> tuple[tuple[Point, Tensor], Tensor]:
        point, heights = lorenz(state[0], logs, WINDOW)
        return (point, state[1] + 1), (heights - truth.index_select(0, state[1])).square().mean()

    es = fwdgrad.PersistentES(
        [logs],
        windows=WINDOWS,
        start=(START, torch.tensor([0])),
        variant=VARIANTS[method],
        population=200,
        sigma=0.04,
        seed=seed,
    )
    path = []
    for update in range(2000):
        rates = {"PES": 1e-5 if update < 1000 else 1e-6, "Truncated ES": 3e-4}
        logs -= rates.get(method, 1e-5) * es.backward(window).dense()
        path.append(logs.clone())
    return torch.stack(path)


def successes(paths: Tensor) -> Tensor:
    """Counts the seeds that end with a within 1.5 of 10, and r within 2 of 28."""
    gaps = (paths[..., -1, :].exp() - TRUTH.exp()).abs()
    return (gaps < torch.tensor([1.5, 2])).all(-1).sum(-1)


def by_episodes(method: str) -> tuple[float, Tensor]:
    """Tries all rates at once, and returns the best with its paths.

    That is the one with the most successes, and among those the nearest on average over its run.
    """
    updates, least, most = WHOLE_EPISODES[method]
    rates = torch.logspace(least, most, 2 * (most - least) + 1).double().view(-1, 1, 1)
    logs, truth = FIRST.repeat(len(rates), SEEDS, 1).requires_grad_(), true_heights()

    def loss() -> Tensor:
        return (lorenz(START, logs, len(truth))[1] - truth).square().mean(-1)

    if method == "FG":
        estimator = fwdgrad.Estimator(
            [logs], population=2, distribution="orthogonal", problem_dims=2
        )
    else:
        estimator = fwdgrad.Estimator(
            [logs], method="es", sigma=0.04, population=200, problem_dims=2, chunk_size=200
        )
    path = []
    for _ in range(updates):
        if method == "Backprop through time":
            (gradient,) = torch.autograd.grad(loss().sum(), logs)
        else:
            (gradient,) = estimator.estimate(loss).gradients
        logs.detach().sub_(rates * gradient)
        path.append(logs.detach().clone())
    paths = torch.stack(path, 2)
    distances = (paths - TRUTH).norm(dim=-1).mean(-1).nan_to_num(math.inf).median(1).values
    best = distances.where(successes(paths) == successes(paths).max(), math.inf).argmin()
    return float(rates[best]), paths[best]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/unrolls.png"))
    parser.add_argument("--jobs", type=int, default=2)
    flags = parser.parse_args()
    flags.out.parent.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(flags.jobs, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        whole = {method: pool.submit(by_episodes, method) for method in WHOLE_EPISODES}
        cut = {method: pool.map(by_windows, [method] * SEEDS, range(SEEDS)) for method in VARIANTS}
        methods = [*VARIANTS, "Truncated backprop"]
        thetas = {method: pool.map(balance, [method] * SEEDS, range(SEEDS)) for method in methods}

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    tables.print_header("Influence balancing", "θ")
    for (method, runs), style in zip(thetas.items(), ("C0", "C1", "C2", "k:"), strict=True):
        paths = torch.stack(list(runs))
        tables.print_row(method, tables.spread(paths[:, -1].tolist(), 4))
        left.plot(paths.T, style, lw=1)[0].set_label(method)
    left.axhline(-1 / 6, color="grey", linestyle="--", lw=0.7, label="The optimum")
    left.set(title="Influence balancing", xlabel="Updates", ylabel="θ", ylim=(-0.5, 1))

    found = {method: ("published", torch.stack(list(runs))) for method, runs in cut.items()}
    found |= {method: (f"{job.result()[0]:.0e}", job.result()[1]) for method, job in whole.items()}
    tables.print_header("Lorenz", "Rate", "a", "r", "Seeds within both bounds")
    for number, (method, (rate, paths)) in enumerate(found.items()):
        a, r = paths[:, -1].exp().unbind(-1)
        within = int(successes(paths))
        tables.print_row(method, rate, tables.spread(a.tolist()), tables.spread(r.tolist()), within)
        distance = (paths - TRUTH).norm(dim=-1).median(0).values
        steps = WINDOW * (1 if method in VARIANTS else WINDOWS) * torch.arange(1, len(distance) + 1)
        right.semilogy(
            steps / 1000,
            distance,
            f"C{number}",
            ls="--" if method == "FG" else "-",
            lw=1,
            label=method,
        )
    right.set(title="Lorenz", xlabel="Thousands of steps of each member")
    right.set_ylabel("Median distance of (ln a, ln r) from the truth")
    for axes in (left, right):
        axes.legend(fontsize="small")
    figure.savefig(flags.out, dpi=100)


if __name__ == "__main__":
    main()
