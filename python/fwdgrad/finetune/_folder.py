"""What a run leaves in its folder. docs/formats.md describes the files."""

import csv
import dataclasses
import pickle
import tempfile
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure

from fwdgrad._recipes import RECIPES
from fwdgrad.finetune._settings import Refusal, Settings, one_line
from fwdgrad.finetune._training import Training

_FORMAT = 1
_CHECKPOINT = "checkpoint.pt"


class Row(NamedTuple):
    """One validation. The training loss is the mean since the row before."""

    lr: float
    step: int
    forward_passes: int
    seconds: float
    training_loss: float | None
    validation_loss: float


def require_new(folder: Path) -> None:
    """Raises unless `folder` is empty or can be made."""
    if (folder / _CHECKPOINT).exists():
        raise Refusal(f"{folder} holds a run. Go on with it by --resume, or choose another --out.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise Refusal(f"{folder} exists, and is not an empty folder. Choose another --out.")


def read_checkpoint(folder: Path) -> dict[str, Any]:
    """Returns what `save` stored. Its tensors stay on the disk until they are read."""
    path = folder / _CHECKPOINT
    if not path.is_file():
        raise Refusal(f"there is no run to resume in {folder}.")
    try:
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():
                raise Refusal(f"{path} is damaged: the checksum of {damaged} is wrong.")
        state: dict[str, Any] = torch.load(path, "cpu", weights_only=True, mmap=True)
    except (zipfile.BadZipFile, RuntimeError, pickle.UnpicklingError) as error:
        raise Refusal(f"{path} is damaged: {one_line(error)}") from None
    if not isinstance(state, dict) or "fwdgrad_finetune_format" not in state:
        raise Refusal(f"{path} was not written by fwdgrad.finetune.")
    if state["fwdgrad_finetune_format"] > _FORMAT:
        raise Refusal(f"{path} has a newer format than this fwdgrad reads. Upgrade fwdgrad.")
    return state


def save(
    folder: Path, training: Training, rows: list[Row], limits: dict[str, float], *, last: bool
) -> None:
    """Writes the checkpoint, the results and the plot, and if it is the `last` time, the model.

    All are written aside first, so that a failure leaves the earlier ones whole.
    """
    settings = dataclasses.replace(training.settings, lr=training.stepper.first_rate)
    state = {
        "fwdgrad_finetune_format": _FORMAT,
        "settings": dataclasses.asdict(settings),
        "limits": limits,
        "digests": training.digests,
        "rows": [tuple(row) for row in rows],
        "stepper": training.stepper.state_dict(),
    }
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as name:
        aside = Path(name)
        torch.save(state, aside / _CHECKPOINT)
        _write_results(aside / "results.csv", settings, rows)
        _plot(aside / "loss.png", settings, rows)
        _move_files(aside, folder)
        if last:
            training.save_model(aside)
            _move_files(aside, folder / "model")


def _move_files(source: Path, target: Path) -> None:
    for path in [path for path in source.rglob("*") if path.is_file()]:
        moved = target / path.relative_to(source)
        moved.parent.mkdir(parents=True, exist_ok=True)
        path.replace(moved)


def _write_results(path: Path, settings: Settings, rows: list[Row]) -> None:
    backward_pass = RECIPES[settings.method].backward_pass
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["format", "method", "backward_pass", *Row._fields])
        writer.writerows([_FORMAT, settings.method, backward_pass, *r] for r in rows)


def _plot(path: Path, settings: Settings, rows: list[Row]) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    seconds = [row.seconds for row in rows]
    training_losses = [row.training_loss or float("nan") for row in rows]
    axes.plot(seconds, training_losses, ".:", color="grey", label="Training batches")
    axes.plot(seconds, [row.validation_loss for row in rows], ".-", label="Held-out text")
    title = f"{Path(settings.model).name}: {RECIPES[settings.method].label}"
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="Seconds of training", ylabel="Loss (nats a token)")
    axes.legend()
    figure.savefig(path, dpi=120)
