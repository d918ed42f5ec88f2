#!/usr/bin/env python3
"""Milliseconds per training step of the Figure 2 network, as a PyTorch user would write it.

`manual` pushes a batch of dense Gaussian tangents through hand-derived formulas, as the paper's
experiment does; `func` uses torch.func. Prints one JSON object; the baseline is the faster one.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.func import jvp, vmap

Weights = tuple[Tensor, ...]
Slopes = Callable[[Weights, Weights, Tensor, Tensor], Tensor]
SIGMA = 1e-5


def loss(weights: Weights, images: Tensor, targets: Tensor) -> Tensor:
    """Mean cross-entropy; weights may carry a leading population dimension."""
    w1, b1, w2, b2 = weights
    logits = (images @ w1 + b1).relu() @ w2 + b2
    return -(logits.log_softmax(-1) * targets).sum(-1).mean(-1)


def fg_manual(weights: Weights, noise: Weights, images: Tensor, targets: Tensor) -> Tensor:
    w1, b1, w2, b2 = weights
    hidden = (images @ w1 + b1).relu()
    hidden_dot = (images @ noise[0] + noise[1]) * (hidden > 0)
    logits_dot = hidden_dot @ w2 + hidden @ noise[2] + noise[3]
    return (((hidden @ w2 + b2).softmax(-1) - targets) * logits_dot).sum(-1).mean(-1)


def fg_func(weights: Weights, noise: Weights, images: Tensor, targets: Tensor) -> Tensor:
    slope = vmap(lambda n: jvp(lambda w: loss(w, images, targets), (weights,), (n,))[1])
    slopes: Tensor = slope(noise)
    return slopes


def es_manual(weights: Weights, noise: Weights, images: Tensor, targets: Tensor) -> Tensor:
    ahead, behind = (
        loss(
            tuple(w.add(n, alpha=step) for w, n in zip(weights, noise, strict=True)),
            images,
            targets,
        )
        for step in (SIGMA, -SIGMA)
    )
    return (ahead - behind) / (2 * SIGMA)


def milliseconds_per_step(
    slopes: Slopes, width: int, population: int, steps: int, device: str
) -> float:
    shapes = [(784, width), (1, width), (width, 10), (1, 10)]
    weights = tuple(torch.randn(shape, device=device) / 28 for shape in shapes)
    images, targets = torch.rand(100, 784).to(device), torch.eye(10).repeat(10, 1).to(device)
    seconds = []
    for _ in range(steps + 1):
        start = time.perf_counter()
        noise = tuple(torch.randn(population, *shape, device=device) for shape in shapes)
        measured = slopes(weights, noise, images, targets)
        for weight, directions in zip(weights, noise, strict=True):
            weight.sub_(torch.tensordot(measured, directions, 1), alpha=1e-4 / population)
        if images.is_cuda:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds[1:])


def main() -> None:
    variants: dict[str, dict[str, Slopes]] = {
        "fg": {"manual": fg_manual, "func": fg_func},
        "es": {"manual": es_manual},
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", choices=variants, default="fg")
    parser.add_argument("--width", type=int, default=100)
    parser.add_argument("--population", type=int, default=100)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    case = (args.width, args.population, args.steps, args.device)
    chosen = variants[args.method]
    print(json.dumps({name: milliseconds_per_step(f, *case) for name, f in chosen.items()}))


if __name__ == "__main__":
    main()
