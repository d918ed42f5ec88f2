"""Measures fwdgrad on a GPU beside its baselines, as a Markdown table.

A missed target is marked, and is no error. With `--device cpu` the sizes are small, which only
shows that the measurements run, and no target applies.
"""

import argparse
import gc
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import fwdgrad
import pytorch_baseline
from model_baseline import func_milliseconds, mezo_step, milliseconds
from model_step import time_case
from models import transformer
from tables import METHODS, print_header, print_row, run, verdict

MAX_MEMORY = 1.15


@dataclass(frozen=True)
class Sizes:
    width: int
    speed_ups: dict[int, float]  # The perceptron's least speed-up at each population.
    transformer_population: int
    llama: dict[str, Any]
    batches: tuple[tuple[int, int], ...]  # Sequences and tokens. The first is also timed.
    generating_rows: int


def llama_shape(width: int, layers: int, vocabulary: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 64,
        "num_key_value_heads": width // 256,
        "vocab_size": vocabulary,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": True,
    }


FULL = Sizes(
    1000, {100: 3, 2000: 8}, 64, llama_shape(2048, 16, 128_256), ((16, 128), (1, 4096)), 256
)
SMALL = Sizes(100, {10: 3, 40: 8}, 4, llama_shape(256, 2, 1000), ((2, 16), (1, 64)), 8)


@dataclass(frozen=True)
class Bench:
    device: torch.device
    sizes: Sizes
    program: Path

    def mlp(self) -> None:
        variants = {
            "fg": (pytorch_baseline.fg_manual, pytorch_baseline.fg_func),
            "es": (pytorch_baseline.es_manual,),
        }
        width, device = self.sizes.width, str(self.device)
        for population, least in self.sizes.speed_ups.items():
            for method in METHODS:
                theirs = min(
                    pytorch_baseline.milliseconds_per_step(slopes, width, population, 20, device)
                    for slopes in variants[method]
                )
                torch.cuda.empty_cache()  # step_benchmark sizes its chunks by the free memory.
                flags = {"method": method, "width": width, "population": population}
                ours = run([str(self.program)], steps=100, device=device, **flags)["milliseconds"]
                name = f"{method.upper()}, width {width}, S = {population}"
                self.print_speed(name, "PyTorch", theirs, ours, least)

    def transformer(self) -> None:
        with self.device:
            case = transformer()
        size = case.population = self.sizes.transformer_population
        for name, method, rank in (("FG", "fg", 0), ("Rank-1 ES", "es", 1)):
            theirs = func_milliseconds(case, method, (size // 4, size))
            ours = time_case(case, method, rank)
            self.print_speed(f"{name}, transformer, S = {size}", "torch.func", theirs, ours, 2)

    def llama(self) -> None:
        from transformers import AutoModelForCausalLM, LlamaConfig

        config = LlamaConfig(**self.sizes.llama)
        with self.device:
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        lean = fwdgrad.optim.LeanES(model, lr=1e-9, population=1, rank=1)

        def loss_on(tokens: torch.Tensor) -> torch.Tensor:
            value: torch.Tensor = model(tokens, labels=tokens, use_cache=False).loss
            return value

        for shape in self.sizes.batches:
            loss = partial(loss_on, torch.randint(config.vocab_size, shape, device=self.device))
            name = "Rank-1 LeanES, Llama, {} x {} tokens".format(*shape)
            if shape == self.sizes.batches[0]:
                theirs = milliseconds(partial(mezo_step, model, loss), 3)
                self.print_speed(
                    name, "MeZO", theirs, milliseconds(partial(lean.step, loss), 3), 1.3
                )
            inference = self.peak_mib(torch.no_grad()(loss))
            ours = self.peak_mib(partial(lean.step, loss))
            target = self.target(f"at most {MAX_MEMORY}", ours / inference <= MAX_MEMORY)
            peaks = f"Inference: {inference:.0f} MiB", f"{ours:.0f} MiB"
            print_row(f"{name}, peak", *peaks, f"{ours / inference:.2f}", target)
        self.generation(model)

    def generation(self, model: Any) -> None:  # noqa: ANN401
        """Times 16 new tokens after 16, with a candidate of rank 1 in each row."""
        rows = self.sizes.generating_rows
        prompts = torch.randint(model.config.vocab_size, (rows, 16), device=self.device)
        plain = partial(
            model.generate,
            prompts,
            attention_mask=torch.ones_like(prompts),
            min_new_tokens=16,
            max_new_tokens=16,
            pad_token_id=0,
        )
        matrices = [each for each in model.model.layers.parameters() if each.dim() == 2]
        lean = fwdgrad.optim.LeanES(
            matrices, lr=0, population=rows // 2, rank=1, probe=fwdgrad.Antithetic(sigma=1e-3)
        )

        def by_rows() -> None:
            with lean.ask().by_rows(list(range(rows))):
                plain()

        name = f"Generation, Llama, a candidate in each of {rows} rows"
        self.print_speed(name, "generate", milliseconds(plain, 3), milliseconds(by_rows, 3), 0.8)

    def peak_mib(self, work: Callable[[], object]) -> float:
        """Counts the weights too: a GPU's tensors, or on a CPU the whole process."""
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            work()
            return torch.cuda.max_memory_allocated() / 2**20
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        work()
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**10

    def print_speed(
        self, name: str, baseline: str, theirs: float, ours: float, least: float
    ) -> None:
        times = f"{baseline}: {theirs:.2f} ms", f"{ours:.2f} ms"
        target = self.target(f"at least {least:g}", theirs / ours >= least)
        print_row(name, *times, f"{theirs / ours:.2f}", target)

    def target(self, text: str, reached: bool) -> str:
        return verdict(text, reached) if self.device.type == "cuda" else "none on a CPU"


def main() -> None:
    models = ("mlp", "transformer", "llama")
    parser = argparse.ArgumentParser(description=__doc__)
    program = Path(__file__).resolve().parents[2] / "build/apps/step_benchmark"
    parser.add_argument("--program", type=Path, default=program)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--only", choices=models, nargs="+", default=models)
    args = parser.parse_args()
    torch.manual_seed(0)
    bench = Bench(torch.device(args.device), FULL if args.device == "cuda" else SMALL, args.program)
    print_header("Case", "Baseline", "fwdgrad", "Ratio", "Target")
    for model in args.only:
        getattr(bench, model)()


if __name__ == "__main__":
    main()
