"""A causal language model, its data and a recipe, and the steps that they have taken."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from fwdgrad._recipes import Recipe, computes_in_16_bits, positions_of
from fwdgrad.finetune._data import read_rows
from fwdgrad.finetune._dialogues import Dialogues
from fwdgrad.finetune._model import digest_of, save_model
from fwdgrad.finetune._model import load_model as load_model
from fwdgrad.finetune._settings import Refusal, Settings
from fwdgrad.finetune._text import NO_TARGET, Batch, Batches, read_text
from fwdgrad.optim import LeanES


def _refuse_too_many_tokens(
    settings: Settings, longest: int, words: int, device: torch.device
) -> None:
    """Linux grants more memory than it has, and kills the process that then uses it."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    most = memory // (8 * words)  # A token's logits and their logarithmic softmax, in float32.
    if (tokens := settings.batch_size * longest) > most:
        length = "--context" if settings.text else "the longest row"
        raise Refusal(
            f"--batch-size times {length} is {tokens:,} tokens, but the memory of {device} holds "
            f"this model's logits for at most {most:,}."
        )


class BaseStepper:
    """An optimiser with its falling rate. It counts the steps, their passes and their time."""

    def __init__(
        self,
        recipe: Recipe,
        first_rate: float,
        optimizer: torch.optim.Optimizer,
        moved: Mapping[str, torch.Tensor],
    ) -> None:
        self.recipe = recipe
        self.first_rate = first_rate
        self.optimizer = optimizer
        self.moved = moved
        self.steps = 0
        self.passes = 0
        self.seconds = 0.0

    @property
    def rate(self) -> float:
        """That of the next step."""
        return self.first_rate * self.recipe.decay(self.steps)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Sets the rate of the step inside, and counts and times that step."""
        start = time.perf_counter()
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate * group.get("share", 1)
        yield
        if (device := next(iter(self.moved.values())).device).type == "cuda":
            torch.cuda.synchronize(device)
        self.steps += 1
        self.seconds += time.perf_counter() - start

    def state_dict(self) -> dict[str, Any]:
        """Returns all that the steps have changed."""
        return {
            "counts": (self.steps, self.passes, self.seconds),
            "weights": {name: parameter.detach() for name, parameter in self.moved.items()},
            "optimizer": self.optimizer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resumes from a `state_dict`."""
        self.optimizer.load_state_dict(state["optimizer"])
        self.steps, self.passes, self.seconds = state["counts"]
        for name, parameter in self.moved.items():
            parameter.detach().copy_(state["weights"][name])


class Stepper(BaseStepper):
    """Takes a recipe's steps on a loss."""

    def __init__(self, model: torch.nn.Module, settings: Settings) -> None:
        self._model, recipe = model, settings.recipe
        rate = settings.lr or recipe.default_rate(model, lora=settings.lora > 0)
        moved: dict[str, torch.Tensor] = dict(recipe.parameters(model))
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in moved)
        optimizer: torch.optim.Optimizer
        self._rounded: dict[str, torch.Tensor] = {}
        if recipe.lean_options is None:
            # Most of Adam's updates round to nothing in 16 bits, so it moves float32 copies.
            self._rounded = {name: w for name, w in moved.items() if w.dtype.itemsize < 4}
            moved |= {name: w.detach().float() for name, w in self._rounded.items()}
            optimizer = torch.optim.Adam(moved.values(), rate, fused=True)
            if settings.lora and not recipe.only_last_block:
                # transformers' own checkpointing needs training mode, which turns dropout on.
                for part in model.modules():
                    if isinstance(part, GradientCheckpointingLayer):
                        part.forward = partial(checkpoint, part.forward, use_reentrant=False)
        else:
            options = recipe.lean_options(computes_in_16_bits(model))
            options["seed"] = settings.seed
            optimizer = LeanES(recipe.groups(model, rate), rate, **options)
        super().__init__(recipe, rate, optimizer, moved)

    def step(self, losses: Callable[[], torch.Tensor]) -> float:
        """Returns the mean of the `losses`, of which there is one for each example or token."""

        def counted() -> torch.Tensor:
            self.passes += 1
            return losses() if self.recipe.takes_token_losses else losses().mean()

        with self.stepping(), self.recipe.sparing(self._model):
            if isinstance(self.optimizer, LeanES):
                return self.optimizer.step(counted).item()
            loss = counted()
            loss.backward()
            for name, weight in self._rounded.items():
                if weight.grad is not None:
                    self.moved[name].grad, weight.grad = weight.grad.float(), None
            self.optimizer.step()
            self.optimizer.zero_grad()
            self._round()
            return loss.item()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resumes from a `state_dict`."""
        super().load_state_dict(state)
        self._round()

    def _round(self) -> None:
        for name, weight in self._rounded.items():
            weight.detach().copy_(self.moved[name])


class BaseTraining:
    """What the command's loop and its folder need of a run."""

    stepper: BaseStepper
    last_step = 0
    """The limit of steps, or 0 if the limit is one of time."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.settings = settings
        self.model, self._tokenizer = load_model(settings, device)
        self.digests = {"model": digest_of(self.model)}
        self._words: int = self.model.get_input_embeddings().num_embeddings

    @property
    def must_stop(self) -> bool:
        """Whether to save and stop before the limit."""
        return False

    def step(self) -> float:
        """Takes the next step, and returns its batch's loss."""
        raise NotImplementedError

    def validation_loss(self) -> float:
        """Returns the mean loss on the held-out data."""
        raise NotImplementedError

    def save_model(self, folder: Path, *, merge: bool) -> None:
        """No step can follow a `merge` of adapters."""
        save_model(self.model, self._tokenizer, folder, merge=merge)

    def _refuse_unknown_token(self, token: int) -> None:
        if token >= self._words:
            model = self.settings.model
            raise Refusal(f"the tokenizer of {model} has tokens that the model lacks.")


class Training(BaseTraining):
    """Predicts each token of a text, or of the replies in some data, from those before it."""

    stepper: Stepper

    def __init__(self, settings: Settings, device: torch.device) -> None:
        # The file is read first, as loading a model can take minutes.
        source = read_rows(settings.data) if settings.data else read_text(settings.text)
        super().__init__(settings, device)
        self.batches = (
            Batches(source, self._tokenizer, settings)
            if isinstance(source, str)
            else Dialogues(source, self._tokenizer, settings, positions_of(self.model))
        )
        self._refuse_unknown_token(self.batches.largest_token)
        _refuse_too_many_tokens(settings, self.batches.longest, self._words, device)
        self.digests["data" if settings.data else "text"] = self.batches.digest
        self.stepper = Stepper(self.model, settings)
        self._device = device

    def losses(self, batch: Batch) -> torch.Tensor:
        """Returns each token's loss, `[sequences, tokens]`, which is 0 if it has no target."""
        logits = self.model(input_ids=batch.inputs, use_cache=False).logits.float()
        losses = functional.cross_entropy(
            logits.flatten(0, 1), batch.targets.flatten(), reduction="none", ignore_index=NO_TARGET
        )
        return losses.view(batch.targets.shape)

    def step(self) -> float:
        """Takes the next step, and returns the mean loss of its batch's targets."""
        batch = self.batches.training(self.stepper.steps)
        scale, batch = batch.targets.numel() / batch.count_targets(), batch.to(self._device)
        return self.stepper.step(lambda: self.losses(batch) * scale)

    @torch.no_grad()
    def validation_loss(self) -> float:
        """Returns the mean loss of the held-out targets."""
        batches = self.batches.validation
        total = sum(self.losses(batch.to(self._device)).sum().item() for batch in batches)
        return total / sum(batch.count_targets() for batch in batches)
