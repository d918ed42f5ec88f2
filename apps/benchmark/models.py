"""Ordinary models with a batch, as a PyTorch user would write them, for model_step.py."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(x)
        return result


class Transformer(nn.Module):
    """Predicts the token that follows each sequence."""

    def __init__(self, width: int, depth: int, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)), nn.LayerNorm(width))
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(self.embedding(tokens))[:, -1])
        return logits


class LastLogits(nn.Module):
    """The same task for a language model from transformers."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.eval()

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.model(tokens, use_cache=False).logits[:, -1]
        return logits


@dataclass
class Case:
    model: nn.Module
    inputs: Tensor
    population: int

    def __post_init__(self) -> None:
        self.labels = torch.randint(10, (len(self.inputs),))

    def loss(self, reduction: str = "mean") -> Tensor:
        return functional.cross_entropy(self.model(self.inputs), self.labels, reduction=reduction)


def mlp() -> Case:
    model = nn.Sequential(nn.Linear(784, 1000), nn.ReLU(), nn.Linear(1000, 10))
    return Case(model, torch.rand(100, 784), 100)


def cnn() -> Case:
    features = (nn.Conv2d(1, 32, 3, 2, 1), nn.ReLU(), nn.Conv2d(32, 64, 3, 2, 1), nn.ReLU())
    head = (nn.Flatten(), nn.Linear(3136, 256), nn.ReLU(), nn.Linear(256, 10))
    return Case(nn.Sequential(*features, *head), torch.rand(64, 1, 28, 28), 32)


def transformer() -> Case:
    return Case(Transformer(256, 4, 1000), torch.randint(1000, (4, 32)), 16)


def large() -> Case:
    return Case(Transformer(768, 8, 8000), torch.randint(8000, (4, 32)), 1)


def gpt2() -> Case:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_embd=384, n_layer=3, n_head=6, vocab_size=2000, n_positions=128)
    config.bos_token_id = config.eos_token_id = 0
    return Case(LastLogits(GPT2LMHeadModel(config)), torch.randint(2000, (2, 48)), 16)


def llama() -> Case:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=320,
        intermediate_size=864,
        num_hidden_layers=3,
        num_attention_heads=10,
        num_key_value_heads=5,
        vocab_size=2000,
    )
    return Case(LastLogits(LlamaForCausalLM(config)), torch.randint(2000, (3, 40)), 16)


CASES = {case.__name__: case for case in (mlp, cnn, transformer, large, gpt2, llama)}
