"""What needs a process of its own: torchrun, the documented examples, and importing."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fwdgrad

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def python(*arguments, folder=None):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MPLBACKEND": "agg"}
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, cwd=folder, env=environment, timeout=600
    )


def test_torchrun_shares_a_population_over_gloo():
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    run = python(
        "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, HERE / "sharded.py"
    )
    assert run.stdout.count("This rank has finished.") == 2, run.stderr


def test_torch_world_says_what_must_come_first():
    with pytest.raises(RuntimeError, match="init_process_group"):
        fwdgrad.torch_world()


def test_the_readmes_example_halves_its_loss(tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    run = python("-c", example, folder=tmp_path)
    assert run.returncode == 0, run.stderr
    assert "FallbackWarning" not in run.stderr
    losses = [float(line.split()[-1]) for line in run.stdout.splitlines()]
    assert losses[-1] < losses[0] / 2


def test_the_variance_example_draws_its_plot(tmp_path):
    run = python(ROOT / "examples/variance.py", folder=tmp_path)
    assert run.returncode == 0, run.stderr
    assert (tmp_path / "variance.png").read_bytes().startswith(b"\x89PNG")


def test_the_control_example_learns_to_swim(tmp_path):
    run = python(ROOT / "examples/control.py", "--steps=100000", "--workers=2", folder=tmp_path)
    assert run.returncode == 0, run.stderr
    # A policy that does nothing has a return of about 0.
    assert float(run.stdout.split()[-1]) > 100
    assert (tmp_path / "control.png").read_bytes().startswith(b"\x89PNG")


def test_another_pytorch_gives_one_clear_error():
    run = python("-c", "import torch; torch.__version__ = '2.99.0+cpu'; import fwdgrad")
    assert run.returncode == 1
    assert re.match(
        r"ImportError: fwdgrad was built for PyTorch 2\.\d+.*but this is PyTorch 2\.99\.0.*pip",
        run.stderr.splitlines()[-1],
    )
