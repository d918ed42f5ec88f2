"""Writes the TorchScript files that script_test.cpp loads, beside this file."""

import io
import zipfile
from pathlib import Path

import torch


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv2d(1, 2, 3)
        self.norm = torch.nn.BatchNorm2d(2)
        self.recurrent = torch.nn.GRU(4, 3, batch_first=True)
        self.head = torch.nn.Linear(3, 3)

    def forward(self, images):
        features = self.norm(self.convolution(images)).flatten(2)
        states, _ = self.recurrent(features)
        hidden = states[:, -1]
        return self.head(torch.tanh(hidden) * torch.sigmoid(hidden) + hidden)


def save(module, name):
    """Leaves out the debugging records, which hold the paths of the sources."""
    whole = io.BytesIO()
    torch.jit.save(module, whole)
    path = Path(__file__).with_name(name)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as target:
        for entry in source.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                target.writestr(entry, source.read(entry))


torch.manual_seed(0)
save(torch.jit.script(Network().double()), "scripted.pt")
save(torch.jit.trace(Network().double(), torch.randn(5, 1, 4, 4).double()), "traced.pt")
