"""Ranks whose model is on the device."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


def run_ranks(backend, devices, store):
    path = os.pathsep.join([str(HERE.parent), *sys.path])
    environment = os.environ | {"PYTHONPATH": path}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    program = [sys.executable, HERE / "sharded_rank.py"]
    ranks = [
        subprocess.Popen(
            [*program, name, backend, store, str(rank), str(len(devices))], env=environment
        )
        for rank, name in enumerate(devices)
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0] * len(ranks)
    finally:
        for rank in ranks:
            rank.kill()


def test_a_group_that_cannot_send_from_the_cpu(device, tmp_path):
    if device.type == "cuda":
        # NCCL takes one rank for each GPU.
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        run_ranks("nccl", gpus[:2], tmp_path / "store")
    elif device.type == "simulated":
        run_ranks("device_only", ["simulated"] * 2, tmp_path / "store")
    else:
        pytest.skip("it needs a device other than the CPU")


def test_two_ranks_share_one_device_over_gloo(device, tmp_path):
    if device.type == "simulated":
        pytest.skip("the test above already runs two ranks on this device")
    run_ranks("gloo", [str(device)] * 2, tmp_path / "store")
