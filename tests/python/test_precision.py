"""The fast paths in 16 bits, under autocast and at long contexts, against plain float32."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile

import fwdgrad
from support import ES, FG, assert_slopes_are_backprops, backprop, flat

transformers = pytest.importorskip("transformers")


def llama(width=64):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=96, initializer_range=0.1, **sizes, **heads)
    return transformers.LlamaForCausalLM(config).bfloat16().float().eval()


def loss_in(precision, model, tokens):
    """Returns a copy of the model, and its loss."""
    model = copy.deepcopy(model).to(torch.float32 if precision == "autocast" else precision)

    def loss():
        with torch.autocast("cpu", enabled=precision == "autocast"):
            return model(tokens, labels=tokens, use_cache=False).loss

    return model, loss


PRECISIONS = pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16, "autocast"])
TOKENS = torch.arange(16).view(2, 8) * 5 % 96


@PRECISIONS
@pytest.mark.parametrize(
    "options",
    [
        {"probe": FG},
        {"probe": FG, "rank": 2},
        {"probe": fwdgrad.Antithetic(3e-3), "rank": 1},
        {"probe": fwdgrad.Antithetic(3e-3), "rank": 3},
    ],
)
def test_offsets_give_the_slopes_of_float32(precision, options):
    def estimate(precision):
        model, loss = loss_in(precision, llama(), TOKENS)
        return fwdgrad.Estimator(model, population=12, **options).estimate(loss)

    actual, expected = estimate(precision), estimate(torch.float32)
    assert actual.dense_reasons == expected.dense_reasons
    assert actual.dense_reasons.count("") >= 8
    # Rounding in bfloat16 moves the loss by about 2e-3, and ES divides that by sigma. Other noise
    # would leave a gap above 1.
    assert (actual.slopes - expected.slopes).norm() < 0.15 * expected.slopes.norm()
    assert (actual.dense() - expected.dense()).norm() < 0.15 * expected.dense().norm()


@PRECISIONS
def test_a_lean_step_takes_the_same_offsets(precision):
    model, loss = loss_in(precision, llama(), TOKENS)
    options = {"population": 8, "probe": fwdgrad.Antithetic(3e-3), "rank": 1}
    expected = fwdgrad.Estimator(model, **options).estimate(loss)
    actual = fwdgrad.optim.LeanES(model, 0, **options).descend(loss)
    assert actual.dense_reasons == expected.dense_reasons
    assert (actual.slopes - expected.slopes).norm() < 0.05 * expected.slopes.norm()


@pytest.mark.parametrize("rank", [1, 2])
def test_an_offset_below_the_outputs_spacing_keeps_its_mean(rank):
    layer = nn.Linear(1, 500, bias=False).bfloat16()
    nn.init.ones_(layer.weight)
    probe = fwdgrad.Antithetic(1e-4)  # The neighbours of 1 lie 40 times as far away.
    estimator = fwdgrad.Estimator(layer, population=200, probe=probe, rank=rank)
    expected = estimator.directions().project(torch.full((500,), 2000.0))
    slopes = estimator.estimate(lambda: layer(torch.ones(2000, 1).bfloat16()).double().sum()).slopes
    assert abs(slopes.float().dot(expected) / expected.dot(expected) - 1) < 0.1


@pytest.mark.parametrize("precision", [torch.bfloat16, "autocast"])
def test_training_in_16_bits_gains_nearly_what_float32_does(precision):
    def gain(precision):
        model, loss = loss_in(precision, llama(32), TOKENS)
        optimizer, first = fwdgrad.optim.LeanES(model, 1.5e-3, population=2, rank=1), loss().item()
        for _ in range(40):
            optimizer.step(loss)
        return first - loss().item()

    expected = gain(torch.float32)
    assert expected > 0.3
    assert gain(precision) > 0.9 * expected


def peak_bytes(action):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        action()
    events = [each for each in record.profiler.kineto_results.events() if each.name() == "[memory]"]
    sizes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return torch.tensor(sizes).cumsum(0).max().item()


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("probe", [FG, fwdgrad.Antithetic(1e-2)])
def test_no_pass_holds_a_whole_matrix_of_scores(precision, probe):
    model, loss = loss_in(precision, llama(32), torch.arange(1500).unsqueeze(0) % 96)
    optimizer = fwdgrad.optim.LeanES(model, 1e-6, probe=probe)
    assert peak_bytes(lambda: optimizer.step(loss)) < 4 * 1500 * 1500 * 4 * 0.6


@pytest.mark.parametrize("lengths", [(300, 300), (700, 450), (90, 700)])
@pytest.mark.parametrize("mask", [None, "causal", "bool", "float"])
def test_attention_in_blocks_has_backprops_slopes(lengths, mask):
    torch.manual_seed(0)
    queries, keys = lengths
    shapes = [(2, 4, queries, 3), (2, 2, keys, 3), (2, 2, keys, 5)]
    model = nn.ParameterList([torch.randn(shape).double() for shape in shapes])
    model[1].requires_grad_(mask != "bool")
    masks = {"bool": torch.rand(queries, keys) < 0.5, "float": torch.randn(2, 1, 1, keys).double()}
    masks["bool"][1] = False
    options = {"attn_mask": masks.get(mask), "is_causal": mask == "causal", "enable_gqa": True}

    def loss():
        return functional.scaled_dot_product_attention(*model, **options).sin().sum()

    assert_slopes_are_backprops(model, loss, FG)


def recurrent(kind, packed):
    cell, inputs = kind(40, 48, 2, bidirectional=True).double(), torch.randn(3, 2, 40).double()
    inputs = nn.utils.rnn.pack_padded_sequence(inputs, [3, 2]) if packed else inputs
    return cell, lambda: cell(inputs)[0].data.sin().sum() if packed else cell(inputs)[0].sin().sum()


def grouped(groups, outputs):
    layers = [nn.Conv2d(size, outputs, 3, groups=groups) for size in (6, outputs)]
    model, images = nn.Sequential(*layers).double(), torch.randn(2, 6, 7, 7).double()
    return model, lambda: model(images).sin().sum()


@pytest.mark.parametrize("probe", [FG, ES])
@pytest.mark.parametrize(
    "make",
    [
        lambda: recurrent(nn.LSTM, packed=False),
        lambda: recurrent(nn.GRU, packed=True),
        lambda: recurrent(nn.RNN, packed=False),
        lambda: grouped(6, 6),
        lambda: grouped(2, 8),
    ],
)
def test_recurrent_layers_and_grouped_convolutions_take_offsets(probe, make):
    torch.manual_seed(0)
    model, loss = make()
    estimate = assert_slopes_are_backprops(model, loss, probe, rank=2)
    matrices = [each.dim() > 1 for each in model.parameters()]
    assert [not reason for reason in estimate.dense_reasons] == matrices


def test_a_recurrent_layer_takes_the_reduced_draw():
    torch.manual_seed(0)
    model, loss = recurrent(nn.LSTM, packed=False)
    estimate = fwdgrad.Estimator(model, population=40).estimate(loss)
    assert estimate.reduced_draw
    # Any directions give this identity, since each slope is the gradient along its direction.
    assert torch.isclose(
        estimate.dense().dot(backprop(model, loss)), estimate.slopes.square().mean()
    )


def test_es_batches_a_function_whose_forward_is_ordinary_operators():
    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(context, potential):
            context.save_for_backward(potential)
            return (potential > 0).to(potential.dtype)

    torch.manual_seed(0)
    spike, model, inputs = Spike.apply, nn.Linear(5, 20).double(), torch.randn(9, 5).double()

    def estimate(batched):
        options = {"population": 6, "probe": fwdgrad.Antithetic(0.3), "batched": batched}
        return fwdgrad.Estimator(model, **options).estimate(
            lambda: (spike(model(inputs)) + spike(model.bias)).mean()
        )

    assert not estimate(True).looped
    assert torch.allclose(flat(estimate(True).gradients), flat(estimate(False).gradients))


@pytest.mark.parametrize("method", ["fg", "es"])
def test_a_frozen_batch_norm_is_batched_under_autocast(method):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 4, 3)).eval()
    images = torch.randn(4, 3, 8, 8)

    def estimate(autocast):
        def loss():
            with torch.autocast("cpu", enabled=autocast):
                return model(images).float().square().mean()

        sigma = {"sigma": 1e-2} if method == "es" else {}
        return fwdgrad.Estimator(model, method=method, population=8, **sigma).estimate(loss)

    narrow, wide = estimate(True), estimate(False)
    assert not narrow.loop_reason
    assert (narrow.slopes - wide.slopes).norm() < 0.1 * wide.slopes.norm()
