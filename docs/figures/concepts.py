"""Draws concepts.png: how slopes along random directions add up to a gradient."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

gradient = np.array([1.0, 0.5])
directions = np.random.default_rng(0).standard_normal((200, 2))
terms = (directions @ gradient)[:, None] * directions

figure = Figure(figsize=(10, 3.4), layout="constrained")
for axes, population in zip(figure.subplots(1, 3), (2, 10, 200), strict=True):
    for vectors, label, color, width in (
        (terms[:population], "A direction times its slope", "0.75", 0.005),
        (gradient[None], "The gradient", "black", 0.014),
        (
            terms[:population].mean(0)[None],
            "The estimate: the mean of the grey arrows",
            "tab:orange",
            0.014,
        ),
    ):
        origins = np.zeros_like(vectors.T)
        style = {"color": color, "width": width, "label": label}
        axes.quiver(*origins, *vectors.T, angles="xy", scale_units="xy", scale=1, **style)
    axes.set(title=f"{population} directions", xlim=(-0.6, 2.2), ylim=(-0.8, 1.5), aspect="equal")
    axes.set(xticks=[], yticks=[])
figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=100)
