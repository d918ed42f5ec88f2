"""The trainers for a loss."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import transformers
from torch import nn
from torch.nn import functional

from fwdgrad._closures import Loss
from fwdgrad._native import Objective
from fwdgrad._recipes import CAUSAL_CREDIT, RECIPES, computes_in_16_bits
from fwdgrad.optim import LeanES
from fwdgrad.transformers._base import LOGGER, LeanTrainer, SteppedEarly, name_patterns

_WHERE = "fwdgrad.transformers.Trainer"
_IGNORED_LABEL = -100
_FALLBACKS = {
    "causal credit": CAUSAL_CREDIT,
    "own-credit": RECIPES["own-credit"],
    "mezo": RECIPES["mezo"],
}


@contextlib.contextmanager
def _trial(model: nn.Module) -> Iterator[None]:
    """Undoes what a run does to the random generators and to buffers, such as BatchNorm's."""
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    with torch.random.fork_rng(gpus, device_type="cuda"), contextlib.ExitStack() as undo:
        for buffer in filter(torch.Tensor.is_contiguous, model.buffers()):
            undo.callback(buffer.detach().copy_, buffer.detach().clone())
        yield


def _targets(batch: dict[str, Any], key: str, shifted: bool) -> torch.Tensor:
    labels: torch.Tensor = batch[key]
    return functional.pad(labels[:, 1:], (0, 1), value=_IGNORED_LABEL) if shifted else labels


class Trainer(LeanTrainer):
    """Takes the place of `transformers.Trainer`, with its logging, evaluation and checkpoints.

        arguments = transformers.TrainingArguments("tuned")
        fwdgrad.transformers.Trainer(model, arguments, train_dataset=dataset).train()

    `method` is one of those of `python -m fwdgrad.finetune` that need no stored activations:

    "head-bp"
        The residual guess, which backpropagates through the model's head, though no block. It
        takes any loss with a gradient. Where it cannot train the model, as when its guess reaches
        no trainable weight, the first that can of causal credit, "own-credit" and "mezo" takes its
        place. All three are forward-only.
    "own-credit"
        Forward-only. It takes the model's own loss, which must be its logits' cross-entropy.
    "mezo", "fzoo"
        Forward-only, for any loss.

    Each takes its rate, schedule, weight decay and seed from the arguments, and ignores `optim`,
    `max_grad_norm` and `gradient_checkpointing`. A `learning_rate` left at its default stands for
    the command's rate. The first step logs the method, the rate and the tensors that train. With
    `gradient_accumulation_steps`, each batch takes its share of the step at once. It runs in one
    process, on one device.
    """

    _where = _WHERE

    def __init__(self, *arguments: Any, method: str = "head-bp", **keywords: Any) -> None:  # noqa: ANN401
        methods = [name for name, recipe in RECIPES.items() if recipe.lean_options]
        if method not in methods:
            raise ValueError(f"{_WHERE}: method must be one of {methods}, but is {method!r}.")
        self._method, self._recipe = method, RECIPES[method]
        super().__init__(*arguments, **keywords)
        self._unlogged_method = ""
        self._label_rule: tuple[str, bool, bool] | None = None
        self._were_finite = {"loss": True, "train_loss": True}

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        """Makes the `LeanES` of the method or of its fallback, unless there is one."""
        if self.optimizer is None:
            module: Any = self.model if model is None else model
            methods = [self._method, *(_FALLBACKS if self._method == "head-bp" else ())]
            for method in methods:
                self._recipe, self._label_rule = (RECIPES | _FALLBACKS)[method], None
                if method == methods[-1] or not self._refuses_a_trial_step(module):
                    break
            reason = f"{self._method} cannot train these weights, so " * (method != self._method)
            self._unlogged_method = reason + method
            self.optimizer = self._lean(module)
        return self.optimizer

    def training_step(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        num_items_in_batch: torch.Tensor | int | None = None,
    ) -> torch.Tensor:
        """Moves the weights on one batch, and returns its share of the loss."""
        model.train()
        objective, share, logged_share = self._objective(
            model, self._prepare_inputs(inputs), num_items_in_batch
        )
        if objective is None:
            return torch.zeros((), device=self.args.device)
        optimizer = self._unwrapped_optimizer
        rates = [group["lr"] for group in optimizer.param_groups]
        watched = model.named_parameters() if self._unlogged_method and any(rates) else ()
        versions = {name: each._version for name, each in watched if each.requires_grad}
        try:
            for group in optimizer.param_groups:
                group["lr"] = group["lr"] * share
            with self.compute_loss_context_manager(), self._recipe.sparing(model):
                loss: torch.Tensor = optimizer.step(objective)
        finally:
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
        if moved := [
            name for name in versions if model.get_parameter(name)._version > versions[name]
        ]:
            rate = max(group.get("initial_lr", group["lr"]) for group in optimizer.param_groups)
            LOGGER.warning(
                f"{_WHERE}: {self._unlogged_method} trains at a rate of {rate:g}"
                + ", chosen since learning_rate is at its default" * self._chooses_rate()
                + f".\n  Trained: {name_patterns(moved)}"
                + f"\n  Not trained: {name_patterns(n for n in versions if n not in moved)}"
            )
            self._unlogged_method = ""
        finite = bool(loss.isfinite())
        self._were_finite = {"loss": finite and self._were_finite["loss"], "train_loss": finite}
        return loss.float() * logged_share

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Logs NaN where transformers would hide a diverged loss."""
        for key in logs.keys() & self._were_finite:
            logs[key] = logs[key] if self._were_finite[key] else math.nan
            self._were_finite["loss"] = True
        super().log(logs, start_time)

    def _decay(self) -> Callable[[int], float] | None:
        is_default = self._chooses_rate() and self.args.lr_scheduler_type == "linear"
        return self._recipe.decay if is_default else None

    def _chooses_rate(self) -> bool:
        return bool(self.args.learning_rate == transformers.TrainingArguments.learning_rate)

    def _lean(self, model: nn.Module) -> LeanES:
        recipe, rate = self._recipe, self.args.learning_rate
        if not (named := recipe.parameters(model)):
            raise ValueError(
                f"{_WHERE}: all the weights that this method moves are frozen or quantised. "
                "Unfreeze some linear layers, or add LoRA adapters."
            )
        lora = any("lora_" in name for name, _ in named)
        rate = recipe.default_rate(model, lora=lora) if self._chooses_rate() else rate
        # The Trainer logs the first group's rate, and the last parameter has the whole of it.
        groups = recipe.groups(model, rate)[::-1]
        decays = set(self.get_decay_parameter_names(model))
        words = getattr(getattr(model, "get_output_embeddings", lambda: None)(), "weight", None)
        for group in groups:
            ((name, weight),) = group["params"]
            group["weight_decay"] = self.args.weight_decay if name in decays else 0.0
            if lora and "lora_" not in name and self._chooses_rate():
                # The adapters' rate would ruin a whole layer, such as one of `modules_to_save`.
                group["lr"] *= recipe.rate / recipe.lora_rate
                # A normalised step on the vocabulary's layer falls on the batch's few words.
                group["lr"] *= 0.1 if recipe.on_activations and weight is words else 1
        assert recipe.lean_options is not None
        options = recipe.lean_options(self.args.bf16 or computes_in_16_bits(model))
        options["seed"] = self.args.seed
        return SteppedEarly(groups, rate, **options)

    def _refuses_a_trial_step(self, model: nn.Module) -> bool:
        """Takes a step at a rate of 0. Any other failure is left for the first real step."""
        try:
            self._refuse_what_cannot_work()
            lean = self._lean(model)
            for group in lean.param_groups:
                group["lr"] = 0
            with _trial(model.train()), self.accelerator.autocast(), self._recipe.sparing(model):
                loader = self.get_train_dataloader()
                # Accelerate's wrapper would take a half-read loader for the one in training.
                batch = self._prepare_inputs(next(iter(getattr(loader, "base_dataloader", loader))))
                self.current_gradient_accumulation_steps = 1
                lean.step(self._objective(model, batch, None)[0])
        except Exception as error:
            return isinstance(error, ValueError) and str(error).startswith("fwdgrad")
        return False

    def _objective(
        self, model: nn.Module, batch: dict[str, Any], items: torch.Tensor | int | None
    ) -> tuple[Loss | None, float, float]:
        """Returns the batch's whole loss, if it has one, and its shares of the step and the log.

        `items` counts the labels of all the step's batches.
        """
        # These are the cases in which transformers expects a loss that is already a share.
        is_share = getattr(self, "loss_is_scaled_for_ga", None)
        if is_share is None:
            is_share = self.compute_loss_func or (
                self.model_accepts_loss_kwargs and items is not None
            )
        share = 1 / self.current_gradient_accumulation_steps
        own_items = int(self.get_batch_samples(iter([batch]), 1, self.args.device)[1] or 0)
        if is_share and items is not None:
            share = own_items / max(int(items), 1)
        if not self._recipe.takes_token_losses:

            def whole() -> torch.Tensor:
                # compute_loss may take the labels out of the dict that it is given.
                loss = self.compute_loss(model, dict(batch), num_items_in_batch=items)
                return cast(torch.Tensor, loss) / (share if is_share else 1)

            return whole if share else None, share, share
        labels = batch.get("labels")
        if labels is None or labels.dtype != torch.long:
            raise ValueError(f"{_WHERE}: own-credit needs the batch to have integer 'labels'.")
        if not share or labels.eq(_IGNORED_LABEL).all():
            return None, 0, 0
        self._label_rule = self._label_rule or self._find_label_rule(model, batch, own_items)
        key, shifted, divides = self._label_rule
        targets = _targets(batch, key, shifted)
        rest = {name: value for name, value in batch.items() if name not in ("labels", key)}
        logged = int(targets.ne(_IGNORED_LABEL).sum()) / int(items) if divides and items else share
        return Objective.cross_entropy(lambda: model(**rest).logits.float(), targets), share, logged

    def _find_label_rule(
        self, model: nn.Module, batch: dict[str, Any], items: int
    ) -> tuple[str, bool, bool]:
        """Returns the labels' key, and whether the model shifts them and divides by `items`."""
        with _trial(model), torch.no_grad():
            own, outputs = self.compute_loss(model, dict(batch), True, items or None)
        logits = cast(Any, outputs).logits.float().flatten(0, -2)
        gaps = {}
        for key, shifted in (("labels", False), ("labels", True), ("shift_labels", False)):
            if key in batch and batch[key].numel() == len(logits) and batch[key].dim() > shifted:
                targets = _targets(batch, key, shifted).flatten()
                total = functional.cross_entropy(logits, targets, reduction="sum")
                for divides, count in ((True, items), (False, targets.ne(_IGNORED_LABEL).sum())):
                    gap = (total / count - own).abs() / own.clamp(min=1)
                    gaps[key, shifted, divides] = float(gap.nan_to_num(math.inf))
        # A model in 16 bits may round its loss to them.
        if min(gaps.values(), default=1) > (2e-2 if computes_in_16_bits(model) else 1e-4):
            raise ValueError(
                f"{_WHERE}: own-credit needs the model's loss to be the cross-entropy of its "
                f"logits and labels, shifted or not, but {own:.4g} is neither. Use head-bp or mezo."
            )
        return min(gaps, key=gaps.__getitem__)

    def _obstacles(self) -> dict[str, bool]:
        own_loss = (
            self.compute_loss_func is not None
            or self.label_smoother is not None
            or type(self).compute_loss is not transformers.Trainer.compute_loss
        )
        by_token = self._recipe.takes_token_losses
        has_encoder = getattr(getattr(self.model, "config", None), "is_encoder_decoder", False)
        return super()._obstacles() | {
            "it runs in one process": self.args.world_size > 1,
            "own-credit computes the cross-entropy itself, so it takes no other loss": (
                by_token and own_loss
            ),
            "own-credit has no slopes for the tokens of an encoder": by_token and has_encoder,
        }


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """Takes the place of `transformers.Seq2SeqTrainer`, and trains as `Trainer` does."""
