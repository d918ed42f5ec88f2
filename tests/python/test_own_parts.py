"""A noise, rule or guess may be a Python class."""

import gc

import pytest
import torch

import fwdgrad
from support import ES, backprop, loss_of, small_network, through_file


class Doubled(fwdgrad.Noise):
    def draw(self, context):
        return fwdgrad.transformed(
            fwdgrad.draw_standard(context),
            lambda members: [2 * member for member in members],
            rescale=lambda sums: [each / 4 for each in sums],
        )

    def traits(self):
        return fwdgrad.NoiseTraits(unbiased=True)

    def variance(self, directions, gradient):
        return float(directions.dimension * gradient.square().sum())


class Axes(fwdgrad.Directions):
    def draw(self, first, count):
        rows = torch.eye(self.dimension, dtype=torch.float64)[first : first + count]
        return self.layout.split(rows * self.dimension**0.5)


class EveryAxis(fwdgrad.Noise):
    def draw(self, context):
        return Axes(context.layout, context.population)


class Growing(fwdgrad.LearningNoise):
    scale = None

    def draw(self, context):
        scale = 1 if self.scale is None else self.scale
        return fwdgrad.transformed(fwdgrad.draw_standard(context), lambda e: [scale * x for x in e])

    def update(self, feedback):
        self.scale = 1 + feedback.readings.slopes.abs().mean()

    def state(self):
        return [self.scale]

    def set_state(self, state):
        (self.scale,) = state


class Mean(fwdgrad.CoefficientRule):
    def coefficients(self, readings):
        return readings.slopes_of(readings.losses) / readings.directions.population


class Average(fwdgrad.Guess):
    def __init__(self):
        super().__init__()
        self.kept = {"average": None}

    def predict(self, context):
        average = self.kept["average"]
        return torch.zeros_like(context.position) if average is None else average

    def update(self, feedback):
        self.kept = {"average": feedback.guess.lerp(feedback.plain, 0.25)}

    def state_dict(self):
        return self.kept

    def load_state_dict(self, state):
        self.kept = state


class StoredAverage(fwdgrad.StoredGuess):
    def __init__(self):
        super().__init__("StoredAverage", tensors=1, beta=0.25)

    def predict(self, context):
        return self.state(0, context.position)

    def update(self, feedback):
        self.set_state(0, feedback.guess.lerp(feedback.plain, self.beta))


def third_estimate(**options):
    model = small_network()
    estimator = fwdgrad.Estimator(model, population=4, **options)
    return [estimator.estimate(loss_of(model)) for _ in range(3)][-1].dense()


def test_own_parts_give_what_their_built_in_twins_do():
    torch.testing.assert_close(third_estimate(noise=Doubled()), third_estimate())
    torch.testing.assert_close(third_estimate(probe=ES, rule=Mean()), third_estimate(probe=ES))
    expected = third_estimate(guess=fwdgrad.BootstrappedGuess(0.25))
    assert torch.equal(third_estimate(guess=Average()), expected)
    assert torch.equal(third_estimate(guess=StoredAverage()), expected)


def test_directions_along_every_axis_give_the_gradient():
    model = small_network()
    estimator = fwdgrad.Estimator(model, population=43, chunk_size=10, noise=EveryAxis())
    gc.collect()  # Only the estimator holds the noise.
    torch.testing.assert_close(
        estimator.estimate(loss_of(model)).dense(), backprop(model, loss_of(model))
    )
    assert isinstance(estimator.options["noise"], EveryAxis)


def test_traits_and_variance_are_read():
    assert fwdgrad.is_unbiased(noise=Doubled())
    assert not fwdgrad.is_unbiased(noise=EveryAxis())
    model = small_network()
    diagnosis = fwdgrad.diagnose(fwdgrad.Estimator(model, noise=Doubled()), loss_of(model))
    assert diagnosis.predicted_variance == pytest.approx(43)


@pytest.mark.parametrize(
    ("option", "part"), [("noise", Growing), ("guess", Average), ("guess", StoredAverage)]
)
def test_a_part_that_learns_resumes_bit_for_bit(option, part):
    model = small_network()
    first, resumed = (fwdgrad.Estimator(model, population=4, **{option: part()}) for _ in range(2))
    resumed.load_state_dict(through_file(first.state_dict()))
    for _ in range(2):
        first.estimate(loss_of(model))
    resumed.load_state_dict(through_file(first.state_dict()))
    assert torch.equal(resumed.estimate(loss_of(model)).dense(), third_estimate(**{option: part()}))


def test_a_guess_may_evaluate_the_loss_but_not_keep_it():
    contexts = []

    def source(context):
        contexts.append(context)
        return fwdgrad.true_gradient_oracle(context)

    model = small_network()
    estimator = fwdgrad.Estimator(model, guess=fwdgrad.SyntheticGuess(source))
    torch.testing.assert_close(
        estimator.estimate(loss_of(model)).dense(), backprop(model, loss_of(model))
    )
    with pytest.raises(RuntimeError, match="only until predict returns"):
        contexts[0].loss_at(contexts[0].position)


def test_a_faulty_part_is_named():
    class Empty(fwdgrad.Noise):
        pass

    class Forgetful(fwdgrad.Guess):
        def predict(self, context):
            pass

    class Raising(fwdgrad.CoefficientRule):
        def coefficients(self, readings):
            raise ZeroDivisionError

    with pytest.raises(NotImplementedError, match="Empty must define draw"):
        third_estimate(noise=Empty())
    with pytest.raises(TypeError, match=r"Forgetful\.predict must return a tensor"):
        third_estimate(guess=Forgetful())
    with pytest.raises(NotImplementedError, match="Forgetful must define state_dict"):
        fwdgrad.Estimator(small_network(), guess=Forgetful()).state_dict()
    with pytest.raises(ZeroDivisionError):
        third_estimate(rule=Raising())
