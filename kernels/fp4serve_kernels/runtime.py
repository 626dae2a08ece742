"""Other fp4serve packages may import only the public API and this module.

It is not for users, and it may change in any release.
"""

# Every import is an export.
# ruff: noqa: F401
# mypy: implicit-reexport

from fp4serve_kernels._dispatch.available import available_kernels, retest_kernels
from fp4serve_kernels._dispatch.resident import prepare_and_tune, prepare_weights
from fp4serve_kernels._dispatch.selector import autotune_report, run_gemms, select_kernel
from fp4serve_kernels._moe.call import PADDING, MoECall, check_ids, check_moe_call, check_slots
from fp4serve_kernels._moe.cpu import apply_activation
from fp4serve_kernels._moe.in_place import InPlaceBatch, InPlaceReport, run_in_place
from fp4serve_kernels._moe.layer import (
    LayerSource,
    activations_on,
    as_input_scales,
    check_activation,
    check_input_scales,
    check_layer,
    check_spread,
    combine_input_scales,
    prepare_layer,
)
from fp4serve_kernels._moe.run import moe_slot_bytes, run_moe_in_slices
from fp4serve_kernels._native.abi import (
    DTYPES,
    GRAPH,
    LAUNCHED,
    MAX_EXPRESS_CALLERS,
    ORDER,
    REPORT,
    SOURCE,
    BatchEvents,
    Express,
    Found,
    Progress,
)
from fp4serve_kernels._native.build import build_library, cache_folder, library_paths
from fp4serve_kernels._native.caller import CallerKernels, CallFields, SlotAddresses, StreamState
from fp4serve_kernels._native.driver import DeviceMemory, pin, unpin
from fp4serve_kernels._native.library import EventTimer, RawStream, new_event
from fp4serve_kernels._native.toolkit import find_nvcc
from fp4serve_kernels._nvfp4.formats import BLOCK, NAN_SCALE, count_clipped, decode_nvfp4
from fp4serve_kernels._nvfp4.tensor import (
    MAX_EXTENT,
    MAX_GROUPS,
    as_number_scale,
    check_block_scales,
    check_global_scales,
    describe,
    refuse_any,
)
from fp4serve_kernels._operands.problem import (
    PACKED,
    Problem,
    TensorDesc,
    check_activations,
    check_expert,
    check_group_count,
    check_group_sizes,
    result_dtype,
)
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
from fp4serve_kernels._torch_ops import register_op
from fp4serve_kernels._utils.devices import (
    B200,
    HOPPER,
    device_name,
    gpu_of,
    has_fp4_tensor_cores,
    resolve_device,
)
from fp4serve_kernels._utils.dynamo import disable_dynamo
from fp4serve_kernels._utils.memory import HOST_MEMORY, dense_copy, host_copy, is_dense, placed
