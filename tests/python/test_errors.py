"""Exceptions, Ctrl-C, threads, and the wording of messages."""

import itertools
import linecache
import os
import pickle
import re
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import fwdgrad
from fwdgrad._errors import in_python
from support import ES, FG, batch, flat, loss_of, small_network


class OwnError(Exception):
    pass


STEPS = {
    "fg": lambda model: fwdgrad.Estimator(model, population=4, chunk_size=1).backward,
    "es": lambda model: fwdgrad.Estimator(model, method="es", population=4, chunk_size=2).backward,
    "looped": lambda model: (
        fwdgrad.Estimator(model, probe=ES, population=4, batched=False).backward
    ),
    "lean": lambda model: fwdgrad.optim.LeanES(model, lr=0.1, population=4).step,
    "search": lambda model: fwdgrad.optim.GLDSearch(model).step,
}


@pytest.mark.parametrize("kind", [OwnError, RuntimeError, ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("method", STEPS)
def test_a_closures_exception_arrives_as_itself_and_changes_nothing(method, kind):
    model = small_network()
    before = flat(model.parameters())
    error = kind("only once")
    calls = []

    def failing_loss():
        calls.append(1)
        if len(calls) == 4:
            raise error
        return loss_of(model)()

    step = STEPS[method](model)
    with pytest.raises(kind) as caught:
        step(failing_loss)
    assert caught.value is error
    assert traceback.extract_tb(caught.tb)[-1].name == "failing_loss"
    assert torch.equal(flat(model.parameters()), before)
    assert all(parameter.grad is None for parameter in model.parameters())

    twin = small_network()
    step(loss_of(model))
    STEPS[method](twin)(loss_of(twin))
    assert torch.equal(flat(model.parameters()), flat(twin.parameters()))


@pytest.mark.parametrize("probe", [FG, ES])
def test_an_operators_error_keeps_its_traceback(probe):
    model = small_network()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
        fwdgrad.Estimator(model, population=3, probe=probe).estimate(lambda: model(batch().t()))
    assert traceback.extract_tb(caught.tb)[-1].name == "forward"


@pytest.fixture
def ctrl_c_raises():
    # A shell starts a background job with SIGINT ignored, and Python then leaves it so.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("ctrl_c_raises")
@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_ctrl_c_stops_an_estimate_that_would_not_end(backend):
    mlp = fwdgrad.Mlp([200, 200, 10])
    before = flat(mlp.parameters())
    estimator = fwdgrad.Estimator(mlp, method="es", population=50_000_000, backend=backend)
    objective = mlp.cross_entropy(torch.ones(64, 200), torch.zeros(64, dtype=torch.long))
    threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        estimator.backward(objective)
    assert estimator.step == 0
    assert torch.equal(flat(mlp.parameters()), before)


def test_an_interrupt_at_any_line_leaves_the_weights_and_torch_compile_as_they_were():
    model = small_network()
    before = flat(model.parameters())
    stance = torch._dynamo.eval_frame._stance
    estimator = fwdgrad.Estimator(model, probe=ES, batched=False)

    def is_interrupted_at(line):
        lines = itertools.count()

        def trace(frame, event, _):
            # A signal is never handled at the start of a with block's exit, but a tracer is.
            source = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
            if event == "line" and not source.startswith("with ") and next(lines) == line:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            estimator.estimate(loss_of(model))
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    estimator.estimate(loss_of(model))
    line = 0
    while is_interrupted_at(line):
        assert torch._dynamo.eval_frame._stance is stance
        assert torch.equal(flat(model.parameters()), before)
        line += 1
    assert line > 100


@pytest.mark.parametrize("probe", [FG, ES])
def test_an_estimate_inside_an_estimate_of_the_same_weights_is_refused(probe):
    model = small_network()
    estimator = fwdgrad.Estimator(model, probe=probe)
    with pytest.raises(ValueError, match=r"another estimate for 0\.weight"):
        estimator.estimate(lambda: estimator.estimate(loss_of(model)).loss)


@pytest.mark.parametrize("protocol", [0, pickle.HIGHEST_PROTOCOL])
def test_what_cannot_be_pickled_says_so(protocol):
    model = small_network()
    guess = fwdgrad.BootstrappedGuess(0.1)
    for part in (guess, fwdgrad.Estimator(model), fwdgrad.optim.LeanES(model, lr=1)):
        with pytest.raises(TypeError, match=r"Save its state_dict"):
            pickle.dumps(part, protocol)


@pytest.mark.parametrize("options", [{"population": 1}, {"population": 3}, {"batched": False}])
def test_threads_take_turns_and_get_what_they_would_alone(options):
    model = small_network()

    def run(seed):
        def loss():
            time.sleep(0.001)  # Another thread takes the GIL in the middle of the closure.
            return loss_of(model)()

        estimator = fwdgrad.Estimator(model, seed=seed, probe=[FG, ES][seed % 2], **options)
        return torch.cat([estimator.estimate(loss).dense() for _ in range(10)])

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(run, range(4), timeout=120))
    for seed, result in enumerate(together):
        assert torch.equal(result, run(seed))


def test_threads_may_share_an_estimator():
    model = small_network()
    estimator = fwdgrad.Estimator(model, population=3)
    with ThreadPoolExecutor(4) as pool:
        slopes = list(pool.map(lambda _: estimator.estimate(loss_of(model)).slopes, range(20)))
    assert estimator.step == 20
    assert len({tuple(each.tolist()) for each in slopes}) == 20


def test_a_message_names_the_parameter():
    model = nn.ModuleDict({"layers": small_network()})
    view = model.layers[2].weight.t()
    with pytest.raises(RuntimeError, match=r"^fwdgrad\.Estimator: .* view of layers\.2\.weight"):
        fwdgrad.Estimator(model, population=2).estimate(lambda: view.sum())


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"perturb": "activation"}, ValueError, "perturb='activation' is not one of 'weights', "),
        ({"method": "nope"}, ValueError, r"fg\+learned"),
        ({"popsize": 3}, TypeError, "no option 'popsize'.*population"),
        ({"population": 2.5}, TypeError, "population cannot be 2.5"),
        ({"population": 0}, ValueError, "population"),
        ({"seed": -1}, TypeError, "seed cannot be -1"),
        ({"probe": "es"}, TypeError, r"fwdgrad\.Antithetic\(\)"),
        ({"probe": fwdgrad.Antithetic(0)}, ValueError, r"use fwdgrad\.Dual"),
        ({"sigma": 0.1}, TypeError, "sigma is a setting of the probe"),
    ],
)
def test_a_wrong_option_is_named(options, kind, message):
    with pytest.raises(kind, match=message):
        fwdgrad.Estimator(small_network(), **options)


def test_common_slips_are_explained():
    model = small_network()
    estimator = fwdgrad.Estimator(model)
    with pytest.raises(TypeError, match=r"already computed.*lambda"):
        estimator.backward(loss_of(model)())
    with pytest.raises(TypeError, match="must return a tensor, but returned dict"):
        estimator.backward(dict)
    with pytest.raises(RuntimeError, match="not call backward"):
        estimator.backward(lambda: loss_of(model)().backward())
    with pytest.raises(RuntimeError, match=r"torch\.inference_mode"), torch.inference_mode():
        estimator.backward(loss_of(model))
    with pytest.raises(ValueError, match="perturb='weights'"):
        fwdgrad.Estimator(model, perturb="activations").backward(lambda: model[0].weight.sum())
    with pytest.raises(ValueError, match="weight has no shape yet"):
        fwdgrad.Estimator(nn.LazyLinear(3))
    model[2] = nn.Linear(5, 3).double()
    with pytest.raises(RuntimeError, match=r"2\.weight is new"):
        estimator.backward(loss_of(model))


def test_no_message_of_the_library_is_left_in_cpp():
    sources = list((Path(__file__).parents[2] / "lib").rglob("*.cpp"))
    assert sources
    for source in sources:
        for text in re.findall(r'"((?:[^"\\\n]|\\.)*)"', source.read_text()):
            reworded = re.sub(r"\b(aten|mkldnn)::|-> \(\)", "", in_python(text))
            assert not re.search(r"\w::\w|\bk[A-Z]|->|Guard\b", reworded), (source.name, text)
