"""A causal language model, a text and a recipe, and the steps that they have taken."""

import hashlib
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import SafetensorError
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D
from transformers.utils.peft_utils import find_adapter_config_file

from fwdgrad._recipes import RECIPES, Recipe, computes_in_16_bits
from fwdgrad.finetune._settings import Refusal, Settings, one_line
from fwdgrad.finetune._text import Batches, read_text
from fwdgrad.optim import LeanES


@torch.no_grad()
def _looks_ahead(model: torch.nn.Module) -> bool:
    """An encoder such as BERT loads as a causal model, and would learn to copy the next token."""
    one, other = (model(input_ids=torch.tensor([[0, last]])).logits[0] for last in (0, 1))
    change = (one - other).abs().amax(1)
    return bool(change[0] > 1e-4 * change[1])


def _digest_of(model: torch.nn.Module) -> str:
    """Returns a hash of every thousandth weight, but for those of adapters."""
    digest = hashlib.sha256()
    for name, weight in model.named_parameters():
        if "lora_" not in name:
            digest.update(repr(weight.detach().flatten()[::1000].tolist()).encode())
    return digest.hexdigest()


def _refuse_too_many_tokens(settings: Settings, words: int, device: torch.device) -> None:
    """Linux grants more memory than it has, and kills the process that then uses it."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    most = memory // (8 * words)  # A token's logits and their logarithmic softmax, in float32.
    if (tokens := settings.batch_size * settings.context) > most:
        raise Refusal(
            f"--batch-size times --context is {tokens:,} tokens, but the memory of {device} holds "
            f"this model's logits for at most {most:,}."
        )


def load_model(settings: Settings, device: torch.device) -> tuple[Any, Any]:
    """Returns the model, with any adapters and with dropout off, and its tokenizer."""
    if settings.model.startswith((".", "/")) and not Path(settings.model).is_dir():
        raise Refusal(f"cannot load the model {settings.model}: there is no such folder.")
    try:
        if find_adapter_config_file(settings.model):
            raise ValueError("it is an adapter. Merge it first, with PEFT's merge_and_unload.")
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            settings.model, dtype=settings.dtype, output_loading_info=True, trust_remote_code=False
        )
        tokenizer = AutoTokenizer.from_pretrained(settings.model, trust_remote_code=False)
    except (ImportError, OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise Refusal(f"cannot load the model {settings.model}: {one_line(error)}") from None
    model, loading = loaded
    if missing := sorted(loading["missing_keys"]):
        raise Refusal(f"{settings.model} is no whole causal language model: it lacks {missing[0]}.")
    if not tokenizer.encode("a word", add_special_tokens=False):
        raise Refusal(f"{settings.model} has no tokenizer.")
    if _looks_ahead(model):
        raise Refusal(f"{settings.model} sees later tokens, so it is not a causal language model.")
    positions = getattr(model.config, "max_position_embeddings", settings.context)
    if 0 < positions < settings.context:
        raise Refusal(f"--context is {settings.context}, but the model takes {positions} tokens.")
    if settings.lora:
        torch.manual_seed(settings.seed)
        adapters = peft.LoraConfig(
            r=settings.lora,
            lora_alpha=2 * settings.lora,
            target_modules="all-linear",
            fan_in_fan_out=any(isinstance(part, Conv1D) for part in model.modules()),
        )
        return peft.get_peft_model(model, adapters).to(device).eval(), tokenizer
    return model.to(device).eval(), tokenizer


class Stepper:
    """Takes a recipe's steps on a model, and counts them, their forward passes and their time."""

    def __init__(self, model: torch.nn.Module, settings: Settings) -> None:
        self._model = model
        self.recipe: Recipe = RECIPES[settings.method]
        self.first_rate = settings.lr or self.recipe.default_rate(model, lora=settings.lora > 0)
        self.moved: dict[str, torch.Tensor] = dict(self.recipe.parameters(model))
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in self.moved)
        self.optimizer: torch.optim.Optimizer
        self._rounded: dict[str, torch.Tensor] = {}
        if self.recipe.lean_options is None:
            # Most of Adam's updates round to nothing in 16 bits, so it moves float32 copies.
            self._rounded = {name: w for name, w in self.moved.items() if w.dtype.itemsize < 4}
            self.moved |= {name: w.detach().float() for name, w in self._rounded.items()}
            self.optimizer = torch.optim.Adam(self.moved.values(), self.first_rate, fused=True)
            if settings.lora and not self.recipe.only_last_block:
                # transformers' own checkpointing needs training mode, which turns dropout on.
                for part in model.modules():
                    if isinstance(part, GradientCheckpointingLayer):
                        part.forward = partial(checkpoint, part.forward, use_reentrant=False)
        else:
            options = self.recipe.lean_options(computes_in_16_bits(model))
            options["seed"] = settings.seed
            self.optimizer = LeanES(
                self.recipe.groups(model, self.first_rate), self.first_rate, **options
            )
        self.steps = 0
        self.passes = 0
        self.seconds = 0.0

    @property
    def rate(self) -> float:
        """That of the next step."""
        return self.first_rate * self.recipe.decay(self.steps)

    def step(self, losses: Callable[[], torch.Tensor]) -> float:
        """Returns the mean of the `losses`, of which there is one for each example or token."""

        def counted() -> torch.Tensor:
            self.passes += 1
            return losses() if self.recipe.takes_token_losses else losses().mean()

        start = time.perf_counter()
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate * group.get("share", 1)
        if isinstance(self.optimizer, LeanES):
            with self.recipe.stepping(self._model):
                loss = self.optimizer.step(counted)
        else:
            loss = counted()
            loss.backward()
            for name, weight in self._rounded.items():
                if weight.grad is not None:
                    self.moved[name].grad, weight.grad = weight.grad.float(), None
            self.optimizer.step()
            self.optimizer.zero_grad()
            for name, weight in self._rounded.items():
                weight.detach().copy_(self.moved[name])
        if loss.is_cuda:
            torch.cuda.synchronize(loss.device)
        self.steps += 1
        self.seconds += time.perf_counter() - start
        return loss.item()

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
            self._rounded.get(name, parameter).detach().copy_(parameter)


class Training:
    """Predicts each token of a text from those before it."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        text = read_text(settings.text)
        self.settings = settings
        self.model, self._tokenizer = load_model(settings, device)
        self.batches = Batches(text, self._tokenizer, settings)
        words = self.model.get_input_embeddings().num_embeddings
        if self.batches.largest_token >= words:
            raise Refusal(f"the tokenizer of {settings.model} has tokens that the model lacks.")
        _refuse_too_many_tokens(settings, words, device)
        self.digests = {"text": self.batches.digest, "model": _digest_of(self.model)}
        self.stepper = Stepper(self.model, settings)
        self._device = device

    def losses(self, batch: torch.Tensor) -> torch.Tensor:
        """Returns each token's loss: `[sequences, context]`."""
        logits = self.model(input_ids=batch[:, :-1], use_cache=False).logits.float()
        losses = functional.cross_entropy(
            logits.flatten(0, 1), batch[:, 1:].flatten(), reduction="none"
        )
        return losses.view(len(batch), -1)

    def step(self) -> float:
        """Takes the next step, and returns its batch's loss."""
        batch = self.batches.training(self.stepper.steps).to(self._device)
        return self.stepper.step(lambda: self.losses(batch))

    @torch.no_grad()
    def validation_loss(self) -> float:
        """Returns the mean loss on the held-out text."""
        losses = [self.losses(batch.to(self._device)) for batch in self.batches.validation]
        return torch.cat(losses).mean().item()

    def save_model(self, folder: Path, *, merge: bool) -> None:
        """Writes it for `from_pretrained`, which needs adapters merged. No step can follow that."""
        whole = self.model
        if self.settings.lora:
            whole = whole.merge_and_unload() if merge else whole.get_base_model()
        # transformers refuses to save some settings for generation that it has loaded itself.
        generation, whole.generation_config = whole.generation_config, GenerationConfig()
        whole.save_pretrained(folder)
        whole.generation_config = generation
        generation.to_json_file(folder / "generation_config.json")
        self._tokenizer.save_pretrained(folder)
