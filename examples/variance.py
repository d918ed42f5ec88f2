"""Draws the variance of three estimators against their population, to variance.png."""

import matplotlib.pyplot as plt
import torch

import fwdgrad

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(20, 30), torch.nn.Tanh(), torch.nn.Linear(30, 5))
inputs, labels = torch.randn(16, 20), torch.randint(5, (16,))
loss = fwdgrad.Objective.cross_entropy(lambda: model(inputs), labels)
populations = [1, 4, 16, 64]

for method, marker in [("fg", "o"), ("es", "x"), ("fg-activation", "s")]:
    # diagnose compares the estimates with the gradient, which it takes by backpropagation.
    found = [
        fwdgrad.diagnose(fwdgrad.Estimator(model, method=method, population=population), loss)
        for population in populations
    ]
    variances = [each.variance.value for each in found]
    errors = [each.variance.standard_error for each in found]
    plt.errorbar(populations, variances, errors, fmt=marker, label=method)

dimension = sum(parameter.numel() for parameter in model.parameters())
theory = [fwdgrad.theory.variance_constant(dimension=dimension, population=s) for s in populations]
plt.loglog(populations, theory, "k--", linewidth=1, label="theory for fg")
plt.xlabel("Population")
plt.ylabel("Variance over the gradient's squared length")
plt.legend()
plt.savefig("variance.png")
print("Wrote variance.png")
