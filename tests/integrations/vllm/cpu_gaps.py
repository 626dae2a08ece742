"""Supplies what vLLM has on a GPU and lacks on a CPU. None of it is particular to our plugin."""

import torch
import torch.distributed as dist
from triton.language.extra import libdevice
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


def all_gatherv(group, tensors, dim, sizes):
    gathered = [None] * group.world_size
    dist.all_gather_object(gathered, tensors, group=group.cpu_group)
    return [torch.cat(parts, dim) for parts in zip(*gathered, strict=True)]


def reduce_scatterv(group, tensor, dim, sizes):
    return group.all_reduce(tensor).split(sizes, dim)[group.rank_in_group]


def fill():
    CpuCommunicator.all_gatherv = all_gatherv
    CpuCommunicator.reduce_scatterv = reduce_scatterv
    libdevice.isnan = lambda values: values != values  # Triton's interpreter has no libdevice.
