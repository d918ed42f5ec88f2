"""Exact convergence of forward gradients on quadratics, and a bound beyond them.

    c = theory.variance_constant(dimension=1000, population=10)
    theory.Spherical(variance=c).best()

docs/theory.md explains each result.
"""

from typing import Literal, TypeAlias

from fwdgrad._native import (
    Diagonal,
    FourthMoments,
    Optimum,
    PlBound,
    Spherical,
    fourth_moments,
    is_random,
    population_needed,
    uses_beta,
    variance_constant,
)

Method: TypeAlias = Literal[
    "backprop",
    "forward_gradient",
    "momentum",
    "bootstrapped_control",
    "bias_control",
    "synthetic_control",
    "synthetic",
    "biased",
]
"""The methods whose convergence `Spherical` knows."""

__all__ = [
    "Diagonal",
    "FourthMoments",
    "Method",
    "Optimum",
    "PlBound",
    "Spherical",
    "fourth_moments",
    "is_random",
    "population_needed",
    "uses_beta",
    "variance_constant",
]
