"""The loop of steps, validations and checkpoints."""

import contextlib
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from tqdm import tqdm  # type: ignore[import-untyped]

from fwdgrad.finetune._folder import Row, rehearse, save
from fwdgrad.finetune._output import say
from fwdgrad.finetune._settings import Refusal
from fwdgrad.finetune._training import BaseTraining
from fwdgrad.transformers._rollouts import mean_of_known

_CHECKPOINT_SECONDS = 600
# A validation loss this far above the first, in nats, counts as divergence.
_DIVERGED_BY = 1.0
# Terminals, schedulers and limits on time send these, and each would otherwise end the process.
_ENDING_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")


def is_validation_step(step: int) -> bool:
    """Returns True at 1, 2, 3, 5, 7, 10, 15, 20, 30 and so on, evenly on a logarithmic axis."""
    return str(step).rstrip("0") in ("1", "15", "2", "3", "5", "7")


def validate(training: BaseTraining, rows: list[Row], recent_losses: list[float]) -> None:
    """Adds a row, and empties `recent_losses`."""
    stepper = training.stepper
    mean = mean_of_known(recent_losses)
    loss = training.validation_loss()
    counts = (stepper.steps, stepper.passes, round(stepper.seconds, 3))
    rows.append(Row(stepper.first_rate, *counts, None if math.isnan(mean) else mean, loss))
    recent_losses.clear()


@contextlib.contextmanager
def _stop_on_signals() -> Iterator[threading.Event]:
    """Gives an event that any ending signal sets. A second Ctrl-C ends the program at once.

    The other signals often come twice unasked, as a hang-up does from the terminal and the shell.
    """
    asked = threading.Event()

    def ask(number: int, _: FrameType | None) -> None:
        asked.set()
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)

    with contextlib.ExitStack() as handlers:
        for number in (signal.Signals[name] for name in _ENDING_SIGNALS):
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                before = signal.signal(number, ask)
                handlers.callback(signal.signal, number, before or signal.SIG_DFL)
        yield asked


def _refuse_divergence(training: BaseTraining, loss: float, most: float) -> None:
    # A reward has no scale, and a missing one moves no weight.
    if loss <= most or training.settings.reward:
        return
    stepper = training.stepper
    if stepper.steps == 0:
        raise Refusal(f"the model's loss is {loss} before any step.")
    raise Refusal(
        f"the run diverged: the loss is {loss:.3g} after step {stepper.steps}. No model was saved. "
        f"Try an --lr below {stepper.first_rate:g}."
    )


def run(training: BaseTraining, rows: list[Row], limits: dict[str, float], folder: Path) -> bool:
    """Trains until the limit of "steps" or "seconds", and saves. Returns False if stopped early."""
    stepper = training.stepper
    ((unit, limit),) = limits.items()
    training.last_step = int(limits.get("steps", 0))
    recent: list[float] = []

    def check() -> None:
        validate(training, rows, recent)
        _refuse_divergence(
            training, rows[-1].validation_loss, rows[0].validation_loss + _DIVERGED_BY
        )

    if not rows:
        check()
    first_step = stepper.steps + 1
    saved_at = time.monotonic()
    bar = "{l_bar}{bar}| {n:.0f}/{total:.0f} " + unit + " [{elapsed}<{remaining}{postfix}]"

    def done() -> float:
        return float(min(getattr(stepper, unit), limit))

    progress = tqdm(total=limit, initial=done(), bar_format=bar, leave=False, disable=None)
    with _stop_on_signals() as stop, progress:
        while done() < limit and not stop.is_set():
            recent.append(training.step())
            _refuse_divergence(training, recent[-1], sys.float_info.max)
            if stepper.steps == first_step and done() < limit and not stop.is_set():
                rehearse(folder, training, rows, limits)  # Adam has no state before a step.
            if training.must_stop:
                stop.set()
            progress.update(done() - progress.n)
            must_save = time.monotonic() - saved_at > _CHECKPOINT_SECONDS
            if must_save or is_validation_step(stepper.steps):
                check()
                name, sign = training.settings.measure
                say(f"Step {stepper.steps}: held-out {name} {sign * rows[-1].validation_loss:.3f}")
            if must_save:
                save(folder, training, rows, limits, last=False)
                saved_at = time.monotonic()
        if recent:
            check()
        save(folder, training, rows, limits, last=True)
    return not stop.is_set()
