"""The ways to fine-tune a pretrained model, each a preset of `LeanES` or of PyTorch's Adam."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import fwdgrad
from fwdgrad import EstimatorOptions

_MANY_OUTPUTS = 50_000


def _head_backprop(_: bool) -> EstimatorOptions:
    return {
        "perturb": "activations",
        "guess": fwdgrad.HeadBackpropGuess(),
        "guess_use": fwdgrad.GuessAlone(),
        "whitening": 10,
        "normalise": True,
    }


def _own_credit(has_16_bits: bool) -> EstimatorOptions:
    return {
        "perturb": "activations",
        "credit": fwdgrad.OwnCredit(),
        "probe": fwdgrad.Dual() if has_16_bits else fwdgrad.OneSided(sigma=1e-3),
        "distribution": "rademacher",
        "whitening": 1,
        "normalise": True,
    }


def _causal_credit(has_16_bits: bool) -> EstimatorOptions:
    return _own_credit(has_16_bits) | {"credit": fwdgrad.CausalCredit(1), "population": 4}


# The published sigmas suit float32. In 16 bits, rounding decides, so the first step measures one.
def _mezo(has_16_bits: bool) -> EstimatorOptions:
    return {"probe": fwdgrad.Antithetic(sigma=None if has_16_bits else 1e-3)}


def _fzoo(has_16_bits: bool) -> EstimatorOptions:
    return {
        "population": 8,
        "probe": fwdgrad.OneSided(sigma=None if has_16_bits else 1e-4),
        "distribution": "rademacher",
        "rule": fwdgrad.StandardisedLosses(),
    }


@dataclass(frozen=True)
class Recipe:
    """One way to fine-tune. docs/benchmarks.md says how its numbers were found."""

    label: str
    backward_pass: str
    """How far one goes: "none", "head", "last block" or "all". It is only reported."""
    lean_options: Callable[[bool], EstimatorOptions] | None
    """Given whether the model computes in 16 bits, it returns LeanES's keywords. None is Adam."""
    rate: float
    lora_rate: float
    on_activations: bool = False
    """Such a recipe's rates are shares of the size of a typical weight."""
    decay: Callable[[int], float] = lambda _: 1
    """Given the number of steps taken, it returns the share of the rate that is left."""
    takes_token_losses: bool = False
    """Whether the closure must return a loss for each token, and not their mean."""
    rate_grows_with_depth: bool = False
    only_last_block: bool = False

    def default_rate(self, model: nn.Module, *, lora: bool) -> float:
        """Returns the rate of the first step."""
        rate = self.lora_rate if lora else self.rate
        if not self.on_activations:
            return rate
        sizes = [
            root_mean_square(weight)
            for weight in (layer.weight for layer in _inner_layers(model))
            # Adapters are small, and half of them start at zero, so they do not count.
            if not (lora and weight.requires_grad)
        ]
        typical = statistics.median(sizes)
        # More layers each take a smaller step. Under own credit, one slope weighs all their noise.
        share = min(1, _MANY_OUTPUTS / max(_trainable_outputs(model), 1))
        rate *= share ** (1 if self.takes_token_losses else 0.5)
        return float(f"{rate * typical:.2g}")

    def groups(self, model: nn.Module, rate: float) -> list[dict[str, Any]]:
        """Returns an optimiser's group for each of `parameters`, with its `share` of the rate.

        The residual guess is worse the further a layer lies from the head. At the full rate, the
        first layers drift until the loss rises again.
        """
        named = self.parameters(model)
        by_depth = self.rate_grows_with_depth
        shares = [(i + 1) / len(named) if by_depth else 1 for i in range(len(named))]
        return [
            {"params": [each], "lr": rate * share, "share": share}
            for each, share in zip(named, shares, strict=True)
        ]

    def parameters(self, model: nn.Module) -> list[tuple[str, nn.Parameter]]:
        """Returns those of the model's trainable parameters that this recipe moves."""
        parts: list[nn.Module] = [model]
        if self.on_activations:
            parts = list(_inner_layers(model))
        elif self.only_last_block:
            lists = [part for part in model.modules() if isinstance(part, nn.ModuleList)]
            parts = [max(lists, key=len)[-1]] if lists else parts
        chosen = {id(parameter) for part in parts for parameter in part.parameters()}
        return [
            (name, parameter)
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and id(parameter) in chosen
        ]

    @contextlib.contextmanager
    def sparing(self, model: nn.Module) -> Iterator[None]:
        """Around a step, freezes the layers of a large model whose noise would drown the signal.

        A token's one slope weighs the noise on all layers. Most of its variance comes from the
        first blocks' attention, whose outputs are small. So credit for tokens keeps to the later
        half of the feed-forward outputs, which are the layers with the most inputs.
        """
        with contextlib.ExitStack() as thaw:
            if self.takes_token_losses and _trainable_outputs(model) > _MANY_OUTPUTS:
                layers = _inner_layers(model)
                most = max(map(inputs_of, layers))
                wide = [each for each in layers if inputs_of(each) == most]
                kept = [each for each in wide[len(wide) // 2 :] if each.weight.requires_grad]
                for layer in set(layers).difference(kept) if kept else ():
                    for parameter in layer.parameters():
                        thaw.callback(parameter.requires_grad_, parameter.requires_grad)
                        parameter.requires_grad_(False)
            yield


def root_mean_square(weight: torch.Tensor) -> float:
    """Returns that of the weight's values, also if they are quantised."""
    values = weight.detach().dequantize().float()
    return float(torch.linalg.vector_norm(values) / weight.numel() ** 0.5)


def inputs_of(layer: nn.Linear | Conv1D) -> int:
    """Returns the length of the layer's input."""
    return int(layer.nx if isinstance(layer, Conv1D) else layer.in_features)


def _trainable_outputs(model: nn.Module) -> int:
    trainable = (layer for layer in _inner_layers(model) if layer.weight.requires_grad)
    return sum(layer.weight.numel() // inputs_of(layer) for layer in trainable)


def _inner_layers(model: nn.Module) -> list[nn.Linear | Conv1D]:
    """Returns the linear layers, apart from one that has an output for each word.

    That one is often tied to the embedding, and moving it costs more time and loss than it gains.
    A LoRA's first matrix is left out too, since the rate that suits the second would swamp it.
    """
    words = getattr(model, "get_output_embeddings", lambda: None)()
    return [
        part
        for name, part in model.named_modules()
        if isinstance(part, nn.Linear | Conv1D) and part is not words and "lora_A" not in name
    ]


RECIPES = {
    "head-bp": Recipe(
        "Residual guess (backprop through the head)",
        "head",
        _head_backprop,
        rate=1.6e-2,
        lora_rate=0.8,
        on_activations=True,
        decay=lambda steps: 1 / (1 + steps / 40),
        rate_grows_with_depth=True,
    ),
    "own-credit": Recipe(
        "Own credit (forward-only)",
        "none",
        _own_credit,
        rate=4e-3,
        lora_rate=0.1,
        on_activations=True,
        decay=lambda steps: 1 / (1 + steps / 300) ** 0.5,
        takes_token_losses=True,
    ),
    "mezo": Recipe("MeZO (forward-only)", "none", _mezo, rate=5.66e-6, lora_rate=2e-3),
    "fzoo": Recipe("FZOO (forward-only)", "none", _fzoo, rate=3e-4, lora_rate=2e-2),
    "bp": Recipe("Backprop with Adam", "all", None, rate=1e-4, lora_rate=1e-3),
    "bp-last": Recipe(
        "Backprop in the last block",
        "last block",
        None,
        rate=4e-4,
        lora_rate=4e-3,
        only_last_block=True,
    ),
}

# It follows a reward on generated text, so it is no method for a loss. See docs/rewards.md.
REWARDS = Recipe(
    "ES on rewards (forward-only)",
    "none",
    None,
    rate=0.3,
    lora_rate=0.3,
    decay=lambda steps: 1 / (1 + steps / 15),
)

# For adapters on attention. Keys and values act on later tokens, which own credit leaves out.
CAUSAL_CREDIT = replace(
    RECIPES["own-credit"],
    label="Causal credit (forward-only)",
    lean_options=_causal_credit,
    lora_rate=0.6,
)


def positions_of(model: Any) -> float:  # noqa: ANN401
    """Returns the most tokens that the model takes in a sequence, which may be infinite."""
    most = getattr(model.config, "max_position_embeddings", None) or 0
    return most if most > 0 else math.inf


def computes_in_16_bits(model: nn.Module) -> bool:
    """Returns whether any of the model's floating-point parameters has 16 bits."""
    return any(parameter.dtype in (torch.bfloat16, torch.half) for parameter in model.parameters())
