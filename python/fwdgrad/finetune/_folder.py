"""What a run leaves in its folder. docs/formats.md describes the files."""

import contextlib
import csv
import dataclasses
import fcntl
import os
import pickle
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from safetensors import SafetensorError

from fwdgrad.finetune._settings import Refusal, Settings, one_line
from fwdgrad.finetune._training import BaseTraining

_FORMAT = 2
_RESULTS_FORMAT = 1
_CHECKPOINT = "checkpoint.pt"
_RESULTS = "results.csv"
_PLOT = "loss.png"
_ASIDE = ".unfinished-"


class Row(NamedTuple):
    """One validation. The training loss is the mean since the row before."""

    lr: float
    step: int
    forward_passes: int
    seconds: float
    training_loss: float | None
    validation_loss: float


@contextlib.contextmanager
def claimed(folder: Path, *, resume: bool) -> Iterator[None]:
    """Keeps other runs out of `folder`, which must be writable, and empty unless to `resume`."""
    if resume and not (folder / _CHECKPOINT).is_file():
        raise Refusal(f"there is no run to resume in {folder}.")
    if folder.exists() and not folder.is_dir():
        raise Refusal(f"{folder} is a file, and not an empty folder. Choose another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as lock:
        lock.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Refusal(f"another run is using {folder}. Choose another --out.") from None
        for left_by_a_killed_run in folder.glob(_ASIDE + "*"):
            shutil.rmtree(left_by_a_killed_run)
        if not resume and (folder / _CHECKPOINT).exists():
            raise Refusal(f"{folder} holds a run. Go on with --resume, or choose another --out.")
        if not resume and any(folder.iterdir()):
            raise Refusal(f"{folder} exists, and is not an empty folder. Choose another --out.")
        with _aside(folder):
            pass  # A read-only folder is refused before the model is loaded.
        yield


def read_checkpoint(folder: Path) -> dict[str, Any]:
    """Returns what `save` stored. Its tensors stay on the disk until they are read."""
    path = folder / _CHECKPOINT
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
    if state["fwdgrad_finetune_format"] == 1:
        state["settings"] = dataclasses.asdict(Settings(**state["settings"], start_token=False))
    return state


def rehearse(
    folder: Path, training: BaseTraining, rows: list[Row], limits: dict[str, float]
) -> None:
    """Writes all that `save` will and deletes it, so that what can fail does so early."""
    with _aside(folder) as aside:
        _write_checkpoint(aside / _CHECKPOINT, training, rows, limits)
        size = (aside / _CHECKPOINT).stat().st_size
        if not (folder / _CHECKPOINT).exists() and shutil.disk_usage(folder).free < size:
            raise OSError(f"there is no room for two checkpoints of {size / 2**20:,.0f} MiB")
        _write_results(aside / _RESULTS, training.settings, rows)
        _plot(aside / _PLOT, training.settings, rows)
        training.save_model(aside / "model", merge=False)


def save(
    folder: Path, training: BaseTraining, rows: list[Row], limits: dict[str, float], *, last: bool
) -> None:
    """Writes the checkpoint, the results and the plot, and if it is the `last` time, the model.

    The checkpoint goes first and alone, since a resumed run can make all the rest from it.
    Whenever the process dies, each file is whole, and any results describe any model beside them.
    """
    with _aside(folder) as aside:
        _write_checkpoint(aside / _CHECKPOINT, training, rows, limits)
        _move_files(aside, folder)
        model, hidden_model = folder / "model", folder / ".model"
        if model.exists() and not last:
            return
        _write_results(aside / _RESULTS, training.settings, rows)
        _plot(aside / _PLOT, training.settings, rows)
        if last:
            training.save_model(aside / "model", merge=True)
            for name in (_RESULTS, _PLOT):
                (folder / name).unlink(missing_ok=True)
            # The model's folder may hold the user's own files, so it is updated out of sight.
            if model.exists():
                model.replace(hidden_model)
            _move_files(aside / "model", hidden_model)
            hidden_model.replace(model)
        _move_files(aside, folder)


@contextlib.contextmanager
def _aside(folder: Path) -> Iterator[Path]:
    """Gives a temporary folder inside `folder`, and makes a refusal of any failure to write."""
    try:
        with tempfile.TemporaryDirectory(prefix=_ASIDE, dir=folder) as name:
            yield Path(name)
    except (OSError, RuntimeError, SafetensorError) as error:
        # torch.save hides the system's reason, such as a full disk, behind an error of its own.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        kept = " --resume goes on from its checkpoint." if (folder / _CHECKPOINT).exists() else ""
        raise Refusal(f"cannot save in {folder}: {one_line(cause)}.{kept}") from None


def _move_files(source: Path, target: Path) -> None:
    for path in [path for path in source.rglob("*") if path.is_file()]:
        with path.open("rb") as file:
            os.fsync(file)  # Otherwise a power cut could leave the new name on an empty file.
        moved = target / path.relative_to(source)
        moved.parent.mkdir(parents=True, exist_ok=True)
        path.replace(moved)


def _write_checkpoint(
    path: Path, training: BaseTraining, rows: list[Row], limits: dict[str, float]
) -> None:
    settings = dataclasses.replace(training.settings, lr=training.stepper.first_rate)
    state = {
        "fwdgrad_finetune_format": _FORMAT,
        "settings": dataclasses.asdict(settings),
        "limits": limits,
        "digests": training.digests,
        "rows": [tuple(row) for row in rows],
        "stepper": training.stepper.state_dict(),
    }
    with path.open("wb") as file:
        torch.save(state, file)


def _write_results(path: Path, settings: Settings, rows: list[Row]) -> None:
    backward_pass = settings.recipe.backward_pass
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["format", "method", "backward_pass", *Row._fields])
        writer.writerows([_RESULTS_FORMAT, settings.method, backward_pass, *r] for r in rows)


def _plot(path: Path, settings: Settings, rows: list[Row]) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    seconds = [row.seconds for row in rows]
    sign = settings.measure[1]
    training_losses = [sign * (row.training_loss or float("nan")) for row in rows]
    axes.plot(seconds, training_losses, ".:", color="grey", label="Training batches")
    axes.plot(seconds, [sign * row.validation_loss for row in rows], ".-", label="Held out")
    title = f"{Path(settings.model).name}: {settings.recipe.label}"
    axes.set_title(title, parse_math=False)
    axes.set(
        xlabel="Seconds of training", ylabel="Reward" if settings.reward else "Loss (nats a token)"
    )
    axes.legend()
    figure.savefig(path, dpi=120)
