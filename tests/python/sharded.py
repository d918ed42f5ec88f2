"""What each rank runs for test_programs.py. It fails by raising."""

import pytest
import torch
import torch.distributed as dist

import fwdgrad
from support import ES, FG, batch, flat, loss_of, small_network


def assert_same_on_all_ranks(tensor):
    first = tensor.clone()
    dist.broadcast(first, 0)
    assert torch.equal(first, tensor)


def main():
    dist.init_process_group("gloo")
    world = fwdgrad.torch_world()
    assert (world.rank, world.size) == (dist.get_rank(), 2)
    model = small_network()
    mlp = fwdgrad.Mlp([4, 5, 3]).double()
    for exchange in ("sums", "slopes"):
        sharding = fwdgrad.Sharding(world, exchange)
        for probe in (FG, ES):
            for module, loss in [
                (model, loss_of(model)),
                (mlp, mlp.cross_entropy(batch(), torch.arange(6) % 3)),
            ]:
                alone, shared = (
                    fwdgrad.Estimator(module, population=7, probe=probe, **options).estimate(loss)
                    for options in ({}, {"sharding": sharding})
                )
                torch.testing.assert_close(shared.dense(), alone.dense())
                assert_same_on_all_ranks(shared.dense())

    sharding = fwdgrad.Sharding(world)
    calls = []
    lean = fwdgrad.optim.LeanES(model, lr=0.01, population=20, sigma=1e-3, sharding=sharding)
    lean.step(lambda: (calls.append(1), loss_of(model)())[1])
    assert 20 <= len(calls) < 40  # One process would need 40.
    assert_same_on_all_ranks(flat(model.parameters()))

    estimator = fwdgrad.Estimator(model, population=4, sharding=sharding)
    with pytest.raises([fwdgrad.RankFailure, ZeroDivisionError][world.rank], match="by zero"):
        estimator.estimate(lambda: loss_of(model)() * (1 / (1 - world.rank)))
    assert_same_on_all_ranks(estimator.estimate(loss_of(model)).dense())

    with pytest.raises(RuntimeError, match="rank 1 differs"):
        fwdgrad.Estimator(model, seed=world.rank, sharding=sharding).estimate(loss_of(model))
    dist.destroy_process_group()
    print("This rank has finished.")


main()
