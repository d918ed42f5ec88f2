"""One run of ES or of TRL's GRPO on a reward task. It prints one JSON object.

    python rewards.py --method es --task dates --steps 30
    python rewards.py --method grpo --task dates --steps 13 --lr 6e-5
    python rewards.py --method speed --task dates --steps 3

`speed` times ES's step with and without shared prompts, a plain `generate` of the same rows, and
members one at a time with dense noise. `generate` does only the plain one, for its peak memory.
Seconds are the process's processor time, over the number of threads. `grpo` needs trl.
"""

import argparse
import contextlib
import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers

import fwdgrad
from fwdgrad.transformers import ESConfig, ESTrainer
from reward_tasks import GENERATED, Row, Task, sentiment

# For a model that has no chat template, such as GPT-2.
BASE_TEMPLATE = "Question: {{ messages[-1].content }}\nAnswer:"


def clock() -> float:
    return time.process_time() / torch.get_num_threads()


def peak_mib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


class Run(transformers.TrainerCallback):
    """A model and a task. As a callback, it keeps the time and scores the held-out prompts."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.task: Task = GENERATED.get(options.task, partial(sentiment, options.sst2))()
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
            options.model, padding_side="left"
        )
        self.tokenizer.chat_template = self.tokenizer.chat_template or BASE_TEMPLATE
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype=options.dtype
        )
        if options.bits:
            from torchao import quantization

            groups = quantization.PerGroup(32)
            dtype = getattr(torch, f"int{options.bits}")
            quantization.quantize_(
                self.model.base_model, quantization.IntxWeightOnlyConfig(dtype, groups)
            )
        if rank := options.lora:
            torch.manual_seed(options.seed)
            adapters = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
            self.model = peft.get_peft_model(self.model, adapters)
        self.seconds = self.started = 0.0
        self.curve: list[dict[str, Any]] = []
        self.training: list[tuple[float, float]] = []

    def replies(self, rows: list[Row], **more: object) -> list[str]:
        """Greedy replies by a plain `generate`, so that both methods are scored alike."""
        inputs = self.tokenizer.apply_chat_template(
            [row["prompt"] for row in rows],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        tokens = self.model.eval().generate(
            **inputs, do_sample=False, use_cache=True, max_new_tokens=self.task.new_tokens, **more
        )
        new = tokens[:, inputs["input_ids"].size(1) :]
        return [text.strip() for text in self.tokenizer.batch_decode(new, skip_special_tokens=True)]

    @torch.no_grad()
    def score(self, step: int) -> None:
        """Adds a point to the curve. Its peak is from before the scoring."""
        point: dict[str, Any] = {"step": step, "seconds": self.seconds, "peak_mib": peak_mib()}
        rows = self.task.split(self.options.split)[: self.options.held_out]
        texts = [text for i in range(0, len(rows), 32) for text in self.replies(rows[i : i + 32])]
        scores = map(self.task.score, texts, (row["answer"] for row in rows))
        point |= {"reward": sum(scores) / len(rows), "replies": texts[:3]}
        if self.options.text:
            text = self.options.text.read_text(encoding="utf-8")[:10_000]
            tokens = torch.tensor(self.tokenizer.encode(text)[:512]).view(4, -1)
            point["text_loss"] = self.model(input_ids=tokens, labels=tokens).loss.item()
        self.curve.append(point)

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.started = clock()

    def on_step_end(self, _: object, state: Any, control: Any, **__: object) -> None:  # type: ignore[override]  # noqa: ANN401
        self.seconds += clock() - self.started
        control.should_training_stop |= self.seconds >= self.options.seconds
        if state.global_step in self.options.at or control.should_training_stop:
            self.score(state.global_step)

    def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:  # type: ignore[override]
        if "reward" in logs:
            self.training.append((self.seconds, logs["reward"]))

    def trainer(self, folder: str, **more: Any) -> Any:  # noqa: ANN401
        options = self.options
        settings = {"max_completion_length": self.task.new_tokens, "max_steps": options.steps}
        settings |= {
            "use_cpu": True,
            "save_strategy": "no",
            "disable_tqdm": True,
            "logging_steps": 1,
        }
        settings |= {"seed": options.seed} | ({"learning_rate": options.lr} if options.lr else {})
        kind: Any = ESTrainer
        config: Any = ESConfig
        if options.method == "grpo":
            import trl

            kind, config = trl.GRPOTrainer, trl.GRPOConfig
            settings |= {"per_device_train_batch_size": 16, "num_generations": 8}
            settings |= {"bf16": options.dtype == "bfloat16", "gradient_checkpointing": False}
            more = {"lr_scheduler_type": "constant"} | more
        data = datasets.Dataset.from_list(self.task.split("train"))
        arguments = config(folder, **settings | more | options.config)
        return kind(self.model, self.task.reward, arguments, data, processing_class=self.tokenizer)


def speed(run: Run, folder: str) -> dict[str, list[float]]:
    """Returns the seconds of each way, in turns. Every reply has the full length."""
    length = {"min_new_tokens": run.task.new_tokens}
    prompts = run.task.split("train")[:4]
    rows = [row for row in prompts for _ in range(16)]
    ways: dict[str, Callable[[], object]] = {"generate": partial(run.replies, rows, **length)}
    if run.options.method == "speed":
        for name, shared in (("step", False), ("step_with_shared_prompts", True)):
            trainer = run.trainer(folder, share_prompts=shared, generation_kwargs=length)
            trainer.create_optimizer()
            ways[name] = partial(trainer.training_step, run.model, {"examples": prompts})
        weights = list(trainer.optimizer.moved.values())
        dense = fwdgrad.optim.LeanES(weights, 0, population=1, sigma=1e-3)

        def one_pair() -> None:
            candidates = dense.ask()
            for member in range(2):
                candidates.evaluate(member, lambda: float(len(run.replies(rows[:1], **length))))

        ways["two_members_one_at_a_time"] = one_pair
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(run.options.steps):
        for name, way in ways.items():
            start = clock()
            way()
            seconds[name].append(round(clock() - start, 2))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--method", choices=("es", "grpo", "speed", "generate"), required=True)
    add("--task", choices=(*GENERATED, "sentiment"), default="dates")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--steps", type=int, required=True)
    add("--seconds", type=float, default=1e9, help="stops sooner, at the end of a step")
    add("--at", type=int, nargs="*", default=[0], help="steps to score, besides the last")
    add("--split", choices=("test", "validation"), default="test", help="tune on validation")
    add("--held-out", type=int, help="scores only this many prompts")
    add("--lr", type=float)
    add("--config", type=json.loads, default={}, help="more settings for the trainer, as JSON")
    add("--lora", type=int, default=0)
    add("--bits", type=int, choices=(4, 8), help="quantises the blocks, for --lora")
    add("--dtype", choices=("float32", "bfloat16"), default="float32")
    add("--sst2", type=Path, help="the folder of sst2.train.txt, for sentiment")
    add("--text", type=Path, help="ordinary text, whose loss shows forgetting")
    add("--seed", type=int, default=0)
    add("--threads", type=int, default=1)
    options = parser.parse_args()
    if options.task == "sentiment" and not options.sst2:
        parser.error("sentiment needs --sst2")
    torch.set_num_threads(options.threads)
    run = Run(options)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        if options.method in ("speed", "generate"):
            results: dict[str, Any] = {"seconds": speed(run, folder), "peak_mib": peak_mib()}
        else:
            if 0 in options.at:
                run.score(0)
            trainer = run.trainer(folder)
            trainer.add_callback(run)
            trainer.train()
            results = {"curve": run.curve, "training": run.training}
    print(json.dumps({"options": vars(options)} | results, default=str))


if __name__ == "__main__":
    main()
