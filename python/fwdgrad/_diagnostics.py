"""How good an estimator is on your own model. Both functions USE BACKPROPAGATION to compare."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, overload

import torch

from fwdgrad import _native
from fwdgrad._closures import Loss, as_objective, uncompiled
from fwdgrad._estimator import Estimator
from fwdgrad._native import CheckReport, Diagnosis, Estimate
from fwdgrad._parameters import Parameters, tensors_of

_Method: TypeAlias = Callable[[], Estimate | torch.Tensor | Sequence[torch.Tensor]]


@overload
def diagnose(estimator: Estimator, loss: Loss, /, *, samples: int = ...) -> Diagnosis: ...
@overload
def diagnose(
    estimate: _Method, parameters: Parameters, loss: Loss, /, *, samples: int = ...
) -> Diagnosis: ...
def diagnose(
    method: Estimator | _Method, /, *arguments: Parameters | Loss, samples: int = 100
) -> Diagnosis:
    """Takes the gradient BY BACKPROPAGATION, and compares `samples` fresh estimates with it.

    `diagnose(estimator, loss)` leaves the estimator, the buffers and the global generator as they
    were, so a run is the same with and without it.

    `diagnose(estimate, parameters, loss)` is for a method that is no `Estimator`. `estimate()`
    must use fresh noise each time, and returns an `Estimate`, a tensor for each trainable
    parameter, or all of those as one vector. The loss must then draw no random numbers.
    """
    match method, arguments:
        case Estimator() as estimator, [loss] if callable(loss) or torch.is_tensor(loss):
            objective = as_objective(loss)  # type: ignore[arg-type]
            return estimator._call(_native.diagnose, estimator._native, objective, samples)
        case _, [parameters, loss] if callable(method):
            tensors, objective = tensors_of(parameters), as_objective(loss)  # type: ignore[arg-type]
            with uncompiled:
                return _native.diagnose_function(method, tensors, objective, samples)
    raise TypeError("fwdgrad.diagnose takes (estimator, loss) or (estimate, parameters, loss).")


def check(
    estimator: Estimator, loss: Loss, *, directions: int = 4, tolerance: float | None = None
) -> CheckReport:
    """Compares, for one parameter at a time, the estimator's slopes with those of BACKPROPAGATION.

    It costs about one estimate for each parameter, and a run is the same with and without it. By
    default the `tolerance` is 0.25 for ES, for 16 bits and under autocast, and otherwise 0.01 for
    float32 and 1e-7 for float64.
    """
    objective = as_objective(loss)
    return estimator._call(_native.check, estimator._native, objective, directions, tolerance)
