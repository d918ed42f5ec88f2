"""The Trainer of Hugging Face's transformers, in the memory of inference.

This module needs fwdgrad's extra, `transformers`.
"""

import copy
from typing import Any, cast

import torch
import transformers
from torch import nn
from torch.nn import functional

from fwdgrad._closures import Loss
from fwdgrad._native import Objective
from fwdgrad._recipes import RECIPES, computes_in_16_bits
from fwdgrad.optim import LeanES

__all__ = ["Trainer"]

_WHERE = "fwdgrad.transformers.Trainer"
_IGNORED_LABEL = -100


class _SteppedEarly(LeanES):
    """The Trainer's loop calls `step` with no closure, once `training_step` has taken the step."""

    def step(self, closure: Loss | None = None) -> torch.Tensor | None:  # type: ignore[override]
        return None if closure is None else super().step(closure)


class Trainer(transformers.Trainer):
    """Takes the place of `transformers.Trainer`, with its logging, evaluation and checkpoints.

        arguments = transformers.TrainingArguments("tuned", learning_rate=1e-3)
        fwdgrad.transformers.Trainer(model, arguments, train_dataset=dataset).train()

    `method` is one of those of `python -m fwdgrad.finetune` that need no stored activations:

    "head-bp"
        The residual guess, which backpropagates through the model's head, though no block. It
        takes any loss with a gradient.
    "own-credit"
        Forward-only. It takes the cross-entropy of each label under the model's logits.
    "mezo", "fzoo"
        Forward-only, for any loss.

    Each takes its rate, schedule, weight decay and seed from the arguments, and ignores `optim`,
    `max_grad_norm` and `gradient_checkpointing`. With `gradient_accumulation_steps`, each batch
    takes its share of the step at once. It runs in one process, on one device.
    """

    def __init__(self, *arguments: Any, method: str = "head-bp", **keywords: Any) -> None:  # noqa: ANN401
        methods = [name for name, recipe in RECIPES.items() if recipe.lean_options]
        if method not in methods:
            raise ValueError(f"{_WHERE}: method must be one of {methods}, but is {method!r}.")
        self._recipe = RECIPES[method]
        super().__init__(*arguments, **keywords)
        self._refuse_what_cannot_work()
        if self.args.gradient_checkpointing:
            self.args = copy.copy(self.args)
            self.args.gradient_checkpointing = False

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        """Makes the `LeanES` of the method, unless there is one."""
        if self.optimizer is None:
            module: Any = self.model if model is None else model
            # The Trainer logs the first group's rate, and the last parameter has the whole of it.
            groups = self._recipe.groups(module, self.args.learning_rate)[::-1]
            if not groups:
                raise ValueError(f"{_WHERE}: the model has no trainable weight for this method.")
            decays = set(self.get_decay_parameter_names(module))
            for group in groups:
                ((name, _),) = group["params"]
                group["weight_decay"] = self.args.weight_decay if name in decays else 0.0
            assert self._recipe.lean_options is not None
            options = self._recipe.lean_options(self.args.bf16 or computes_in_16_bits(module))
            options["seed"] = self.args.seed
            self.optimizer = _SteppedEarly(groups, self.args.learning_rate, **options)
        return self.optimizer

    def training_step(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        num_items_in_batch: torch.Tensor | int | None = None,
    ) -> torch.Tensor:
        """Moves the weights on one batch, and returns its share of the loss."""
        model.train()
        batch = self._prepare_inputs(inputs)
        optimizer: Any = getattr(self.optimizer, "optimizer", self.optimizer)
        share = 1 / self.current_gradient_accumulation_steps
        rates = [group["lr"] for group in optimizer.param_groups]
        try:
            for group in optimizer.param_groups:
                group["lr"] = group["lr"] * share
            with self.compute_loss_context_manager():
                objective = self._objective(model, batch, num_items_in_batch)
                loss: torch.Tensor = optimizer.step(objective)
        finally:
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
        return loss.float() * share

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Logs all but the gradient's norm, since no gradient is stored."""
        super().log({key: value for key, value in logs.items() if key != "grad_norm"}, start_time)

    def _objective(
        self, model: nn.Module, batch: dict[str, Any], items: torch.Tensor | int | None
    ) -> Loss:
        """Returns the batch's whole loss. `items` counts the labels of all the step's batches."""
        if not self._recipe.takes_token_losses:
            # These are the cases in which transformers expects a loss that is already a share.
            is_share = self.compute_loss_func or (
                self.model_accepts_loss_kwargs and items is not None
            )
            factor = self.current_gradient_accumulation_steps if is_share else 1
            # compute_loss may take the labels out of the dict that it is given.
            return lambda: (
                factor
                * cast(
                    torch.Tensor, self.compute_loss(model, dict(batch), num_items_in_batch=items)
                )
            )
        labels = batch.get("labels")
        if labels is None or labels.dtype != torch.long:
            raise ValueError(f"{_WHERE}: own-credit needs the batch to have integer 'labels'.")
        if getattr(model, "can_generate", bool)():
            labels = functional.pad(labels[:, 1:], (0, 1), value=_IGNORED_LABEL)
        rest = {key: value for key, value in batch.items() if key != "labels"}
        return Objective.cross_entropy(lambda: model(**rest).logits.float(), labels)

    def _refuse_what_cannot_work(self) -> None:
        own_loss = (
            self.compute_loss_func is not None
            or self.label_smoother is not None
            or type(self).compute_loss is not transformers.Trainer.compute_loss
        )
        by_token = self._recipe.takes_token_losses
        has_encoder = getattr(getattr(self.model, "config", None), "is_encoder_decoder", False)
        obstacles = {
            "it makes its own optimiser, so it takes none": (
                self.optimizer is not None or self.optimizer_cls_and_kwargs is not None
            ),
            "it runs in one process on one device, without DeepSpeed or FSDP": (
                self.args.world_size > 1
                or self.args.n_gpu > 1
                or self.is_deepspeed_enabled
                or self.is_fsdp_enabled
            ),
            "fp16 scales a gradient, which is never stored. Use bf16": self.args.fp16,
            "own-credit computes the cross-entropy itself, so it takes no other loss": (
                by_token and own_loss
            ),
            "own-credit has no slopes for the tokens of an encoder": by_token and has_encoder,
        }
        for reason, applies in obstacles.items():
            if applies:
                raise ValueError(f"{_WHERE}: {reason}.")
