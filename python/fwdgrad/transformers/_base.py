"""What any trainer needs that moves the weights by `LeanES`, with no stored gradient."""

import copy
import logging
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers

from fwdgrad._closures import Loss
from fwdgrad.optim import LeanES

LOGGER = logging.getLogger("fwdgrad.transformers")


def name_patterns(names: Iterable[str]) -> str:
    """Lists tensors' names, with one entry for all the blocks."""
    return ", ".join(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in names)) or "none"


class SteppedEarly(LeanES):
    """The Trainer's loop calls `step` with no closure, once `training_step` has taken the step."""

    def step(self, closure: Loss | None = None) -> torch.Tensor | None:  # type: ignore[override]
        return super().step(closure) if closure is not None or self._told else None


class LeanTrainer(transformers.Trainer):
    """A `transformers.Trainer` without the parts that serve a backward pass."""

    _where: str
    """The public name, for errors."""

    def __init__(self, model: Any = None, *arguments: Any, **keywords: Any) -> None:  # noqa: ANN401
        # transformers refuses adapters on weights that have no backward pass, as those of 4 bits.
        hidden = hasattr(model, "peft_config") and getattr(model, "is_quantized", False)
        try:
            if hidden:
                model.is_quantized = False
            super().__init__(model, *arguments, **keywords)
        finally:
            if hidden:
                model.is_quantized = True
        self._refuse_what_cannot_work()
        for switch in ("gradient_checkpointing", "activation_checkpointing"):
            if getattr(self.args, switch, False):
                self.args = copy.copy(self.args)
                setattr(self.args, switch, False)

    def create_scheduler(self, *arguments: Any, **keywords: Any) -> Any:  # noqa: ANN401
        """Multiplies the default schedule by the method's own."""
        is_new = self.lr_scheduler is None
        scheduler: Any = super().create_scheduler(*arguments, **keywords)
        if is_new and (decay := self._decay()):
            given = scheduler.lr_lambdas[0]
            scheduler.lr_lambdas = [lambda n: given(n) * decay(n)] * len(scheduler.lr_lambdas)
        return scheduler

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Logs no gradient's norm."""
        logs.pop("grad_norm", None)
        super().log(logs, start_time)

    @property
    def _unwrapped_optimizer(self) -> Any:  # noqa: ANN401
        return getattr(self.optimizer, "optimizer", self.optimizer)

    def _decay(self) -> Callable[[int], float] | None:
        """Returns the share of the rate left after n steps, or None to keep the schedule."""
        raise NotImplementedError

    def _obstacles(self) -> dict[str, bool]:
        """Maps each reason for a refusal to whether it applies."""
        return {
            "it makes its own optimiser, so it takes none": (
                self.optimizer is not None or self.optimizer_cls_and_kwargs is not None
            ),
            "it runs without DeepSpeed or FSDP": self.is_deepspeed_enabled or self.is_fsdp_enabled,
            "a process uses one device. Choose one with CUDA_VISIBLE_DEVICES": self.args.n_gpu > 1,
            "fp16 scales a gradient, which is never stored. Use bf16": self.args.fp16,
        }

    def _refuse_what_cannot_work(self) -> None:
        for reason, applies in self._obstacles().items():
            if applies:
                raise ValueError(f"{self._where}: {reason}.")
