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


def load_compiled_function(*args, load=torch.compiler.load_compiled_function, **kwargs):
    """vLLM drops cached code that lacks this method, which only its own compiler provides."""
    loaded = load(*args, **kwargs)
    loaded._artifacts.compiled_fn.finalize_loading = lambda config: None
    return loaded


def fill():
    torch.compiler.load_compiled_function = load_compiled_function
    CpuCommunicator.all_gatherv = all_gatherv
    CpuCommunicator.reduce_scatterv = reduce_scatterv
    libdevice.isnan = lambda values: values != values  # Triton's interpreter has no libdevice.
