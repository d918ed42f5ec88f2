"""Measures a direction's cost on many kinds of model, in passes of each model's own inference.

The limit is about 1 for a tangent of FG, and 2 for an antithetic pair. It also measures a lean
step's peak memory. It exits with 1 if a target is missed. Run it on an idle machine.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import peft
import torch
import transformers
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

import fwdgrad
from tables import print_header, print_row, verdict

Case = tuple[nn.Module, Callable[[], Tensor]]
PROBE = fwdgrad.Antithetic(sigma=1e-2)
POPULATION = 8
MAX_LEAN_MEMORY = 1.15


def made(architecture: str, **sizes: object) -> nn.Module:
    """Returns one of transformers' models, with random weights."""
    kind = getattr(transformers, architecture)
    model: nn.Module = kind(kind.config_class(**sizes))
    return model.eval()


def llama(blocks: int = 4) -> nn.Module:
    sizes = {"vocab_size": 2000, "hidden_size": 512, "intermediate_size": 1400}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    return made("LlamaForCausalLM", **sizes, **heads, num_hidden_layers=blocks, use_cache=False)


def lora() -> nn.Module:
    return peft.get_peft_model(llama(), peft.LoraConfig(target_modules="all-linear"))  # type: ignore[arg-type]


def on_text(model: nn.Module, examples: int, tokens: int, autocast: bool = False) -> Case:
    ids = torch.randint(2000, (examples, tokens))

    def loss() -> Tensor:
        with torch.autocast("cpu", enabled=autocast):
            value: Tensor = model(input_ids=ids, labels=ids).loss
        return value

    return model, loss


def on_images(model: nn.Module) -> Case:
    images, labels = torch.randn(8, 3, 64, 64), torch.randint(2, (8,))
    return model, lambda: model(pixel_values=images, labels=labels).loss


def recurrent(cell: nn.RNNBase) -> Case:
    head = nn.Linear(cell.hidden_size, 10)
    inputs, labels = torch.randn(50, 16, cell.input_size), torch.randint(10, (16,))
    model = nn.ModuleList([cell, head])
    return model, lambda: nn.functional.cross_entropy(head(cell(inputs)[0][-1]), labels)


def resnet() -> nn.Module:
    sizes = {"embedding_size": 32, "hidden_sizes": [32, 64, 128, 256], "depths": [1, 1, 1, 1]}
    return made("ResNetForImageClassification", layer_type="basic", **sizes).train()


def vit() -> nn.Module:
    sizes = {"hidden_size": 192, "intermediate_size": 768, "num_hidden_layers": 4}
    return made(
        "ViTForImageClassification", image_size=64, patch_size=8, num_attention_heads=3, **sizes
    )


def mobilenet() -> nn.Module:
    return made("MobileNetV2ForImageClassification", depth_multiplier=0.5)


NO_TARGETS = (math.inf,) * 3
# Each case, with the most passes that FG, ES of rank 1 and LeanES of rank 1 may take.
CASES: dict[str, tuple[Callable[[], Case], tuple[float, ...]]] = {
    "llama float32": (lambda: on_text(llama(), 4, 32), NO_TARGETS),
    "llama bfloat16": (lambda: on_text(llama().bfloat16(), 4, 32), (2.5, 2.5, 4)),
    "llama autocast": (lambda: on_text(llama(), 4, 32, autocast=True), (2.5, 2.5, 3.3)),
    "long float32": (lambda: on_text(llama(2), 1, 1024), (2.5, math.inf, math.inf)),
    "long bfloat16": (lambda: on_text(llama(2).bfloat16(), 1, 1024), (3, 2.5, 3)),
    "lora": (lambda: on_text(lora(), 4, 32), NO_TARGETS),
    "resnet": (lambda: on_images(resnet()), NO_TARGETS),
    "mobilenet": (lambda: on_images(mobilenet()), (2, 2.5, 3.5)),
    "vit": (lambda: on_images(vit()), NO_TARGETS),
    "lstm": (lambda: recurrent(nn.LSTM(64, 256)), (4, 4, 4)),
}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare_passes(title: str, rounds: int) -> bool:
    """Each round times inference and then each method, so that a drift in speed reaches all."""
    make, targets = CASES[title]
    model, loss = make()
    steps: list[tuple[Callable[[Callable[[], Tensor]], object], int]] = [
        (fwdgrad.Estimator(model, population=POPULATION).estimate, POPULATION),
        (fwdgrad.Estimator(model, population=POPULATION, probe=PROBE, rank=1).estimate, POPULATION),
        (fwdgrad.optim.LeanES(model, lr=1e-9, probe=PROBE, rank=1).step, 1),
    ]
    works: list[tuple[Callable[[], object], int]] = [(torch.no_grad()(loss), 1)]
    works += [(partial(step, loss), count) for step, count in steps]
    times = [[seconds(work) / count for work, count in works] for _ in range(1 + rounds)][1:]
    inference, *costs = map(statistics.median, zip(*times, strict=True))
    rows = [(cost / inference, most) for cost, most in zip(costs, targets, strict=True)]
    cells = [
        f"{passes:.2f}" + (f" ({verdict(str(most), passes <= most)})" if most < math.inf else "")
        for passes, most in rows
    ]
    print_row(title, f"{1e3 * inference:.0f}", *cells)
    return all(passes <= most for passes, most in rows)


def peak_bytes(model: nn.Module, work: Callable[[], object]) -> int:
    """Returns the weights, and the most that PyTorch's allocator holds besides."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        work()
    events = record.profiler.kineto_results.events()
    changes = sorted((each.start_ns(), each.nbytes()) for each in events if each.nbytes())
    held = torch.tensor([change for _, change in changes]).cumsum(0)
    return int(held.max()) + sum(weights.nbytes for weights in model.parameters())


def compare_memory(dtype: torch.dtype, tokens: int) -> bool:
    model, loss = on_text(llama(2).to(dtype), 1, tokens)
    inference = peak_bytes(model, torch.no_grad()(loss))
    ratios = []
    for rank in (1, 0):
        optimizer = fwdgrad.optim.LeanES(model, lr=1e-9, probe=PROBE, rank=rank)
        optimizer.step(loss)
        ratios.append(peak_bytes(model, partial(optimizer.step, loss)) / inference)
    met = ratios[0] <= MAX_LEAN_MEMORY
    cells = f"{ratios[0]:.2f} ({verdict(str(MAX_LEAN_MEMORY), met)})", f"{ratios[1]:.2f}"
    print_row(str(dtype).removeprefix("torch."), tokens, f"{inference / 2**20:.0f}", *cells)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="timings behind each median")
    parts = [*CASES, "memory"]
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    print_header("Case", "Inference, ms", "FG (target)", "ES of rank 1", "LeanES of rank 1")
    met = [compare_passes(title, args.rounds) for title in CASES if title in args.only]
    if "memory" in args.only:
        print_header("Weights", "Tokens", "Inference, MiB", "LeanES of rank 1 over it", "Dense")
        dtypes = (torch.float32, torch.bfloat16)
        met += [compare_memory(dtype, tokens) for dtype in dtypes for tokens in (128, 4096)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
