"""An estimator's keywords, and the methods that have names."""

from typing import Any, Literal, TypeAlias, TypedDict, Unpack, cast

from fwdgrad import _native
from fwdgrad._parameters import Parameters, tensors_of

Distribution: TypeAlias = Literal["gaussian", "rademacher", "sphere", "orthogonal"]
"""What directions are drawn from."""
Perturb: TypeAlias = Literal["weights", "activations", "range", "transpose"]
"""What the directions perturb."""
Backend: TypeAlias = Literal["auto", "fused", "torch", "simulated"]
"""What computes the slopes. All but the last are forward-only."""
Probe: TypeAlias = _native.Dual | _native.Antithetic | _native.OneSided | _native.Plain
"""How a slope is measured."""
Rule: TypeAlias = (
    _native.MeanOfSlopes
    | _native.CentredRanks
    | _native.Projection
    | _native.GaussNewton
    | _native.CoefficientRule
)
"""The ways to weigh the directions."""
Credit: TypeAlias = _native.ExampleCredit | _native.CausalCredit | _native.OwnCredit
"""Which slopes weigh the noise on an example's or a token's activations."""
GuessUse: TypeAlias = (
    _native.ControlVariate | _native.GuessAlone | _native.AlongGuess | _native.BestStepAlongGuess
)
"""What an estimator does with its guess."""


class MethodSettings(TypedDict, total=False):
    """What a method's name leaves open. A method ignores those that it has no use for."""

    population: int
    seed: int
    sigma: float | None
    distribution: Distribution
    rank: int
    damping: float
    guess_beta: float


class EstimatorOptions(MethodSettings, total=False):
    """The keywords of `Estimator`, whose docstring explains them."""

    method: str
    probe: Probe | None
    backend: Backend
    reduced_draw: bool
    batched: bool
    chunk_size: int
    guess: _native.Guess | None
    guess_use: GuessUse
    problem_dims: int
    memory_budget: int
    rule: Rule
    perturb: Perturb
    split_batch: bool
    guide: _native.Guide | None
    noise: _native.Noise | None
    accept_noisy_loss: bool
    credit: Credit
    whitening: float
    normalise: bool
    sharding: _native.Sharding


# Each setting that only a named method takes, with the option that it goes into.
_SETTING_OF_OPTION = {"sigma": "probe", "damping": "rule", "guess_beta": "guess"}


def method_options(
    name: str, model: Parameters, **settings: Unpack[MethodSettings]
) -> EstimatorOptions:
    """Returns the options of the method `name` for `model`, with a new guess if it has one.

    Change any, and pass them on as `Estimator(model, **options)`. `NAMED_METHODS` lists the names.
    """
    native = _native.method_options(name, tensors_of(model), _native.MethodSettings(**settings))
    return cast(EstimatorOptions, native._asdict())


def guess_beta(name: str, model: Parameters, **settings: Unpack[MethodSettings]) -> float:
    """Returns the step size that `method_options` gives the method's guess, or 0 if it has none."""
    return _native.guess_beta(name, tensors_of(model), _native.MethodSettings(**settings))


def with_es_probe(options: EstimatorOptions) -> EstimatorOptions:
    """Makes antithetic ES the default method, so that the keyword `sigma` applies."""
    return options if "probe" in options else {"method": "es", **options}


def native_options(model: Parameters, options: EstimatorOptions) -> _native.EstimatorOptions:
    """Checks the keywords' names and types, and lets them replace any named method's choices."""
    given: dict[str, Any] = dict(options)
    method = given.pop("method", None)
    for setting, option in _SETTING_OF_OPTION.items():
        if setting in given and (method is None or option in given):
            raise TypeError(
                f"fwdgrad: {setting} is a setting of the {option} that method= chooses. Name a "
                f"method and no {option}, or set it in a {option} of your own."
            )
    if method is None:
        return _native.EstimatorOptions(**given)
    if not isinstance(method, str):
        raise TypeError(f"fwdgrad: method must be a name, such as 'es', but is {method!r}.")
    settings = {name: given[name] for name in MethodSettings.__annotations__ if name in given}
    own = {name: value for name, value in given.items() if name not in _SETTING_OF_OPTION}
    return _native.EstimatorOptions(**{**method_options(method, model, **settings), **own})
