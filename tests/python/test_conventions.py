"""The package behaves as PyTorch's own optimisers and their ecosystem expect."""

import inspect

import pytest
import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint import state_dict

import fwdgrad
from fwdgrad import _native, optim
from support import batch, flat, loss_of, small_network

OPTIMISERS = {
    "SGD": lambda model, **more: optim.SGD(model, 0.1, momentum=0.5, **more),
    "Adam": lambda model, **more: optim.Adam(model, 0.1, **more),
    "Momentum": lambda model, **more: optim.Momentum(model, 0.1, **more),
    "LeanES": lambda model, **more: optim.LeanES(model, 0.1, weight_decay=0.1, **more),
    "BFG": lambda model, **more: optim.BFG(
        model, 0.1, guess=fwdgrad.BootstrappedGuess(0.1), probe=fwdgrad.Dual(), **more
    ),
    "SNES": lambda model, **more: optim.SNES(model, 0.1, **more),
}


def train(optimizer, loss, steps=3):
    for _ in range(steps):
        if hasattr(optimizer, "descend"):
            optimizer.step(loss)
        else:
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()


@pytest.mark.parametrize("name", OPTIMISERS)
def test_maximising_a_loss_is_minimising_its_negative(name):
    up, down = small_network(), small_network()
    train(OPTIMISERS[name](up, maximize=True), lambda: -loss_of(up)())
    train(OPTIMISERS[name](down), loss_of(down))
    assert not torch.equal(flat(down.parameters()), flat(small_network().parameters()))
    assert torch.allclose(flat(up.parameters()), flat(down.parameters()))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", OPTIMISERS)
def test_a_run_resumes_from_a_distributed_checkpoint(name, tmp_path):
    model, other = small_network(), small_network()
    optimizer, resumed = OPTIMISERS[name](model), OPTIMISERS[name](other)
    train(optimizer, loss_of(model))
    saved = dict(zip("mo", state_dict.get_state_dict(model, optimizer), strict=True))
    checkpoint.save(saved, checkpoint_id=tmp_path)
    loaded = dict(zip("mo", state_dict.get_state_dict(other, resumed), strict=True))
    checkpoint.load(loaded, checkpoint_id=tmp_path)
    state_dict.set_state_dict(
        other, resumed, model_state_dict=loaded["m"], optim_state_dict=loaded["o"]
    )
    train(optimizer, loss_of(model))
    train(resumed, loss_of(other))
    assert torch.equal(flat(other.parameters()), flat(model.parameters()))


def test_a_loss_may_be_a_count():
    model = small_network()

    def errors():
        return (model(batch(50)).argmax(1) != 0).sum()

    options = {"population": 3, "probe": fwdgrad.Antithetic(0.3)}
    expected = fwdgrad.Estimator(model, **options).estimate(lambda: errors().double()).slopes
    assert expected.any()
    assert torch.equal(fwdgrad.Estimator(model, **options).estimate(errors).slopes, expected)
    assert torch.equal(optim.LeanES(model, 0, **options).descend(errors).slopes, expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("probe", [fwdgrad.Dual(), fwdgrad.Antithetic()])
def test_lightning_takes_the_steps_of_a_plain_loop(probe):
    lightning = pytest.importorskip("pytorch_lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = small_network()

        def training_step(self, inputs, index):
            return None if index == 1 else self.net(inputs).square().mean()

        def configure_optimizers(self):
            return optim.LeanES(self, 0.1, population=2, probe=probe)

    def fit(module, **options):
        trainer = lightning.Trainer(max_epochs=1, barebones=True, accelerator="cpu", **options)
        trainer.fit(module, torch.utils.data.DataLoader([batch()] * 3, batch_size=None))

    fit(module := Module())
    plain = small_network()
    optimizer = optim.LeanES(plain, 0.1, population=2, probe=probe)
    for factor in (1, torch.nan, 1):
        optimizer.step(lambda factor=factor: factor * loss_of(plain)())
    assert torch.equal(flat(module.parameters()), flat(plain.parameters()))
    with pytest.raises(ValueError, match="accumulate_grad_batches must be 1"):
        fit(Module(), accumulate_grad_batches=2)


def test_help_shows_the_signature_of_every_compiled_function():
    owners = [_native, *(each for each in vars(_native).values() if inspect.isclass(each))]
    functions = [
        (name, getattr(owner, name))
        for owner in owners
        for name in vars(owner)
        if not name.startswith("_") and inspect.isroutine(getattr(owner, name))
    ]
    assert len(functions) > 50
    assert not [name for name, function in functions if not function.__doc__.startswith(name + "(")]


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("population", lambda x: fwdgrad.Estimator(x, population=4 * 10**9)),
        ("population", lambda x: optim.SNES(x, population=4 * 10**9)),
        ("rank", lambda x: optim.LeanES(x, 0.1, rank=10**9)),
        ("windows", lambda x: fwdgrad.PersistentES(x, windows=2**70)),
    ],
)
def test_an_absurd_size_is_refused_by_name(name, make):
    with pytest.raises(ValueError, match=f"{name} must be from 1 to"):
        make(torch.ones(2, 2))
