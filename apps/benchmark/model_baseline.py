"""Times an estimate on one of models.py as a PyTorch user would write it, and prints it as JSON.

`func` batches the population with torch.func, at its best chunk size. `mezo` is a whole in-place
step that draws its noise from a seed four times. `forward` is one pass of inference.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.func import functional_call, jvp, vmap
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from models import CASES, Case

SIGMA = 1e-3


@torch.no_grad()
def func_estimate(case: Case, method: str, chunk: int) -> dict[str, Tensor]:
    weights = {name: weight.detach() for name, weight in case.model.named_parameters()}

    def loss(values: dict[str, Tensor]) -> Tensor:
        logits = functional_call(case.model, values, (case.inputs,))
        return functional.cross_entropy(logits, case.labels)

    def slope(noise: dict[str, Tensor]) -> Tensor:
        if method == "fg":
            tangent: Tensor = jvp(loss, (weights,), (noise,))[1]
            return tangent
        plus, minus = (
            {k: w.add(noise[k], alpha=s) for k, w in weights.items()} for s in (SIGMA, -SIGMA)
        )
        return (loss(plus) - loss(minus)) / (2 * SIGMA)

    sums = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    for first in range(0, case.population, chunk):
        count = min(chunk, case.population - first)
        noise = {k: torch.randn(count, *w.shape, device=w.device) for k, w in weights.items()}
        with sdpa_kernel(SDPBackend.MATH):  # The fused kernels have no tangent.
            slopes = vmap(slope)(noise)
        for name, total in sums.items():
            total += torch.tensordot(slopes / case.population, noise[name], 1)
    return sums


@torch.no_grad()
def mezo_step(model: torch.nn.Module, loss: Callable[[], Tensor]) -> None:
    def add(scale: float) -> None:
        torch.manual_seed(1)
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=scale)

    add(SIGMA)
    plus = loss()
    add(-2 * SIGMA)
    minus = loss()
    add(SIGMA)
    add(-1e-9 * float(plus - minus) / (2 * SIGMA))


def milliseconds(work: Callable[[], object], runs: int = 5) -> float:
    times = []
    for _ in range(1 + runs):
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def func_milliseconds(case: Case, method: str, chunks: tuple[int, ...] = (4, 16)) -> float:
    return min(milliseconds(partial(func_estimate, case, method, chunk), 3) for chunk in chunks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=CASES, default="transformer")
    parser.add_argument("--method", choices=("fg", "es", "mezo", "forward"), default="fg")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    case = CASES[arguments.model]()
    times = {"forward": milliseconds(torch.no_grad()(case.loss))}
    if arguments.method == "mezo":
        times["mezo"] = milliseconds(partial(mezo_step, case.model, case.loss), 3)
    elif arguments.method != "forward":
        times["func"] = func_milliseconds(case, arguments.method)
    print(json.dumps(times))


if __name__ == "__main__":
    main()
