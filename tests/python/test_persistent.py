"""Persistent ES from Python."""

import gc
import weakref

import pytest
import torch
from torch import nn

import fwdgrad
from support import through_file


class Recurrent(nn.Module):
    """Its state is nested, and holds its place in the data."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm = nn.LSTM(2, 3).double()
        self.data = torch.randn(3, 5, 1, 2, dtype=torch.float64)

    def start(self):
        zeros = torch.zeros(1, 1, 3, dtype=torch.float64)
        return {"memory": (zeros, zeros), "place": torch.zeros(1, dtype=torch.int64)}

    def forward(self, state):
        outputs, memory = self.lstm(self.data.index_select(0, state["place"])[0], state["memory"])
        return {"place": state["place"] + 1, "memory": memory}, outputs.sin().sum()

    def episode(self):
        state, total = self.start(), 0
        for _ in self.data:
            state, loss = self(state)
            total = total + loss
        return total

    def es(self, **options):
        options = {"population": 4, "sigma": 0.1, "start": self.start} | options
        return fwdgrad.PersistentES(self, windows=3, **options)


def sum_of_windows(es, unroll, count=3):
    return sum(es.backward(unroll).dense() for _ in range(count))


def test_noise_reuse_on_an_lstm_sums_to_es_on_the_whole_episode():
    model = Recurrent()
    whole = fwdgrad.Estimator(model, method="es", population=4, sigma=0.1).estimate(model.episode)
    assert torch.allclose(sum_of_windows(model.es(staggered=False), model), whole.dense(), 1e-10)


def test_a_window_in_numpy_is_looped_with_a_warning():
    x = torch.tensor([0.5, 2.0], dtype=torch.float64)

    def in_numpy(state):
        following = state.numpy() * x.numpy()
        return torch.from_numpy(following), float(following.sum())

    def es():
        return fwdgrad.PersistentES([x], windows=3, start=torch.ones_like(x), population=3)

    with pytest.warns(fwdgrad.FallbackWarning, match="one at a time"):
        looped = sum_of_windows(es(), in_numpy)
    assert torch.allclose(looped, sum_of_windows(es(), lambda s: (s * x, (s * x).sum())))


@pytest.mark.parametrize(("variant", "found"), [("persistent", True), ("truncated", False)])
def test_only_persistent_es_balances_the_influences(variant, found):
    theta = torch.tensor(0.5, dtype=torch.float64)
    a = (torch.eye(23) + torch.ones(22).diag(1)).double() / 2
    c = torch.tensor([1.0] * 10 + [-1.0] * 13).double()

    def window(state):
        state = a @ state + theta * c
        return state, (state[0] - 1) ** 2 / 2

    es = fwdgrad.PersistentES(
        [theta], windows=None, start=torch.ones_like(c), variant=variant, population=500, sigma=0.1
    )
    sgd = torch.optim.SGD([theta], lr=1e-4)
    for _ in range(3000):
        sgd.zero_grad()
        es.backward(window)
        sgd.step()
    assert (abs(theta + 1 / 6) < 0.01) == found


@pytest.mark.parametrize("pairs", [1, 4])
def test_persistent_es_resumes_bit_for_bit(pairs):
    model = Recurrent()
    first, second = (model.es(variant="persistent", population=pairs, seed=s) for s in (3, 0))
    sum_of_windows(first, model, 2)
    second.load_state_dict(through_file(first.state_dict()))
    assert torch.equal(sum_of_windows(first, model), sum_of_windows(second, model))
    with pytest.raises(ValueError, match=f"{pairs} pairs with persistent noise"):
        model.es().load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="the saved states are"):
        model.es(start=dict(reversed(model.start().items()))).load_state_dict(first.state_dict())


def test_ask_and_tell_keep_nested_states():
    es = Recurrent().es(staggered=False)
    states = es.states()
    assert states["memory"][1].shape == (8, 1, 1, 3)
    states["place"] += torch.arange(8)[:, None]
    es.tell(es.ask(), [0.0] * 8, states)
    assert es.states()["place"].flatten().tolist() == list(range(8))
    assert not es.restarts().any()
    es.restart([False] * 7 + [True])
    assert es.states()["place"].flatten().tolist() == [*range(6), 0, 0]


@pytest.mark.parametrize(
    ("unroll", "kind", "message"),
    [
        (lambda model, state: model(state)[1], TypeError, r"\(state, loss\)"),
        (lambda model, state: (state["memory"], model(state)[1]), ValueError, "keep the form"),
        (lambda model, state: (state | {"place": 1}, model(state)[1]), TypeError, "gave int"),
        (lambda model, state: {}["own"], KeyError, "own"),
    ],
)
def test_a_wrong_window_is_explained_and_uses_up_no_step(unroll, kind, message):
    model = Recurrent()
    es = model.es()
    with pytest.raises(kind, match=message):
        es.backward(lambda state: unroll(model, state))
    assert torch.equal(sum_of_windows(es, model), sum_of_windows(model.es(), model))


def test_a_module_that_holds_its_persistent_es_is_freed():
    model = Recurrent()
    model.held = model.es()
    model.held.backward(model)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
