"""The trainer for rewards on generated text."""

import contextlib
import copy
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import peft
import torch
import transformers
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import broadcast
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from transformers.trainer_utils import EvalLoopOutput

from fwdgrad._recipes import REWARDS
from fwdgrad.transformers._base import LOGGER, LeanTrainer
from fwdgrad.transformers._es_config import ESConfig
from fwdgrad.transformers._evolution import Evolution
from fwdgrad.transformers._rewards import RewardFunction, Rewards
from fwdgrad.transformers._rollouts import Rollouts, held_out_summary, mean_of_known


class ESTrainer(LeanTrainer):
    """Takes the place of TRL's `GRPOTrainer`, and trains by evolution strategies, forward-only.

        def brevity(completions, **_):
            return [-len(text) for text in completions]

        ESTrainer("distilbert/distilgpt2", brevity, ESConfig("tuned"), dataset).train()

    The data has a column `prompt`, of strings or of chat messages. A reward function takes the
    keywords `prompts`, `completions`, `completion_ids`, `trainer_state`, `log_metric`, `log_extra`
    and each other column. It returns a number for each reply, or None where it does not apply. A
    reply for which a function raises is left out of the step, with its pair.

    Logging, callbacks, evaluation, checkpoints and resuming are those of `transformers.Trainer`.
    The logged loss is minus the reward. Under `torchrun` or `accelerate launch`, processes share
    out the replies, and exchange only their rewards and lengths.
    """

    _where = "fwdgrad.transformers.ESTrainer"
    args: ESConfig

    def __init__(
        self,
        model: str | nn.Module,
        reward_funcs: RewardFunction | list[RewardFunction],
        args: ESConfig | None = None,
        train_dataset: Any = None,  # noqa: ANN401
        eval_dataset: Any = None,  # noqa: ANN401
        processing_class: Any = None,  # noqa: ANN401
        reward_processing_classes: Any = None,  # noqa: ANN401
        callbacks: list[transformers.TrainerCallback] | None = None,
        optimizers: tuple[None, None] = (None, None),
        quantization_config: object = None,
        peft_config: peft.PeftConfig | None = None,
    ) -> None:
        args = copy.copy(ESConfig() if args is None else args)
        if not isinstance(args, ESConfig):
            raise TypeError(f"{self._where}: args must be an ESConfig, not {type(args).__name__}.")
        # One call of `training_step` takes a whole step, in as many calls of `generate` as needed.
        self._replies, args.gradient_accumulation_steps = args.replies_in_a_step, 1
        transformers.set_seed(args.seed)
        with self._naming_errors():
            policy = _loaded(model, args, quantization_config, peft_config)
            if processing_class is None and not policy.name_or_path:
                raise ValueError("the model has no name, so pass its tokenizer as processing_class")
            tokenizer = processing_class or transformers.AutoTokenizer.from_pretrained(
                policy.name_or_path, revision=(args.model_init_kwargs or {}).get("revision")
            )
            weights = args.reward_weights
            rewards = Rewards(reward_funcs, args.device, weights, reward_processing_classes)
        super().__init__(
            policy,
            args,
            data_collator=lambda examples: {"examples": examples},
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=tokenizer,
            callbacks=callbacks,
            optimizers=optimizers,
        )
        with self._naming_errors():
            self._rollouts = Rollouts(
                policy,
                tokenizer,
                rewards,
                args.max_completion_length,
                args.share_prompts,
                args.generation_kwargs or {},
                args.chat_template_kwargs or {},
                args.process_index,
                args.world_size,
                self.accelerator.autocast,
            )
        self._unlogged: dict[str, list[float]] = defaultdict(list)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        """Makes the `LeanES`, unless there is one."""
        if self.optimizer is None:
            if self.args.world_size > 1:
                # Adapters that were made before any seed was set differ between processes.
                weights = self._rollouts.model.parameters()
                broadcast([weight.detach() for weight in weights if weight.requires_grad])
            with self._naming_errors():
                self.optimizer = Evolution(
                    self._rollouts,
                    self.args.learning_rate,
                    replies=self._replies,
                    rows_at_once=self.args.per_device_train_batch_size,
                    say=self._say,
                    sigma=self.args.sigma,
                    differing_pairs=self.args.differing_pairs,
                    target_modules=self.args.target_modules,
                    weight_decay=self.args.weight_decay,
                    seed=self.args.seed,
                )
        return self.optimizer

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Gives each step's prompts, the same in all processes."""
        # A bad row in the data for evaluation would otherwise end the run at its first evaluation.
        held_out = self.eval_dataset
        for dataset in held_out.values() if isinstance(held_out, dict) else [held_out]:
            self._check(dataset, "eval_dataset")
        self._check(self.train_dataset, "train_dataset")
        prompts = self._replies // self.args.num_generations
        return self._loader(self.train_dataset, prompts, shuffle=self.args.shuffle_dataset)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:  # noqa: ANN401
        """Gives the prompts of a dataset, or of the one of that name in `eval_dataset`."""
        own: Any = self.eval_dataset
        if eval_dataset is None or isinstance(eval_dataset, str):
            eval_dataset = own if eval_dataset is None else own[eval_dataset]
        return self.get_test_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:  # noqa: ANN401
        """Gives the prompts in order, the same in all processes."""
        prompts = self.args.per_device_eval_batch_size * self.args.world_size
        return self._loader(test_dataset, prompts, shuffle=False)

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: object = None
    ) -> torch.Tensor:
        """Moves the weights on one step's prompts, and returns minus the mean reward."""
        evolution: Evolution = self._unwrapped_optimizer
        with self._naming_errors():
            metrics = evolution.learn(inputs["examples"], self.state)
        for name, value in (metrics | self._take_custom_metrics()).items():
            self._unlogged[name].append(value)
        if evolution.signs.must_stop:
            self.control.should_training_stop = self.control.should_save = True
        return torch.tensor(-metrics["reward"], device=self.args.device)

    def evaluation_loop(
        self,
        dataloader: DataLoader[Any],
        description: str,
        *_: object,
        metric_key_prefix: str = "eval",
        **__: object,
    ) -> EvalLoopOutput:
        """Scores one reply to each prompt, with no noise. The predictions are the rewards."""
        self.callback_handler.eval_dataloader = dataloader
        scores = []
        for batch in dataloader:
            with self._naming_errors():
                size = self.args.per_device_eval_batch_size
                scores += self._rollouts(batch["examples"], self.state, size)
            self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        metrics = held_out_summary(scores, self._rollouts.rewards.names, self._say)
        metrics |= self._take_custom_metrics()
        named = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}
        rewards = torch.tensor([score.reward for score in scores]).numpy()
        return EvalLoopOutput(rewards, None, named, len(scores))

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Adds the means of the steps since the last entry, and shows sample replies."""
        if "learning_rate" in logs:
            logs["learning_rate"] /= self._unwrapped_optimizer.param_groups[0]["share"]
            logs |= {name: mean_of_known(values) for name, values in self._unlogged.items()}
            logs["loss"] = -logs["reward"]  # The Trainer's own mean has 0 in place of NaN.
            self._unlogged.clear()
        samples, self._rollouts.samples = self._rollouts.samples, []
        if samples and self.args.log_completions:
            shown = samples[: self.args.num_completions_to_print]
            self._say("\n  ".join([f"Replies at step {self.state.global_step}:", *shown]))
        super().log(logs, start_time)

    def _decay(self) -> Callable[[int], float] | None:
        return REWARDS.decay if self.args.lr_scheduler_type == ESConfig.lr_scheduler_type else None

    def _wrap_model(self, model: nn.Module, *_: object, **__: object) -> nn.Module:
        """Any wrapper keeps off DistributedDataParallel, which would allocate all the gradients."""
        return nn.Sequential(self._rollouts.model)

    def _loader(self, dataset: Any, prompts: int, *, shuffle: bool) -> DataLoader[Any]:  # noqa: ANN401
        if dataset is None or (not isinstance(dataset, IterableDataset) and len(dataset) == 0):
            raise ValueError(f"{self._where}: the dataset is missing or empty.")
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        order: Any = None
        if not isinstance(dataset, IterableDataset):
            order = DistributedSampler(dataset, num_replicas=1, rank=0, shuffle=shuffle, seed=seed)
        loader: DataLoader[Any] = DataLoaderShard(
            dataset, batch_size=prompts, sampler=order, collate_fn=self.data_collator
        )
        return loader

    def _check(self, dataset: Any, name: str) -> None:  # noqa: ANN401
        if dataset is not None and not isinstance(dataset, IterableDataset):
            for row in range(len(dataset)):
                with self._naming_errors(f"row {row} of {name}: "):
                    self._rollouts.tokens_of(dataset[row])

    def _take_custom_metrics(self) -> dict[str, float]:
        means = {name: statistics.fmean(each) for name, each in self._rollouts.metrics.items()}
        self._rollouts.metrics.clear()
        return means

    def _say(self, message: str) -> None:
        if self.args.process_index == 0:
            LOGGER.warning(message)

    @contextlib.contextmanager
    def _naming_errors(self, place: str = "") -> Iterator[None]:
        """Opens a refusal's message with the trainer's name."""
        try:
            yield
        except (TypeError, ValueError) as error:
            if not str(error).startswith("fwdgrad"):
                error.args = (f"{self._where}: {place}{str(error).rstrip('.')}.",)
            raise


def _loaded(
    model: str | nn.Module, args: ESConfig, quantisation: object, adapters: peft.PeftConfig | None
) -> Any:  # noqa: ANN401
    keywords = dict(args.model_init_kwargs or {})
    if quantisation is not None:
        keywords["quantization_config"] = quantisation
    loaded: Any = model
    if isinstance(model, str):
        keywords = {"dtype": "float32"} | keywords
        loaded = transformers.AutoModelForCausalLM.from_pretrained(model, **keywords)
    elif quantisation is not None:
        raise ValueError("quantization_config needs the model's name, and not a loaded model")
    if loaded.config.is_encoder_decoder or not loaded.can_generate():
        raise ValueError(f"{type(loaded).__name__} is not a causal language model")
    return loaded if adapters is None else peft.get_peft_model(loaded, adapters)
