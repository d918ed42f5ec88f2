"""One run of a fine-tuning method, for finetune.py. It prints one JSON object.

`curve` and `loss` train on a text or on SST-2. `cost` measures a step's time and memory,
also for `inference` and for MeZO as its authors wrote it, `mezo-in-place`. `timed` trains for
--seconds of processor time, and gives the memory and the loss. The method `bp-lora` is the
command's `--method bp --lora`.
"""

import argparse
import dataclasses
import json
import random
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn import functional

from fwdgrad._recipes import RECIPES
from fwdgrad.finetune._settings import Settings
from fwdgrad.finetune._training import Stepper, Training, load_model
from model_baseline import mezo_step

CPU = torch.device("cpu")
CURVE_STEPS = (1, 2, 3, 5, 10, 20, 30, 50, 70, 100, 150, 200, 300, 500, 700)
TIMED_STEPS = 5
HELD_OUT_REVIEWS = 256


class Reviews:
    """SST-2 with MeZO's prompt: "It was" follows the review, and then "terrible" or "great"."""

    def __init__(self, settings: Settings) -> None:
        self.model, self.tokenizer = load_model(settings, CPU)
        self.stepper = Stepper(self.model, settings)
        self.words = [self.tokenizer.encode(word)[0] for word in (" terrible", " great")]
        training = self.read(Path(settings.text) / "sst2.train.txt")
        random.Random(0).shuffle(training)
        self.held_out, self.training = training[:HELD_OUT_REVIEWS], training[HELD_OUT_REVIEWS:]
        self.test = self.read(Path(settings.text) / "sst2.dev.txt")

    def read(self, path: Path) -> list[tuple[list[int], int]]:
        lines = path.read_text(encoding="utf-8").splitlines()
        return [(self.tokenizer.encode(line[2:] + " It was"), int(line[0])) for line in lines]

    def losses(self, reviews: list[tuple[list[int], int]]) -> torch.Tensor:
        # The padding comes last, so no real token attends to it.
        tokens = torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(review) for review, _ in reviews], batch_first=True
        )
        # Under PEFT, `base_model` would include the head.
        whole = getattr(self.model, "get_base_model", lambda: self.model)()
        states = whole.base_model(input_ids=tokens, use_cache=False).last_hidden_state
        last = states[range(len(reviews)), [len(review) - 1 for review, _ in reviews]]
        logits = last @ functional.embedding(torch.tensor(self.words), self.model.lm_head.weight).T
        labels = torch.tensor([label for _, label in reviews])
        return functional.cross_entropy(logits, labels, reduction="none")

    def batch(self) -> list[tuple[list[int], int]]:
        return random.Random(self.stepper.steps).sample(self.training, 4)

    def step(self) -> float:
        return self.stepper.step(partial(self.losses, self.batch()))

    @torch.no_grad()
    def losses_of_all(self, reviews: list[tuple[list[int], int]]) -> torch.Tensor:
        by_length = sorted(reviews, key=lambda review: len(review[0]))
        return torch.cat([self.losses(by_length[i : i + 16]) for i in range(0, len(reviews), 16)])


def resident_mib(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def watch_memory(model: torch.nn.Module) -> Callable[[], float]:
    """Returns a function that gives the weights plus the most that the process has added since."""
    # Loading only maps the weights' file, so they are read here to make them resident.
    for parameter in model.parameters():
        parameter.detach().sum()
    weights = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
    before = resident_mib("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # It resets the peak: see proc(5).
    return lambda: weights + resident_mib("VmHWM") - before


def step_of(task: Training | Reviews, method: str) -> Callable[[], object]:
    def loss() -> torch.Tensor:
        if isinstance(task, Reviews):
            return task.losses(task.batch()).mean()
        return task.losses(task.batches.training(0)).mean()

    plain: dict[str, Callable[[], object]] = {
        "inference": torch.no_grad()(loss),
        "mezo-in-place": partial(mezo_step, task.model, loss),
    }
    return plain.get(method, task.step)


def cost(task: Training | Reviews, method: str) -> dict[str, float]:
    step = step_of(task, method)
    peak_mib = watch_memory(task.model)
    times = []
    for _ in range(1 + TIMED_STEPS):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return {
        "first_seconds": times[0],
        "seconds": sum(times[1:]) / TIMED_STEPS,
        "peak_mib": peak_mib(),
        "process_mib": resident_mib("VmHWM"),
    }


def timed(task: Training, method: str, seconds: float) -> dict[str, float]:
    """Takes at least two steps, and then stops at the step that ends nearest to `seconds`."""
    step = step_of(task, method)
    peak_mib = watch_memory(task.model)
    start, steps, spent = time.process_time(), 0, 0.0
    while steps < 2 or spent + spent / steps / 2 < seconds:
        step()
        steps, spent = steps + 1, time.process_time() - start
    figures = {"steps": steps, "seconds": spent, "peak_mib": peak_mib()}
    return figures | {"rate": task.stepper.first_rate, "loss": task.validation_loss()}


def train(task: Training | Reviews, kind: str, steps: int) -> dict[str, Any]:
    stepper = task.stepper
    stepper.first_rate = float(f"{stepper.first_rate:.3g}")
    points = []
    for step in range(steps + 1):
        on_curve = kind == "curve" and (step == 0 or (step in CURVE_STEPS and 300 * step >= steps))
        if isinstance(task, Training) and (on_curve or step == steps):
            points.append((step, stepper.passes, task.validation_loss()))
        if step < steps:
            task.step()
    if isinstance(task, Training):
        return {"rate": stepper.first_rate, "points": points, "loss": points[-1][2]}
    # With two classes, an answer is right if its loss is below log 2.
    right = task.losses_of_all(task.test) < torch.tensor(2.0).log()
    return {
        "rate": stepper.first_rate,
        "loss": task.losses_of_all(task.held_out).mean().item(),
        "accuracy": right.float().mean().item(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=("curve", "loss", "cost", "timed"), required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--text", required=True, help="a file, or the folder of SST-2")
    methods = (*RECIPES, "bp-lora", "inference", "mezo-in-place")
    parser.add_argument("--method", choices=methods, required=True)
    parser.add_argument("--lora", type=int, default=0)
    parser.add_argument("--factor", type=float, default=1, help="multiplies the default rate")
    parser.add_argument("--steps", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=0)
    parser.add_argument("--batch-size", type=int, default=Settings.batch_size)
    parser.add_argument("--context", type=int, default=Settings.context)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    transformers.utils.logging.set_verbosity_error()
    settings = Settings(
        arguments.model,
        arguments.text,
        "mezo",
        batch_size=arguments.batch_size,
        context=arguments.context,
        lora=arguments.lora,
    )
    if arguments.method == "bp-lora":
        settings = dataclasses.replace(settings, method="bp", lora=8)
    elif arguments.method in RECIPES:
        settings = dataclasses.replace(settings, method=arguments.method)
    task = Reviews(settings) if Path(arguments.text).is_dir() else Training(settings, CPU)
    task.stepper.first_rate *= arguments.factor
    if arguments.kind == "cost":
        print(json.dumps(cost(task, arguments.method)))
    elif arguments.kind == "timed":
        assert isinstance(task, Training)
        print(json.dumps(timed(task, arguments.method, arguments.seconds)))
    else:
        print(json.dumps(train(task, arguments.kind, arguments.steps)))


if __name__ == "__main__":
    main()
