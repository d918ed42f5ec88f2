"""Reference steps of `LeanES`, `PersistentES` and the reduced draw.

A case returns a sketch of each step's loss, and of each parameter's change or estimate.
"""

from functools import partial

import torch
from torch import nn
from torch.nn import functional

import fwdgrad
from released.values import ripples, sketch, with_fixed_weights

STEPS = 3
# A large sigma keeps the rounding of a difference of losses near 1e-13.
ANTITHETIC = fwdgrad.Antithetic(sigma=0.01)
ONE_SIDED = fwdgrad.OneSided(sigma=0.01)
FG = fwdgrad.Dual()


class Perceptron(nn.Sequential):
    def __init__(self, inputs=6, hidden=5):
        super().__init__(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, 3))

    def losses(self):
        inputs = ripples(4, self[0].in_features).to(self[0].weight.dtype)
        labels = torch.tensor([0, 2, 1, 2])
        return functional.cross_entropy(self(inputs).double(), labels, reduction="none")


class WidenedPerceptron(Perceptron):
    """Computes in float64 from weights of any dtype, so that all processors give the same loss."""

    def forward(self, inputs):
        first, _, last = self
        hidden = functional.linear(inputs.double(), first.weight.double(), first.bias.double())
        return functional.linear(hidden.tanh(), last.weight.double(), last.bias.double())


class Convolutional(nn.Sequential):
    """The convolution has only 8 patches of input, so it takes the reduced draw."""

    def __init__(self, channels):
        convolution = nn.Conv2d(channels, channels, 3)
        super().__init__(convolution, nn.Tanh(), nn.Flatten(), nn.Linear(4 * channels, 3))

    def losses(self):
        logits = self(ripples(2, self[0].in_channels, 4, 4))
        return functional.cross_entropy(logits, torch.tensor([0, 2]), reduction="none")


class Adapted(nn.Module):
    """A frozen layer with a LoRA of rank 2."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer.requires_grad_(False)
        self.down = nn.Linear(layer.in_features, 2, bias=False)
        self.up = nn.Linear(2, layer.out_features, bias=False)

    def forward(self, inputs):
        return self.layer(inputs) + self.up(self.down(inputs))


class LanguageModel(nn.Module):
    """A causal residual network with a loss for each token. Token 0 is padding."""

    def __init__(self, width=8, words=11, *, layers_only=False, tied=False, lora=False):
        super().__init__()
        self.table = nn.Embedding(words, width, padding_idx=0)
        wrap = Adapted if lora else lambda layer: layer
        self.blocks = nn.ModuleList(
            nn.Sequential(wrap(nn.Linear(width, 12)), nn.GELU(), nn.Linear(12, width, bias=False))
            for _ in range(3)
        )
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.head = nn.Linear(width, words, bias=False)
        if tied:
            self.head.weight = self.table.weight
        if layers_only:
            self.table.requires_grad_(False)
            self.norm.requires_grad_(False)

    def losses(self):
        tokens = torch.tensor([[3, 1, 4, 1, 5, 9], [0, 0, 2, 6, 5, 3]])
        stream = self.table(tokens[:, :-1])
        for block in self.blocks:
            stream = stream + block(stream.cumsum(1))
        logits = self.head(self.norm(stream)).flatten(0, 1)
        losses = functional.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="none")
        return losses.view(2, -1)


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def lean(make_model, *, dtype=torch.float64, lr=0.01, population=3, **options):
    model = with_fixed_weights(make_model()).to(dtype)
    optimizer = fwdgrad.optim.LeanES(model, lr, population=population, seed=7, **options)
    closure = model.losses if "perturb" in options else lambda: model.losses().mean()
    sketches = []
    for _ in range(STEPS):
        before = [parameter.detach().double().clone() for parameter in trainable(model)]
        loss = optimizer.step(closure)
        changes = [new - old for new, old in zip(trainable(model), before, strict=True)]
        sketches.append(sketch([loss, *changes]))
    return torch.stack(sketches)


def on_weights(make_model=Perceptron, *, probe=ANTITHETIC, **options):
    return partial(lean, make_model, probe=probe, **options)


LAYERS_ONLY = partial(LanguageModel, layers_only=True)


def on_activations(make_model=LAYERS_ONLY, *, probe=ANTITHETIC, **options):
    return partial(lean, make_model, probe=probe, perturb="activations", **options)


def through_head(make_model=LAYERS_ONLY, **options):
    alone = {"guess": fwdgrad.HeadBackpropGuess(), "guess_use": fwdgrad.GuessAlone()}
    return lean(make_model, perturb="activations", probe=FG, population=1, **alone, **options)


def persistent(variant, *, windows=3, population=4, by_ask_and_tell=False, **options):
    """Runs 7 windows, with a restart of one pair and a new sigma on the way."""
    cell = with_fixed_weights(nn.Linear(3, 3))
    es = fwdgrad.PersistentES(
        cell,
        windows=windows,
        start=ripples(3, start=1),
        variant=variant,
        population=population,
        sigma=0.1,
        seed=7,
        **options,
    )
    sgd = torch.optim.SGD(cell.parameters(), lr=0.05)

    def window(state, weight, bias):
        state = functional.linear(state, weight, bias).tanh()
        return state, (state - 0.5).square().sum()

    sketches = []
    for step in range(7):
        if step == 2:
            es.restart(torch.arange(2 * population) == 2)
        if step == 4:
            es.sigma = 0.05
        sgd.zero_grad()
        if by_ask_and_tell:
            candidates = es.ask()
            states, losses = torch.vmap(window)(es.states(), *candidates.stacked())
            if step == 3:
                losses[0] = torch.nan  # The first pair is left out, and restarts.
            estimate = es.tell(candidates, losses, states)
        else:
            estimate = es.backward(lambda state: window(state, cell.weight, cell.bias))
        sgd.step()
        sketches.append(sketch([estimate.loss, cell.weight.grad, cell.bias.grad, es.states()]))
    return torch.stack(sketches)


def reduced(make_model, backend, *, guessed=False, **options):
    model = with_fixed_weights(make_model())
    guess = fwdgrad.BootstrappedGuess(0.01) if guessed else None
    estimator = fwdgrad.Estimator(
        model, population=8, seed=7, backend=backend, guess=guess, **options
    )
    sketches = []
    for _ in range(STEPS):
        estimate = estimator.estimate(lambda: model.losses().mean())
        assert estimate.reduced_draw
        assert estimate.backend == backend
        sketches.append(sketch([estimate.loss, *estimate.gradients]))
    return torch.stack(sketches)


# The first matrix has 270,000 values, and LeanES draws and updates 262,144 at a time.
TWO_BLOCKS = partial(Perceptron, 600, 450)
WITH_LORA = partial(LAYERS_ONLY, lora=True)
WIDE_PERCEPTRON = partial(Perceptron, 200, 40)
WIDE_TIED = partial(LanguageModel, 64, 97, tied=True)
WIDE_CONVOLUTION = partial(Convolutional, 32)
OWN_CREDIT = {"credit": fwdgrad.OwnCredit()}
WHITENED = {"whitening": 1, "normalise": True}

LEAN_ON_WEIGHTS = {
    "dense": on_weights(),
    "one-sided": on_weights(probe=ONE_SIDED),
    "Rademacher": on_weights(distribution="rademacher"),
    "rank 1": on_weights(rank=1),
    "rank 2": on_weights(rank=2),
    "Rademacher rank 1": on_weights(distribution="rademacher", rank=1),
    "normalised": on_weights(normalise=True),
    "normalised rank 1": on_weights(normalise=True, rank=1),
    "weight decay": on_weights(weight_decay=0.5),
    "centred ranks": on_weights(rule=fwdgrad.CentredRanks()),
    "padded embedding": on_weights(LanguageModel),
    "padded and tied embedding, rank 1": on_weights(partial(LanguageModel, tied=True), rank=1),
    "convolution, rank 2": on_weights(partial(Convolutional, 3), rank=2),
    "two blocks": on_weights(TWO_BLOCKS, lr=1e-4),
    "two blocks, rank 2": on_weights(TWO_BLOCKS, lr=1e-4, rank=2),
    "two blocks, normalised": on_weights(TWO_BLOCKS, lr=1e-4, normalise=True),
    "bfloat16": on_weights(WidenedPerceptron, dtype=torch.bfloat16),
    "bfloat16, rank 1": on_weights(WidenedPerceptron, dtype=torch.bfloat16, rank=1),
}
LEAN_ON_ACTIVATIONS = {
    "perceptron": on_activations(Perceptron),
    "convolution": on_activations(partial(Convolutional, 3)),
    "example credit, ES": on_activations(),
    "example credit, FG": on_activations(probe=FG),
    "causal credit, ES": on_activations(credit=fwdgrad.CausalCredit(discount=1)),
    "discounted credit, FG": on_activations(probe=FG, credit=fwdgrad.CausalCredit(discount=0.5)),
    "own credit, FG": on_activations(probe=FG, **OWN_CREDIT),
    "own credit, one-sided signs": on_activations(
        probe=ONE_SIDED, distribution="rademacher", **OWN_CREDIT
    ),
    "whitened": on_activations(whitening=1),
    "whitened and normalised": on_activations(**OWN_CREDIT, **WHITENED),
    "weight decay": on_activations(weight_decay=0.5),
    "small budget": on_activations(memory_budget=4),
    "small budget, whitened FG": on_activations(probe=FG, memory_budget=4, **WHITENED),
    "embedding and norm": on_activations(LanguageModel),
    "LoRA, ES": on_activations(WITH_LORA),
    "LoRA, own credit, FG": on_activations(WITH_LORA, probe=FG, **OWN_CREDIT),
    "two blocks": on_activations(TWO_BLOCKS, lr=1e-4),
    "bfloat16 layers": on_activations(Perceptron, probe=FG, dtype=torch.bfloat16, lr=0.3),
    "head backprop": through_head,
    "head backprop, whitened": partial(through_head, **WHITENED),
    "head backprop, small budget": partial(through_head, memory_budget=4),
    "head backprop, LoRA": partial(through_head, WITH_LORA),
}
PERSISTENT = {
    f"{variant}, {name}": partial(persistent, variant, **options)
    for variant in ("noise_reuse", "persistent", "truncated")
    for name, options in {
        "staggered": {},
        "in step, rank 1": {"staggered": False, "rank": 1},
        "endless, centred ranks": {
            "windows": None,
            "population": 12,
            "rule": fwdgrad.CentredRanks(),
        },
        "ask and tell": {"by_ask_and_tell": True},
    }.items()
} | {"scaled noise": lambda: persistent("persistent", noise=fwdgrad.ScaledNoise([2.0, 0.5]))}
REDUCED = {
    f"{model_name}, {name}": partial(reduced, make_model, backend, **options)
    for model_name, make_model, backend in [
        ("tied embedding", WIDE_TIED, "torch"),
        ("convolution", WIDE_CONVOLUTION, "torch"),
        ("perceptron", WIDE_PERCEPTRON, "torch"),
        ("fused perceptron", WIDE_PERCEPTRON, "fused"),
    ]
    for name, options in {"FG": {}, "FG with a guess": {"guessed": True}}.items()
} | {
    "embedding, ES": partial(reduced, partial(LanguageModel, 64, 97), "torch", probe=ANTITHETIC),
    "convolution, ES": partial(reduced, WIDE_CONVOLUTION, "torch", probe=ANTITHETIC),
    "fused perceptron, ES": partial(reduced, WIDE_PERCEPTRON, "fused", probe=ANTITHETIC),
}

CASES = {
    f"{path}: {name}": case
    for path, cases in {
        "lean weights": LEAN_ON_WEIGHTS,
        "lean activations": LEAN_ON_ACTIVATIONS,
        "persistent": PERSISTENT,
        "reduced draw": REDUCED,
    }.items()
    for name, case in cases.items()
}


def write(folder):
    torch.save({name: case() for name, case in CASES.items()}, folder / "steps.pt")
