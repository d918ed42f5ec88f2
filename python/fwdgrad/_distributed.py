"""Sharding over torch.distributed."""

import torch
import torch.distributed as dist

from fwdgrad._native import Communicator


def _message_device(group: "dist.ProcessGroup | None") -> torch.device:
    """Returns the CPU if the group can send from there, and otherwise this rank's accelerator."""
    # The configuration reads like "cpu:gloo,cuda:nccl".
    types = [pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in types:
        return torch.device("cpu")
    bound: torch.device | None = getattr(group or dist.group.WORLD, "bound_device_id", None)
    return bound or torch.device(types[0], torch.get_device_module(types[0]).current_device())


class _TorchCommunicator(Communicator):
    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        super().__init__(dist.get_rank(group), dist.get_world_size(group))
        self._group = group
        self._device = _message_device(group)

    def all_gather(self, own: torch.Tensor) -> torch.Tensor:
        message = own.to(self._device)
        parts = [torch.empty_like(message) for _ in range(self.size)]
        dist.all_gather(parts, message, group=self._group)
        return torch.cat(parts).cpu()

    def copy_from_first(self, values: torch.Tensor) -> torch.Tensor:
        message = values.to(self._device)
        dist.broadcast(message, group_src=0, group=self._group)
        return message.cpu()

    def all_reduce(self, values: torch.Tensor) -> torch.Tensor:
        message = values.to(self._device)
        dist.all_reduce(message, group=self._group)
        return message.cpu()


def torch_world(group: "dist.ProcessGroup | None" = None) -> Communicator:
    """Returns the processes of a torch.distributed `group`, by default all, for `Sharding`.

        torch.distributed.init_process_group("gloo")
        sharding = fwdgrad.Sharding(fwdgrad.torch_world())

    Ranks exchange tensors on the CPU if the group has a backend for the CPU. In a group that has
    only NCCL, messages pass through the group's `device_id`, or else through the GPU that is
    current at this call, so call `torch.cuda.set_device` first.
    """
    if not dist.is_initialized():
        raise RuntimeError(
            "fwdgrad.torch_world: call torch.distributed.init_process_group('gloo') first, in a "
            "program that torchrun has started."
        )
    if dist.get_rank(group) < 0:
        raise ValueError("fwdgrad.torch_world: this process is not in the group.")
    return _TorchCommunicator(group)
