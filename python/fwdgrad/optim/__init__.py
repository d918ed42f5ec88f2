"""Optimisers. All but `LookAheadTuner` are `torch.optim.Optimizer`s.

`SGD`, `Momentum` and `Adam` step along the `.grad` that an `Estimator` fills, as any of PyTorch's
can. The others take a closure that only returns the loss, and measure it themselves.
"""

from fwdgrad._native import Evaluations, LookAheadStep
from fwdgrad.optim._estimating import BFG, EstimatingSGD, LeanES
from fwdgrad.optim._gradient import SGD, Adam, Momentum, step_with_learning_rates
from fwdgrad.optim._joint import (
    AcceleratedJointDescent,
    ClosureOptimizer,
    GLDFast,
    GLDSearch,
    GradientFeed,
    JointDescent,
)
from fwdgrad.optim._look_ahead import LookAheadTuner
from fwdgrad.optim._snes import SNES

__all__ = [
    "BFG",
    "SGD",
    "SNES",
    "AcceleratedJointDescent",
    "Adam",
    "ClosureOptimizer",
    "EstimatingSGD",
    "Evaluations",
    "GLDFast",
    "GLDSearch",
    "GradientFeed",
    "JointDescent",
    "LeanES",
    "LookAheadStep",
    "LookAheadTuner",
    "Momentum",
    "step_with_learning_rates",
]
