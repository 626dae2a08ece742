"""This module exports what the client, server and benchmarks need beyond the public API.

It is the only other module of this package that they may import. It is not for users, and it may
change in any release.
"""

from fp4serve_kernels._dispatch.available import available_kernels, retest_kernels
from fp4serve_kernels._dispatch.resident import prepare_and_tune, prepare_weights
from fp4serve_kernels._dispatch.selector import autotune_report, run_gemms, select_kernel
from fp4serve_kernels._moe.activation import check_activation
from fp4serve_kernels._moe.call import PADDING, MoECall, check_ids, check_slots
from fp4serve_kernels._moe.layer import (
    LayerSource,
    as_input_scales,
    check_input_scales,
    check_layer,
    check_spread,
)
from fp4serve_kernels._moe.prepared import prepare_layer
from fp4serve_kernels._moe.run import moe_slot_bytes, run_moe, run_moe_in_slices
from fp4serve_kernels._native.abi import BatchEvents, Progress
from fp4serve_kernels._native.build import build_library, library_paths
from fp4serve_kernels._native.library import CudaRuntime, EventTimer, new_event
from fp4serve_kernels._native.toolkit import find_nvcc
from fp4serve_kernels._nvfp4.checks import (
    MAX_EXTENT,
    MAX_GROUPS,
    check_block_scales,
    check_global_scales,
    describe,
    refuse_any,
)
from fp4serve_kernels._nvfp4.formats import BLOCK, NAN_SCALE, decode_nvfp4
from fp4serve_kernels._nvfp4.tensor import as_number_scale
from fp4serve_kernels._operands.arguments import (
    PACKED,
    TensorDesc,
    check_activations,
    check_expert,
    check_group_count,
    check_group_sizes,
    check_rows,
    desc_of,
    result_dtype,
)
from fp4serve_kernels._operands.problem import Problem
from fp4serve_kernels._operands.sample import (
    Reference,
    WrongResultError,
    check_roughly,
    random_nvfp4,
)
from fp4serve_kernels._operands.weights import (
    Layout,
    WeightSet,
    WeightSpec,
    check_weight_shape,
    check_weights,
    storage_bytes,
)
from fp4serve_kernels._utils.devices import B200, HOPPER, device_name, gpu_of, resolve_device
from fp4serve_kernels._utils.dynamo import disable_dynamo
from fp4serve_kernels._utils.memory import dense_copy, is_dense

__all__ = [
    "B200",
    "BLOCK",
    "HOPPER",
    "MAX_EXTENT",
    "MAX_GROUPS",
    "NAN_SCALE",
    "PACKED",
    "PADDING",
    "BatchEvents",
    "CudaRuntime",
    "EventTimer",
    "LayerSource",
    "Layout",
    "MoECall",
    "Problem",
    "Progress",
    "Reference",
    "TensorDesc",
    "WeightSet",
    "WeightSpec",
    "WrongResultError",
    "as_input_scales",
    "as_number_scale",
    "autotune_report",
    "available_kernels",
    "build_library",
    "check_activation",
    "check_activations",
    "check_block_scales",
    "check_expert",
    "check_global_scales",
    "check_group_count",
    "check_group_sizes",
    "check_ids",
    "check_input_scales",
    "check_layer",
    "check_roughly",
    "check_rows",
    "check_slots",
    "check_spread",
    "check_weight_shape",
    "check_weights",
    "decode_nvfp4",
    "dense_copy",
    "desc_of",
    "describe",
    "device_name",
    "disable_dynamo",
    "find_nvcc",
    "gpu_of",
    "is_dense",
    "library_paths",
    "moe_slot_bytes",
    "new_event",
    "prepare_and_tune",
    "prepare_layer",
    "prepare_weights",
    "random_nvfp4",
    "refuse_any",
    "resolve_device",
    "result_dtype",
    "retest_kernels",
    "run_gemms",
    "run_moe",
    "run_moe_in_slices",
    "select_kernel",
    "storage_bytes",
]
