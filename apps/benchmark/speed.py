"""The tables of compare.py that time a training step. Each returns whether its targets are met."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from limit import step_work
from tables import METHODS, print_header, print_row, run, spread, verdict

BASELINE = [sys.executable, str(Path(__file__).with_name("pytorch_baseline.py"))]
FROM_PYTHON = [sys.executable, str(Path(__file__).with_name("python_step.py"))]
MAX_PYTHON_TIME = 1.1
MAX_TENFOLD_GROWTH = 12
MIN_TWO_RANK_SPEED = 1.6


@dataclass(frozen=True)
class Bench:
    program: Path
    threads: int
    rounds: int

    def milliseconds(self, launcher: tuple[str, ...] = (), **flags: object) -> float:
        command = [*launcher, str(self.program)]
        return run(command, **({"threads": self.threads} | flags))["milliseconds"]

    def rates(self) -> dict[str, float]:
        """The best of each over the rounds."""
        program = [str(self.program.with_name("rate_benchmark"))]
        runs = [run(program, threads=self.threads) for _ in range(self.rounds)]
        return {name: max(rates[name] for rates in runs) for name in runs[0]}


@dataclass(frozen=True)
class Case:
    width: int
    population: int
    steps: int
    reduced: bool  # Whether the step takes the reduced draw.
    targets: dict[str, float]  # The least speed-up, by backend.

    def limit(self, method: str, backend: str, rates: dict[str, float]) -> float:
        # A closure hides that the first layer is linear, so ES runs it at both of its steps.
        products = 2 if (method, backend) == ("es", "torch") else 1
        work = step_work(self.width, self.population, reduced=self.reduced, first_products=products)
        return work.milliseconds(rates)


CASES = (
    Case(width=1000, population=100, steps=5, reduced=True, targets={"fused": 32}),
    Case(width=100, population=100, steps=20, reduced=True, targets={"fused": 22, "torch": 1.5}),
    Case(width=20, population=10, steps=200, reduced=False, targets={"fused": 4}),
)
GPU_CASES = (Case(width=1000, population=100, steps=200, reduced=True, targets={"fused": 5}),)


def quotients(above: list[float], below: list[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]


def compare_baseline(bench: Bench, device: str) -> bool:
    rates = bench.rates() if device == "cpu" else {}
    if rates:
        print(
            f"\nBLAS: {rates['blas_flops'] / 1e9:.0f} GFLOP/s. "
            f"Kernels: {rates['kernel_flops'] / 1e9:.0f} GFLOP/s, "
            f"and {rates['normals'] / 1e9:.2f} billion normals a second."
        )
    names = ("PyTorch, ms", "fwdgrad, ms", "Ratio", "Target", "Share of limit")
    print_header("Width, S", "Method", "Backend", *names)
    met = True
    for case in CASES if device == "cpu" else GPU_CASES:
        for method in METHODS:
            flags = {
                "width": case.width,
                "population": case.population,
                "method": method,
                "device": device,
            }
            theirs: list[float] = []
            ours: dict[str, list[float]] = {backend: [] for backend in case.targets}
            for _ in range(bench.rounds):
                variants = run(BASELINE, steps=case.steps, threads=bench.threads, **flags)
                theirs.append(min(variants.values()))
                for backend, times in ours.items():
                    steps = case.steps * (10 if backend == "fused" else 2)
                    times.append(bench.milliseconds((), steps=steps, backend=backend, **flags))
            for backend, target in case.targets.items():
                ratios, time = quotients(theirs, ours[backend]), median(ours[backend])
                met &= median(ratios) >= target
                print_row(
                    f"{case.width}, {case.population}",
                    method.upper(),
                    backend,
                    f"{median(theirs):.2f}",
                    f"{time:.2f}",
                    spread(ratios),
                    verdict(f"{target:g}", median(ratios) >= target),
                    f"{case.limit(method, backend, rates) / time:.0%}" if rates else "",
                )
    return met


def compare_growth(bench: Bench) -> bool:
    """From the paper's largest width and population to ten times each."""
    print_header("Method", "Width, S", "Time, ms", "Ratio to 1000, 100", "Target")
    met = True
    for method in METHODS:
        sizes = ((1000, 100, 30), (1000, 1000, 3), (10_000, 100, 3), (10_000, 1000, 1))
        runs = [
            [bench.milliseconds(method=method, width=w, population=s, steps=n) for w, s, n in sizes]
            for _ in range(bench.rounds)
        ]
        for i, (width, population, _) in enumerate(sizes[1:], start=1):
            ratios = [times[i] / times[0] for times in runs]
            most = MAX_TENFOLD_GROWTH * width * population / 1e6
            met &= median(ratios) <= most
            print_row(
                method.upper(),
                f"{width}, {population}",
                f"{median(times[i] for times in runs):.0f}",
                spread(ratios),
                verdict(f"at most {most:g}", median(ratios) <= most),
            )
    return met


def compare_networks(bench: Bench) -> bool:
    """What the baseline does not cover, beside the torch backend. There is no target."""
    print_header("Method", "Hidden layers", "torch, ms", "fused, ms", "Ratio")
    for suffix, depth, width in (("", 3, 256), ("-activation", 1, 1000)):
        for method in METHODS:
            flags = {"method": method + suffix, "depth": depth, "width": width, "population": 100}
            general, fused = [], []
            for _ in range(bench.rounds):
                general.append(bench.milliseconds((), backend="torch", steps=3, **flags))
                fused.append(bench.milliseconds((), backend="fused", steps=15, **flags))
            times = (f"{median(general):.1f}", f"{median(fused):.1f}")
            ratio = spread(quotients(general, fused))
            print_row(f"`{method}{suffix}`", f"{depth} of {width}", *times, ratio)
    return True


def compare_python(bench: Bench) -> bool:
    """The same step from Python and from C++, at width 1000 and S = 100."""
    if subprocess.run([sys.executable, "-c", "import fwdgrad"], capture_output=True).returncode:
        print("\nThis Python cannot import fwdgrad, so a step from Python was not measured.")
        return True
    print_header("Method", "Backend", "C++, ms", "Python, ms", "Ratio", "Target")
    met = True
    for backend, steps in (("fused", 100), ("torch", 5)):
        for method in METHODS:
            flags = {"method": method, "backend": backend, "width": 1000, "population": 100}
            cpp, python = [], []
            for _ in range(bench.rounds):
                cpp.append(bench.milliseconds((), steps=steps, **flags))
                times = run(FROM_PYTHON, steps=steps, threads=bench.threads, **flags)
                python.append(times["milliseconds"])
            ratios = quotients(python, cpp)
            reached = median(ratios) <= MAX_PYTHON_TIME
            met &= reached
            cells = (f"{median(cpp):.1f}", f"{median(python):.1f}", spread(ratios, 2))
            target = verdict(f"at most {MAX_PYTHON_TIME}", reached)
            print_row(method.upper(), backend, *cells, target)
    return met


def compare_processes(bench: Bench, mpirun: str) -> bool:
    launcher = shutil.which(mpirun) or shutil.which("mpirun")
    if launcher is None or not any(bench.program.parents[1].glob("lib/libfwdgrad_mpi*")):
        print("\nThere is no mpirun, or the build has no MPI, so ranks were not measured.")
        return True
    print_header("Method", "Exchange", "1 rank, ms", "2 ranks, ms", "Ratio", "Target")
    met = True
    for exchange in ("sums", "slopes"):
        for method in METHODS:
            flags = {"method": method, "exchange": exchange, "width": 1000, "population": 100}
            one: list[float] = []
            two: list[float] = []
            for _ in range(bench.rounds):
                for ranks, times in (("1", one), ("2", two)):
                    start = (launcher, "-n", ranks)
                    times.append(bench.milliseconds(start, threads=1, steps=30, **flags))
            ratios = quotients(one, two)
            reached = exchange != "sums" or median(ratios) >= MIN_TWO_RANK_SPEED
            met &= reached
            target = verdict(f"{MIN_TWO_RANK_SPEED}", reached) if exchange == "sums" else ""
            cells = (f"{median(one):.1f}", f"{median(two):.1f}", spread(ratios, 2), target)
            print_row(method.upper(), exchange, *cells)
    return met
