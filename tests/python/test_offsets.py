"""Python can reach a weight's views without an operator, which must not escape their noise."""

import pytest
import torch
from torch import nn

import fwdgrad
from support import ES, FG, assert_slopes_are_backprops

pytestmark = pytest.mark.filterwarnings("ignore::fwdgrad.FallbackWarning")
VIEWS = {"t": lambda w: w.t(), "rows": lambda w: w[:3], "view": lambda w: w.view(-1, 24)}


def layer_and_inputs():
    torch.manual_seed(0)
    return nn.Linear(24, 24, bias=False).double(), torch.randn(3, 24).double()


@pytest.mark.parametrize("probe", [FG, ES], ids=["fg", "es"])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_that_is_given_to_vmap_keeps_its_noise(view, probe):
    layer, inputs = layer_and_inputs()

    def loss():
        norms = torch.vmap(torch.linalg.vector_norm)(VIEWS[view](layer.weight))
        return layer(inputs).tanh().mean() + norms.sum()

    assert_slopes_are_backprops(layer, loss, probe, rank=1)
    estimate = fwdgrad.Estimator(layer, population=256, probe=probe).estimate(loss)
    assert not estimate.reduced_draw
    with pytest.raises(RuntimeError, match="Pass its clone"):
        fwdgrad.optim.LeanES(layer, lr=0.1, rank=1).step(loss)


@pytest.mark.parametrize("view", VIEWS)
def test_es_sees_through_the_data_of_a_view(view):
    layer, inputs = layer_and_inputs()

    def loss():
        return layer(inputs).sum() * VIEWS[view](layer.weight).data.sin().sum()

    options = {"population": 3, "probe": ES, "rank": 1}
    looped = fwdgrad.Estimator(layer, batched=False, **options).estimate(loss).slopes
    assert torch.allclose(fwdgrad.Estimator(layer, **options).estimate(loss).slopes, looped)
    lean = fwdgrad.optim.LeanES(layer, lr=0.1, **options)
    assert torch.allclose(lean.descend(loss).slopes, looped)


def test_a_convolution_keeps_its_channels_last():
    torch.manual_seed(0)
    layer = nn.Conv2d(3, 4, 3).double()
    images = torch.randn(2, 3, 5, 5).double().contiguous(memory_format=torch.channels_last)

    def loss():
        return layer(images).permute(0, 2, 3, 1).view(2, -1).cumsum(1).sin().sum()

    estimate = assert_slopes_are_backprops(layer, loss, ES, rank=1)
    assert estimate.dense_reasons[0] == ""
    lean = fwdgrad.optim.LeanES(layer, lr=0.1, population=3, probe=ES, rank=1, seed=7)
    assert torch.allclose(lean.descend(loss).slopes, estimate.slopes)


@pytest.mark.parametrize("probe", [FG, ES], ids=["fg", "es"])
def test_an_ignored_example_that_is_not_finite_spares_a_perceptron(probe):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 12), nn.Tanh(), nn.Linear(12, 4)).double()
    inputs, labels = torch.randn(4, 20).double(), torch.tensor([0, 3, -100, 1])
    spoilt = inputs.index_fill(0, torch.tensor(2), torch.nan)
    estimate = assert_slopes_are_backprops(
        model,
        lambda: nn.functional.cross_entropy(model(spoilt), labels),
        probe,
        reference=lambda: nn.functional.cross_entropy(model(inputs), labels),
    )
    assert estimate.backend == "fused"
