"""The devices that the tests of on_device/ take, and the comparison of one with the CPU."""

import contextlib
import ctypes
import types
from pathlib import Path

import torch

import fwdgrad

CPU = torch.device("cpu")


def simulation():
    """Loads tests/device/simulated_device.cpp."""
    build = Path(fwdgrad.__file__).parents[2]
    return ctypes.CDLL(str(build / "tests/device/libsimulated_device.so"))


def count_launches(action):
    """Returns how many operators reach the simulated device while `action` runs."""
    simulation().fwdgrad_take_launches()
    action()
    return simulation().fwdgrad_take_launches()


def add_simulated_device():
    """It must come before any backward pass."""
    simulation().fwdgrad_add_simulated_device()
    # PyTorch looks for a module like torch.cuda. The device draws from the CPU's generator.
    module = types.ModuleType("torch.simulated")
    module.is_available = module.is_initialized = lambda: True
    module.device_count = lambda: 1
    module.current_device = lambda: 0
    module.device = contextlib.nullcontext
    module._is_in_bad_fork = lambda: False
    module.manual_seed_all = lambda seed: None
    module.get_amp_supported_dtype = lambda: [torch.bfloat16]
    torch._register_device_module("simulated", module)
    # Accelerate calls this, which would fail because the device's allocator has no cache.
    torch.accelerator.empty_cache = lambda: None


def device_named(name):
    if name == "simulated":
        add_simulated_device()
    return torch.empty(0, device=name).device


def gap(actual, expected):
    """Relative to `expected`, so NaN if that is all zeros."""
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return float((actual - expected).norm() / expected.norm())


def assert_same_as_on_cpu(compute, device, tolerance=1e-7):
    """`compute` takes a device, and returns a tensor on that device.

    The default suits float64, in which ES divides rounding of 1e-16 by a sigma of 1e-5 or more.
    """
    actual = compute(device)
    assert actual.device == device
    assert gap(actual, compute(CPU)) < tolerance
