"""Times fwdgrad on one of models.py, through a plain closure, and prints it as JSON."""

import argparse
import json

import torch

import fwdgrad
from model_baseline import SIGMA, milliseconds
from models import CASES, Lorenz, lorenz


def time_lorenz(method: str) -> dict[str, float]:
    """Beside the same members as one more dimension of plain or dual tensors."""
    model, start, population = Lorenz(), torch.tensor([1.2, 1.3, 1.6]), 16
    estimator = fwdgrad.Estimator(model, method=method, population=population)

    @torch.no_grad()
    def by_hand() -> torch.Tensor:
        noise, weights = torch.randn(population, 2), model.logarithms
        if method == "es":
            plus, minus = lorenz(weights + SIGMA * torch.stack([noise, -noise]), start)
            return (plus - minus) / (2 * SIGMA) @ noise / population
        with torch.autograd.forward_ad.dual_level():
            duals = torch.autograd.forward_ad.make_dual(weights.repeat(population, 1), noise)
            slopes: torch.Tensor = torch.autograd.forward_ad.unpack_dual(lorenz(duals, start))[1]
        return slopes @ noise / population

    return {
        "by_hand": milliseconds(by_hand, 9),
        "milliseconds": milliseconds(lambda: estimator.estimate(lambda: model(start)), 9),
    }


def time_case(name: str, method: str, rank: int) -> dict[str, float]:
    case = CASES[name]()
    if method == "lean-es":
        lean = fwdgrad.optim.LeanES(case.model, lr=1e-9, population=case.population, rank=rank)
        return {"milliseconds": milliseconds(lambda: lean.step(case.loss), 7)}
    estimator = fwdgrad.Estimator(case.model, method=method, population=case.population, rank=rank)
    reduction = "none" if method.endswith("activation") else "mean"
    return {
        "milliseconds": milliseconds(lambda: estimator.estimate(lambda: case.loss(reduction)), 7),
        "population": case.population,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=[*CASES, "lorenz"], default="transformer")
    parser.add_argument("--method", default="fg")
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    if args.model == "lorenz":
        print(json.dumps(time_lorenz(args.method)))
    else:
        print(json.dumps(time_case(args.model, args.method, args.rank)))


if __name__ == "__main__":
    main()
