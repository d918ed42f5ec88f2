"""Tests and times a finished build on a device, compiling nothing. `make gpu-check` runs this.

A section is a list of jobs. Each job has a process of its own, so a crash, a hang or a CUDA
assertion ends only that job. All output goes to the report, and a short table ends the run.
"""

import argparse
import contextlib
import csv
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Each section's limit in seconds. The defaults' sum stays below ten minutes.
DEFAULT_SECTIONS = {"machine": 60, "cpp": 120, "python": 120, "training": 60, "speed": 180}
SECTIONS = DEFAULT_SECTIONS | {"figures": 480, "sanitizer": 480}
PASSED, FAILED, TIMED_OUT, SKIPPED = "passed", "FAILED", "TIMED OUT", "skipped"
# The exit statuses with which Catch2 and pytest say that no test ran.
CATCH_SKIPPED, PYTEST_SKIPPED = 4, 5
# Runs with one seed share their weights, batches and directions, and differ only in rounding.
MAX_ACCURACY_GAP = 0.01
DESCRIBE_MACHINE = """
import sys, torch, fwdgrad
print(fwdgrad.__file__)
device = torch.ones(1, device=sys.argv[1]).device
assert device.type == "cpu" or fwdgrad.has_cuda_kernel(), "fwdgrad was built without CUDA"
name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
print(f"Device: {name}, PyTorch {torch.__version__}")
"""


@dataclass
class Job:
    name: str
    status: str
    output: str


@dataclass
class Section:
    """Runs one section's jobs before its deadline, and keeps their results."""

    deadline: float
    jobs: list[Job] = field(default_factory=list)
    note: str = ""
    figures: list[str] = field(default_factory=list)
    running: set[int] = field(default_factory=set)

    def run(self, name: str, command: list[object], skip_status: int | None = None) -> Job:
        job = Job(name, TIMED_OUT, "")
        self.jobs.append(job)
        if time.monotonic() >= self.deadline:
            return job
        # Unlike a pipe, a file does not wait for children that outlive the job.
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            try:
                process = subprocess.Popen(map(str, command), cwd=ROOT, process_group=0, **streams)
            except OSError as error:
                job.status, job.output = FAILED, str(error)
                return job
            self.running.add(process.pid)
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(self.deadline - time.monotonic())
                job.status = {0: PASSED, skip_status: SKIPPED}.get(status, FAILED)
            self.kill(process.pid)
            self.running.discard(process.pid)
            log.seek(0)
            job.output = log.read()
        if job.status == FAILED:
            job.output += f"\nIt ended with status {process.returncode}."
        return job

    def run_together(
        self, commands: dict[str, list[object]], skip_status: int | None = None
    ) -> list[Job]:
        pool = ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 2))
        return list(pool.map(lambda name: self.run(name, commands[name], skip_status), commands))

    def skip(self, reason: str) -> None:
        self.jobs.append(Job(reason, SKIPPED, ""))
        self.note = reason

    def stop(self) -> None:
        """Ends the jobs that are running, and starts no more."""
        self.deadline = 0
        for group in list(self.running):
            self.kill(group)

    @staticmethod
    def kill(group: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)

    def status(self) -> str:
        found = {job.status for job in self.jobs}
        return next((each for each in (FAILED, TIMED_OUT, PASSED) if each in found), SKIPPED)


def tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {status}" for status, count in counts.items())


@dataclass
class Checks:
    """Has a method for each of SECTIONS."""

    build: Path
    device: str
    scratch: Path

    def machine(self, section: Section) -> None:
        job = section.run("machine", [sys.executable, "-c", DESCRIBE_MACHINE, self.device])
        section.note = "".join(re.findall(r"^Device: (.*)", job.output, re.MULTILINE))

    def cpp(self, section: Section) -> None:
        shared, alone = self.cuda_tests(section)
        section.run_together(shared, CATCH_SKIPPED)
        for name, command in alone.items():
            section.run(name, command, CATCH_SKIPPED)

    def python(self, section: Section) -> None:
        if not importlib.util.find_spec("pytest"):
            return section.skip("there is no pytest")
        pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--device={self.device}"]
        files = sorted((ROOT / "tests/python/on_device").glob("test_*.py"))
        commands = {f.name: [*pytest, f"--basetemp={self.scratch / f.stem}", f] for f in files}
        counts: Counter[str] = Counter()
        for job in section.run_together(commands, PYTEST_SKIPPED):
            summary = "".join(re.findall(r"^\d+ \w+.* in [\d.]+s", job.output, re.MULTILINE)[-1:])
            for count, status in re.findall(r"(\d+) (passed|failed|skipped|error)", summary):
                counts[status] += int(count)
        section.note = tally(counts)

    def training(self, section: Section) -> None:
        program = [self.build / "apps/mnist_compare", "--data", ROOT / "data/mnist", "--threads=2"]
        program += ["--widths=200", "--populations=100", "--lrs=0.01", "--epochs=1"]
        devices = {"device": self.device, "reference": "cpu"}
        commands = {
            name: [*program, "--device", device, "--out", self.scratch / name]
            for name, device in devices.items()
        }
        if any(job.status != PASSED for job in section.run_together(commands)):
            return
        ours, cpus = (self.accuracies(self.scratch / name) for name in devices)
        section.note = ", ".join(f"{m} {ours[m]:.3f} (CPU {cpus[m]:.3f})" for m in cpus)
        agree = all(abs(ours[method] - cpus[method]) <= MAX_ACCURACY_GAP for method in cpus)
        section.jobs.append(Job("accuracies", PASSED if agree else FAILED, section.note))

    def speed(self, section: Section) -> None:
        script = [sys.executable, ROOT / "apps/benchmark/gpu_speed.py", "--device", self.device]
        script += ["--program", self.build / "apps/step_benchmark"]
        for model in ("mlp", "transformer", "llama"):
            if model == "llama" and not importlib.util.find_spec("transformers"):
                return section.skip("llama is skipped, since there is no transformers")
            job = section.run(model, [*script, "--only", model])
            rows = re.findall(r"^\| .*", job.output, re.MULTILINE)
            section.figures += rows[2:] if section.figures else rows  # One header serves all.

    def figures(self, section: Section) -> None:
        program = [self.build / "apps/paper_figures", "--device", self.device, "--threads=2"]
        section.run_together(
            {
                f"figure {n}": [*program, "--figures", n, "--out", self.scratch / f"figure{n}"]
                for n in (1, 3, 4, 5, 6, 7)
            }
        )

    def sanitizer(self, section: Section) -> None:
        folders = [os.environ["PATH"], f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
        if not (tool := shutil.which("compute-sanitizer", path=os.pathsep.join(folders))):
            return section.skip("there is no compute-sanitizer")
        # A write past a tensor's end would otherwise land unseen in the allocator's cache.
        launcher = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", tool, "--error-exitcode=1"]
        launcher += ["--report-api-errors=no", "--kernel-name", "kns=fwdgrad"]
        shared, _ = self.cuda_tests(section)
        section.run_together({name: launcher + shared[name] for name in shared}, CATCH_SKIPPED)

    def cuda_tests(self, section: Section) -> list[dict[str, list[object]]]:
        """Returns the commands of the tests that can share the GPU, and of those that fill it."""
        program = self.build / "tests/library_tests"
        listing = section.run("list", [program, "[cuda]", "--list-tests", "--verbosity=quiet"])
        if listing.status == PASSED and not listing.output.strip():
            listing.status, listing.output = FAILED, "No test is tagged [cuda]."
        if listing.status != PASSED:
            return [{}, {}]
        section.jobs.remove(listing)  # Or a section of skipped tests would count as passed.
        names = sorted(filter(None, listing.output.splitlines()))
        commands = {name: [program, re.sub(r"([,\[\]\\*])", r"\\\1", name)] for name in names}
        alone = {name: commands.pop(name) for name in names if "out of memory" in name}
        return [commands, alone]

    @staticmethod
    def accuracies(folder: Path) -> dict[str, float]:
        with (folder / "results.csv").open() as file:
            rows = list(csv.DictReader(file))
        return {row["method"]: float(row["test_accuracy"] or "nan") for row in rows}


def prepend(variable: str, *folders: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [*map(str, folders), os.getenv(variable)]))


def unpack(bundle: Path, build: Path) -> None:
    """Leaves the shape of a build tree, and lets its programs find this Python's PyTorch."""
    if not (torch := importlib.util.find_spec("torch")):
        sys.exit(f"{sys.executable} has no PyTorch. Name a Python that has it with PYTHON=...")
    build.mkdir()
    subprocess.run(["tar", "--extract", "--file", bundle, "--directory", build], check=True)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
    install += ["--root-user-action=ignore", "--target", build / "python"]
    # If the wheel does not suit this Python, the C++ sections can still run.
    subprocess.run([*install, *build.glob("*.whl")], check=False)
    folder = Path(torch.origin).parent
    prepend(
        "LD_LIBRARY_PATH", build / "runtime", folder / "lib", *folder.parent.glob("nvidia/*/lib")
    )


def run_section(checks: Checks, name: str, limit: float) -> Section:
    section = Section(time.monotonic() + limit)
    try:
        getattr(checks, name)(section)
    except Exception as error:
        section.jobs.append(Job(name, FAILED, repr(error)))
    finally:
        section.stop()
    return section


def run_sections(checks: Checks, limits: dict[str, float], title: str, report: Path) -> bool:
    table = ["| Section | Result | Seconds | Details |", "| --- | --- | --- | --- |"]
    figures, succeeded = [], True
    report.parent.mkdir(parents=True, exist_ok=True)
    with report.open("w", buffering=1) as file:
        file.write(f"# {title}\n")
        for name, limit in limits.items():
            print(f"Running {name}.", flush=True)
            start = time.monotonic()
            section = run_section(checks, name, limit)
            for job in section.jobs:
                heading = f"{name}, {job.name}: {job.status}"
                file.write(f"\n## {heading}\n\n```\n{job.output.strip()}\n```\n")
                if job.status in (FAILED, TIMED_OUT):
                    succeeded = False
                    print(heading, *job.output.strip().splitlines()[-12:], sep="\n    ", flush=True)
            note = section.note or tally(Counter(job.status for job in section.jobs))
            seconds = time.monotonic() - start
            table.append(f"| {name} | {section.status()} | {seconds:.0f} | {note} |")
            figures += section.figures
        summary = "\n\n".join(filter(None, ["\n".join(figures), "\n".join(table)]))
        file.write(f"\n## Summary\n\n{summary}\n")
    print(f"\n{title}. All output is in {report}.\n\n{summary}")
    return succeeded


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all but the last two")
    add("--build", type=Path, default=ROOT / "build", help="a build tree, or a bundle's file")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses the check")
    add("--limit", type=float, help="seconds for each section, in place of its own limit")
    add("--report", type=Path, default=ROOT / "build/gpu-check.md")
    args = parser.parse_args()
    if unknown := set(args.sections) - SECTIONS.keys():
        parser.error(f"there is no section {min(unknown)}. Choose from {', '.join(SECTIONS)}.")
    if not args.build.exists():
        parser.error(f"there is no {args.build}.")
    limits = {name: args.limit or SECTIONS[name] for name in args.sections or DEFAULT_SECTIONS}

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that running jobs are ended.
    os.environ |= {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "HF_HUB_OFFLINE": "1"}
    # Several jobs run at once, and their tensors on the CPU are small.
    os.environ.setdefault("OMP_NUM_THREADS", "2")
    with tempfile.TemporaryDirectory() as scratch:
        build, title = args.build.resolve(), f"fwdgrad on {args.device}"
        if build.is_file():
            build = Path(scratch) / "bundle"
            unpack(args.build, build)
            title += f", from the bundle of {(build / 'commit').read_text().strip()}"
        prepend("PYTHONPATH", build / "python")
        checks = Checks(build, args.device, Path(scratch))
        return 0 if run_sections(checks, limits, title, args.report) else 1


if __name__ == "__main__":
    sys.exit(main())
