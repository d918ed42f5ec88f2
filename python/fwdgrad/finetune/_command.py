"""The command line."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging

from fwdgrad._recipes import RECIPES
from fwdgrad.finetune._data import SUFFIXES
from fwdgrad.finetune._folder import Row, claimed, read_checkpoint
from fwdgrad.finetune._output import say
from fwdgrad.finetune._reward_training import RewardTraining
from fwdgrad.finetune._run import run
from fwdgrad.finetune._settings import Refusal, Settings, one_line
from fwdgrad.finetune._training import BaseTraining, Training
from fwdgrad.transformers._evolution import GENERATIONS, LEAST_RATE
from fwdgrad.transformers._rollouts import MAX_COMPLETION_LENGTH, REPLIES_AT_ONCE

_DEFAULT_STEPS = 100
_LIMITS = {"--batch-size": 65_536, "--lora": 4_096}
_NEEDS = {"reward": "data", "max_completion_length": "reward", "context": "text"}
_PATHS = ("model", "text", "data", "reward")


def _above(least: int, kind: type[int | float]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not least < (value := kind(text)) < 2**63:
            raise argparse.ArgumentTypeError(f"must be above {least} and finite, but is {text}")
        return value

    parse.__name__ = kind.__name__  # argparse puts it in its message for a value that is no number.
    return parse


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m fwdgrad.finetune",
        description="Fine-tunes a causal language model on text, on chats or on a reward.",
        epilog="The methods are "
        + "; ".join(f"{name}: {recipe.label}" for name, recipe in RECIPES.items())
        + ". The limits are "
        + ", ".join(f"{flag} {most:,}" for flag, most in _LIMITS.items())
        + ".",
        argument_default=argparse.SUPPRESS,
    )
    add, count, number = parser.add_argument, _above(0, int), _above(0, float)
    add("--model", metavar="NAME_OR_FOLDER", help="a name on the Hugging Face hub, or a folder")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--text", metavar="FILE", help="UTF-8 text, whose last tenth is held out")
    source(
        "--data",
        metavar="FILE",
        help="rows with 'messages', or 'prompt' and 'completion', whose last tenth is held out "
        f"({', '.join(SUFFIXES)})",
    )
    add(
        "--reward",
        metavar="FILE.py:NAME",
        help="trains by ES on this function's reward for replies to each 'prompt' of --data",
    )
    add(
        "--max-completion-length",
        type=count,
        help=f"tokens in a reply, under --reward (default: {MAX_COMPLETION_LENGTH})",
    )
    add("--out", metavar="DIR", required=True, help="a new or empty folder")
    limit = parser.add_mutually_exclusive_group().add_argument
    limit("--steps", type=count, help=f"steps in all (default: {_DEFAULT_STEPS})")
    limit("--seconds", type=number, help="seconds of training in all, without validation")
    add("--method", choices=RECIPES, help=f"(default: {Settings.method})")
    add(
        "--batch-size",
        type=count,
        help=f"sequences in a step (default: {Settings.batch_size}, "
        f"or {REPLIES_AT_ONCE} with --reward)",
    )
    add(
        "--context",
        type=count,
        help=f"tokens in a sequence of --text (default: {Settings.context})",
    )
    add("--lora", metavar="RANK", type=count, nargs="?", const=8, help="train adapters (rank 8)")
    add("--dtype", choices=("float32", "bfloat16"), help=f"(default: {Settings.dtype})")
    add("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    add("--lr", type=number, help="the first step's rate (default: by method and model)")
    add(
        "--seed", type=_above(-1, int), help=f"decides batches and noise (default: {Settings.seed})"
    )
    add("--resume", action="store_true", default=False, help="go on with the run in DIR")
    return parser


def _device(name: str) -> torch.device:
    found = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if ("cuda:0" if name == "cuda" else name) not in found:
        raise Refusal(f"--device is {name}, but this PyTorch finds only {', '.join(found)}.")
    return torch.device(name)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _absolute(path: str) -> str:
    """Leaves a name on the hub, or the path of no file, as it is."""
    expanded = os.path.expanduser(path)
    return os.path.abspath(expanded) if os.path.exists(expanded) else path


def _new_settings(given: dict[str, Any]) -> Settings:
    if not (given.get("model") and (given.get("text") or given.get("data"))):
        raise Refusal("a new run needs --model, and --text or --data.")
    for name, needed in _NEEDS.items():
        if name in given and needed not in given:
            raise Refusal(f"{_flag(name)} needs {_flag(needed)}.")
    for flag, most in _LIMITS.items():
        if (value := given.get(flag[2:].replace("-", "_"), 0)) > most:
            raise Refusal(f"{flag} must be at most {most:,}, but is {value:,}.")
    if (suffix := Path(given.get("text", "")).suffix.lower()) in SUFFIXES:
        raise Refusal(
            f"--text takes plain text. For {suffix} rows, such as chat messages, use --data."
        )
    if "reward" not in given:
        return Settings(**given)
    if "method" in given:
        raise Refusal("--reward trains by ES, and takes no --method.")
    given.setdefault("batch_size", REPLIES_AT_ONCE)
    given.setdefault("max_completion_length", MAX_COMPLETION_LENGTH)
    settings = Settings(**given, method="es")
    if settings.batch_size % GENERATIONS:
        raise Refusal(f"--batch-size must be a multiple of {GENERATIONS}, the replies to a prompt.")
    return settings


def _training(settings: Settings, device: torch.device) -> BaseTraining:
    if settings.reward and (settings.lr or LEAST_RATE) < LEAST_RATE:
        raise Refusal(
            f"with --reward, --lr is a share of a typical weight, and {settings.lr} would learn "
            "nothing. Leave it out."
        )
    return (RewardTraining if settings.reward else Training)(settings, device)


def _resumed(
    state: dict[str, Any], given: dict[str, Any], device: torch.device
) -> tuple[BaseTraining, list[Row]]:
    """The model and the data may have moved, since digests are compared. A reward may change."""
    stored = state["settings"]
    for name, value in given.items():
        if name in _PATHS and not stored[name]:
            raise Refusal(f"the run was started with no {_flag(name)}.")
        if name not in (*_PATHS, "lr") and value != stored[name]:
            raise Refusal(
                f"the run was started with {_flag(name)} {stored[name]}, and not {value}."
            )
    training = _training(Settings(**(stored | given)), device)
    for name, digest in training.digests.items():
        if digest != state["digests"][name]:
            found = getattr(training.settings, name)
            raise Refusal(f"{found} is not the {name} that the run was started with.")
    training.stepper.load_state_dict(state["stepper"])
    return training, [Row(*row) for row in state["rows"]]


def _finetune(flags: dict[str, Any], folder: Path) -> int:
    device = _device(flags["device"])
    given = {f.name: flags[f.name] for f in dataclasses.fields(Settings) if f.name in flags}
    for name in given.keys() & _PATHS:
        path = given[name].rpartition(":")[0] if name == "reward" else given[name]
        given[name] = _absolute(path) + given[name].removeprefix(path)
    limits = {unit: flags[unit] for unit in ("steps", "seconds") if unit in flags}
    if flags["resume"]:
        state = read_checkpoint(folder)
        limits = limits or state["limits"]
        training, rows = _resumed(state, given, device)
        del state
    else:
        training, rows = _training(_new_settings(given), device), []

    stepper = training.stepper
    say(f"{stepper.recipe.label}, at a rate of {stepper.first_rate:g}.")
    finished = run(training, rows, limits or {"steps": _DEFAULT_STEPS}, folder)
    measure, sign = training.settings.measure
    say(
        f"The held-out {measure} went from {sign * rows[0].validation_loss:.3f} to "
        f"{sign * rows[-1].validation_loss:.3f} in {stepper.steps} steps and "
        f"{stepper.seconds:.0f} s. The model is in {folder / 'model'}."
        + ("" if finished else " Go on with --resume.")
    )
    return 0 if finished else 1 if training.must_stop else 130


def main(arguments: list[str] | None = None) -> int:
    """Returns the exit status."""
    flags = vars(_parser().parse_args(arguments))
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    folder = Path(os.path.expanduser(flags["out"]))
    try:
        with claimed(folder, resume=flags["resume"]):
            return _finetune(flags, folder)
    except KeyboardInterrupt:
        return 130
    except (Refusal, OSError, ValueError, RuntimeError, MemoryError) as error:
        message = one_line(error).replace("own credit and no guess", "--method own-credit")
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in message:
            message = "out of memory. Lower --batch-size, --context or --lora, or use bfloat16."
        print(f"fwdgrad.finetune: {message}", file=sys.stderr)
        return 1
