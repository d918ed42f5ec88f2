"""Times the step of step_benchmark from Python, and prints it as JSON."""

import argparse
import json
import statistics
import time

import torch

import fwdgrad

INPUTS, CLASSES, BATCH = 784, 10, 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", default="fg")
    parser.add_argument("--backend", default="fused")
    for flag, default in (("width", 1000), ("population", 100), ("steps", 50), ("threads", 2)):
        parser.add_argument(f"--{flag}", type=int, default=default)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    model = fwdgrad.Mlp([INPUTS, args.width, CLASSES])
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    estimator = fwdgrad.Estimator(
        model, method=args.method, backend=args.backend, population=args.population
    )
    inputs, labels = torch.rand(BATCH, INPUTS), torch.arange(BATCH) % CLASSES

    def loss() -> torch.Tensor:
        return torch.nn.functional.cross_entropy(model(inputs), labels)

    times = []
    for _ in range(args.steps + 1):
        start = time.perf_counter()
        optimizer.zero_grad()
        estimator.backward(model.cross_entropy(inputs, labels) if args.backend == "fused" else loss)
        optimizer.step()
        times.append(time.perf_counter() - start)
    print(json.dumps({"milliseconds": 1000 * statistics.median(times[1:])}))


if __name__ == "__main__":
    main()
