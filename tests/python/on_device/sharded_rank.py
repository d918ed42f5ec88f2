"""What each rank runs for test_sharding.py. It fails by raising."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

import fwdgrad
from devices import CPU, device_named, gap
from support import ES, FG, batch, flat, small_network


class DeviceOnlyGroup(dist.ProcessGroup):
    """Stands in for NCCL on the simulated device: it refuses CPU tensors, and sends by Gloo."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def through_cpu(self, tensors, exchange):
        assert not any(tensor.is_cpu for tensor in tensors), "This group cannot send CPU tensors."
        copies = [tensor.cpu() for tensor in tensors]
        exchange(copies).wait()
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.copy_(copy)
        done = torch.futures.Future()
        done.set_result(None)
        return _create_work_from_future(done)

    def allgather(self, parts, own, options):
        return self.through_cpu(
            [*parts[0], *own], lambda copies: self.gloo.allgather([copies[:-1]], copies[-1:])
        )

    def allreduce(self, tensors, options):
        return self.through_cpu(tensors, lambda copies: self.gloo.allreduce(copies, options))

    def broadcast(self, tensors, options):
        return self.through_cpu(tensors, lambda copies: self.gloo.broadcast(copies, options))


def problem_on(device):
    model, inputs = small_network().to(device), batch().to(device)
    return model, lambda: model(inputs).square().mean()


def estimate(device, **options):
    model, loss = problem_on(device)
    return fwdgrad.Estimator(model, population=7, **options).estimate(loss).dense()


def lean_move(device, **options):
    model, loss = problem_on(device)
    start = flat(model.parameters())
    fwdgrad.optim.LeanES(model, 0.01, population=5, rank=1, **options).step(loss)
    return flat(model.parameters()) - start


def main(device_name, backend, store, rank, size):
    device = device_named(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if backend == "device_only":
        dist.Backend.register_backend(backend, DeviceOnlyGroup, devices=[device.type])
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
    assert ("cpu" in dist.get_backend_config()) == (backend == "gloo")
    world = fwdgrad.torch_world()

    # A step of a single rank may send nothing, so the transport is also called directly.
    own = torch.tensor([rank + 1], dtype=torch.uint8)
    assert torch.equal(world.all_gather(own), torch.arange(1, size + 1, dtype=torch.uint8))
    assert torch.equal(world.all_reduce(own.double()), torch.arange(size + 1.0).sum(0, True))
    assert torch.equal(world.copy_from_first(own), torch.ones_like(own))

    def assert_shared(compute, exchange, **options):
        shared = compute(device, sharding=fwdgrad.Sharding(world, exchange), **options)
        assert shared.device == device
        assert gap(shared, compute(CPU, **options)) < 1e-7
        assert torch.equal(world.copy_from_first(shared.cpu().clone()), shared.cpu())

    for exchange in ("sums", "slopes"):
        for probe in (FG, ES):
            assert_shared(estimate, exchange, probe=probe)
    assert_shared(lean_move, "slopes")

    if size == 2:
        model, loss = problem_on(device)
        estimator = fwdgrad.Estimator(model, population=4, sharding=fwdgrad.Sharding(world))
        with pytest.raises([fwdgrad.RankFailure, ZeroDivisionError][rank], match="by zero"):
            estimator.estimate(lambda: loss() * (1 / (1 - rank)))
    dist.destroy_process_group()


main(*sys.argv[1:4], *map(int, sys.argv[4:]))
