"""The processes that `torchrun` starts to train one network. A lone process is a team of one."""

import atexit
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F

from ibunet import devices
from ibunet.errors import IbunetError
from ibunet.transforms.draws import Share

Result = TypeVar("Result")
_PATIENCE = timedelta(days=30)  # for the leader, who validates and labels scans alone


@dataclass(frozen=True)
class Team:
    """Every member must make the same calls in the same order. Only the leader, rank 0, writes.

    Attributes:
        control: A group on the hosts, for all but the network's own tensors.
    """

    rank: int = 0
    size: int = 1
    control: Any = None

    def share(self, batch_size: int) -> Share:
        """This member's patches."""
        if self.size > batch_size:
            raise IbunetError(
                f"{self.size} processes cannot share a batch of {batch_size}.",
                "Start fewer, raise batch_size with --plan, or train a fold on each card.",
            )
        start, stop = (batch_size * rank // self.size for rank in (self.rank, self.rank + 1))
        return Share(start, stop, batch_size)

    def synchronised(self, network: nn.Module) -> nn.Module:
        """The network, with its gradients averaged over the members."""
        if self.size == 1:
            return network
        # It takes the strides of an axis of size 1, which mean nothing, for another layout.
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        return nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)

    def gathered(self, own: Tensor, batch_size: int) -> Tensor:
        """From (levels, own patches, ...) to the whole batch.

        Its gradient is scaled, so that the members' average is that of one process.
        """
        if self.size == 1:
            return own
        start, stop, _ = self.share(batch_size)
        placed = F.pad(own, [*(0, 0) * (own.ndim - 2), start, batch_size - stop])
        whole = placed.detach().clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(whole)
        return whole + self.size * (placed - placed.detach())

    def most(self, value: float) -> float:
        """The largest of the members' values, by which all can decide alike."""
        if self.size == 1:
            return value
        shared = torch.tensor(value, dtype=torch.float64)
        distributed.all_reduce(shared, distributed.ReduceOp.MAX, self.control)
        return shared.item()

    def once(self, work: Callable[[], Result]) -> Result:
        """Let the leader work. All get its result, or its refusal."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except (IbunetError, OSError) as refusal:
                outcome[1] = refusal
        distributed.broadcast_object_list(outcome, 0, self.control)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    def agrees(self, value: object) -> bool:
        """Whether all have the leader's value."""
        return not self.most(self.once(lambda: value) != value)


ALONE = Team()


def join(device: str) -> tuple[Team, str]:
    """The team of this process, and the name of its device."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "LOCAL_RANK" not in os.environ:
        return ALONE, device
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if device not in ("cpu", "cuda"):
        found = f"Under torchrun each process takes a card of its own, not {device!r}."
        raise IbunetError(found, "Use auto, cuda or cpu, and choose cards by CUDA_VISIBLE_DEVICES.")
    own = devices.pick_device(f"cuda:{os.environ['LOCAL_RANK']}" if device == "cuda" else device)
    return _joined(own), str(own)


@cache
def _joined(device: torch.device) -> Team:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not distributed.is_initialized():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(distributed.destroy_process_group)
    control = distributed.new_group(backend="gloo", timeout=_PATIENCE)
    return Team(distributed.get_rank(), distributed.get_world_size(), control)
