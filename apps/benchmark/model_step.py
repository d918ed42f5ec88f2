"""Times fwdgrad on one of models.py, through a plain closure, and prints it as JSON."""

import argparse
import json

import torch

import fwdgrad
from model_baseline import milliseconds
from models import CASES, Case


def time_case(case: Case, method: str, rank: int) -> float:
    if method == "lean-es":
        lean = fwdgrad.optim.LeanES(case.model, lr=1e-9, population=case.population, rank=rank)
        return milliseconds(lambda: lean.step(case.loss), 7)
    estimator = fwdgrad.Estimator(case.model, method=method, population=case.population, rank=rank)
    reduction = "none" if method.endswith("activation") else "mean"
    return milliseconds(lambda: estimator.estimate(lambda: case.loss(reduction)), 7)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=CASES, default="transformer")
    parser.add_argument("--method", default="fg")
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    case = CASES[args.model]()
    time = time_case(case, args.method, args.rank)
    print(json.dumps({"milliseconds": time, "population": case.population}))


if __name__ == "__main__":
    main()
