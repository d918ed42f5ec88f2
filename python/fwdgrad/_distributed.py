"""Sharding over torch.distributed."""

import torch
import torch.distributed as dist

from fwdgrad._native import Communicator


class _TorchCommunicator(Communicator):
    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        super().__init__(dist.get_rank(group), dist.get_world_size(group))
        self._group = group

    def all_gather(self, own: torch.Tensor) -> torch.Tensor:
        parts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(parts, own, group=self._group)
        return torch.cat(parts)

    def copy_from_first(self, values: torch.Tensor) -> torch.Tensor:
        dist.broadcast(values, group_src=0, group=self._group)
        return values

    def all_reduce(self, values: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(values, group=self._group)
        return values


def torch_world(group: "dist.ProcessGroup | None" = None) -> Communicator:
    """Returns the processes of a torch.distributed `group`, by default all, for `Sharding`.

        torch.distributed.init_process_group("gloo")
        sharding = fwdgrad.Sharding(fwdgrad.torch_world())

    Ranks exchange tensors on the CPU, so the group needs a backend for it. Beside NCCL, pass
    `torch.distributed.new_group(backend="gloo")`.
    """
    if not dist.is_initialized():
        raise RuntimeError(
            "fwdgrad.torch_world: call torch.distributed.init_process_group('gloo') first, in a "
            "program that torchrun has started."
        )
    if dist.get_rank(group) < 0:
        raise ValueError("fwdgrad.torch_world: this process is not in the group.")
    if "cpu:" not in dist.get_backend_config(group):
        raise ValueError(
            f"fwdgrad.torch_world: the group's backend, {dist.get_backend(group)}, cannot send CPU "
            "tensors. Pass torch.distributed.new_group(backend='gloo')."
        )
    return _TorchCommunicator(group)
