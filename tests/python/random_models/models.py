"""Random small models, and the changes that a program may make to a model between steps."""

import random

import torch
from torch import nn
from torch.nn import functional as F

from random_models.blocks import attention, pointwise, product, stock


def convolution(rng, dims, inputs, outputs):
    def pick(*values):
        return tuple(rng.choice(values) for _ in range(dims))

    size, dilation = pick(1, 2, 3), pick(1, 1, 2)
    padding = rng.choice(["same", "valid", pick(0, 1, 2), pick(1, 3)])
    return getattr(nn, f"Conv{dims}d")(
        inputs,
        outputs,
        size,
        1 if padding == "same" else pick(1, 2, 3),
        padding,
        dilation,
        groups=rng.choice([1, 1, 1, 2]),
        bias=rng.random() < 0.7,
        padding_mode=rng.choice(["zeros", "zeros", "replicate", "circular", "reflect"]),
    )


def perceptron_layers(rng, d):
    """Returns hidden layers that the fused backend can often take, and sometimes must not."""
    kinds = [nn.ReLU(), nn.ReLU(True), nn.Tanh(), nn.GELU(), nn.ELU(), nn.ELU(0.5), nn.GELU("tanh")]
    usual = rng.choice(kinds)
    layers = []
    for _ in range(rng.randint(0, 2)):
        layers += [nn.Linear(d, d), rng.choice([usual, usual, usual, rng.choice(kinds)])]
        if rng.random() < 0.3:
            layers.append(nn.Dropout(0.2))
    return layers


def random_blocks(rng, d):
    """Returns two to four blocks, and sometimes one of them a second time."""
    makers = [product, product, product, pointwise, pointwise, attention, stock]
    blocks = [rng.choice(makers)(rng, d) for _ in range(rng.randint(2, 4))]
    # After attention, a dropout mask may differ from backprop's, as docs/limits.md says.
    if any("attention" in block.name for block in blocks):
        blocks = [block for block in blocks if block.name != "dropout"]
    return blocks + rng.sample(blocks, rng.random() < 0.2)


class Model(nn.Module):
    """A front end, blocks of width `d`, a head and a loss, all chosen by the seed.

    `losses` returns a loss for each example. `loss` returns a scalar, and may add a penalty.
    """

    def __init__(self, seed, d):
        super().__init__()
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.d = d
        self.front = rng.choice(["tokens", "tokens", "features", "conv", "perceptron"])
        self.table = self.conv = self.positions = None
        make_blocks = perceptron_layers if self.front == "perceptron" else random_blocks
        self.blocks = nn.Sequential(*make_blocks(rng, d))
        self.words = 97 if d > 16 else 7
        self.head = nn.Linear(d, self.words, bias=self.front == "perceptron" or rng.random() < 0.5)
        if self.front == "tokens":
            padding = rng.choice([None, 0, -1])
            self.table = nn.Embedding(self.words, d, padding, scale_grad_by_freq=rng.random() < 0.1)
            nn.init.normal_(self.table.weight)  # A padding row of zeros would sit on a kink.
            self.positions = nn.Embedding(9, d) if rng.random() < 0.5 else None
            if rng.random() < 0.5:
                self.table.weight = self.head.weight
        elif self.front == "conv":
            self.dims = rng.choice([1, 2, 2, 3])
            self.conv = convolution(rng, self.dims, d if self.dims < 3 else 4, d)
        self.kind = rng.choice(["entropy", "entropy", "entropy", "nll", "mse", "classes_second"])
        self.options = {
            "ignore_index": rng.choice([-100, 1]),
            "label_smoothing": rng.choice([0, 0, 0.1]),
        }
        self.weighted = rng.random() < 0.2
        self.reduction = rng.choice(["mean", "mean", "sum", "none"])
        self.penalty = rng.random() < 0.1
        names = [getattr(block, "name", str(block)) for block in self.blocks]
        front = f"{self.front} {self.conv or self.table or ''}"
        self.label = f"{front} {names} {self.kind} {self.reduction}"

    def new_batch(self, b, t):
        """Draws `b` examples of `t` tokens."""
        dtype = self.head.weight.dtype
        self.t, self.y = t, torch.randint(self.words, (b, t))
        self.y[0, :2] = torch.tensor([2, 1])  # Label 1 may be ignored, and label 2 never is.
        if self.front == "tokens":
            self.x = torch.randint(-1, 5, (b, t)) % self.words
        elif self.front == "conv":
            self.x = torch.randn(b, self.conv.in_channels, *[t + 3, 5, 5][: self.dims], dtype=dtype)
        else:
            self.x = torch.randn(b, t, self.d, dtype=dtype)

    def terms(self, reduction):
        h = self.x
        if self.table is not None:
            h = self.table(h)
            h = h if self.positions is None else h + self.positions(torch.arange(self.t))
        elif self.conv is not None:
            h = F.adaptive_avg_pool1d(self.conv(h).flatten(2), self.t).mT
        z = self.head(self.blocks(h))
        if self.kind == "mse":
            return F.mse_loss(z, F.one_hot(self.y, self.words).to(z.dtype), reduction=reduction)
        classes = torch.linspace(0.5, 2, self.words, dtype=z.dtype) if self.weighted else None
        if self.kind == "nll":
            return F.nll_loss(
                z.log_softmax(-1).flatten(0, 1),
                self.y.flatten(),
                classes,
                ignore_index=1,
                reduction=reduction,
            )
        z, y = (
            (z.mT, self.y) if self.kind == "classes_second" else (z.flatten(0, 1), self.y.flatten())
        )
        return F.cross_entropy(z, y, classes, reduction=reduction, **self.options)

    def losses(self):
        return self.terms("none").reshape(len(self.y), -1).mean(1)

    def loss(self):
        loss = self.terms(self.reduction).mean()
        return loss + 0.01 * self.head.weight.square().sum() if self.penalty else loss


def change(model, rng):
    """Makes a random change, as a program might between steps, and returns its name."""
    what = rng.choice(
        ["batch", "batch", "freeze", "freeze", "mode", "mode", "dtype", "flat", "layout"]
    )
    if model.head.weight.dtype == torch.float32:
        what = "dtype"
    if what == "freeze":
        for parameter in model.parameters():
            parameter.requires_grad_(rng.random() < 0.6 or parameter is model.head.weight)
    elif what == "mode":
        model.train(not model.training)
    elif what == "dtype":
        model.to(torch.float64 if model.head.weight.dtype == torch.float32 else torch.float32)
    elif what == "flat":
        nn.utils.vector_to_parameters(
            torch.cat([p.detach().flatten() for p in model.parameters()]), model.parameters()
        )
    elif what == "layout" and model.conv is not None and model.dims == 2:
        model.to(memory_format=torch.channels_last)
    model.new_batch(*((rng.randint(1, 4), rng.randint(2, 5)) if what == "batch" else model.y.shape))
    return what
