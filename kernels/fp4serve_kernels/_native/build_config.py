"""The sources and flags of each native library."""

from typing import NamedTuple

FLAGS = (
    "-std=c++17 -O3 -I. --threads 0 -Xcompiler -fPIC,-fvisibility=hidden "
    "-Xptxas --warn-on-spills,--warning-as-error"
)

_SM90_INSTANCES = 10  # This must equal kInstances in csrc/sm90/instances.h.

HOPPER = "-gencode arch=compute_90a,code=sm_90a"
BLACKWELL = "-gencode arch=compute_100a,code=sm_100a"
_EVERY_GPU = (
    f"{HOPPER} {BLACKWELL} "
    "-gencode arch=compute_80,code=sm_80 -gencode arch=compute_80,code=compute_80"
)
_SM90 = f"{HOPPER} -DFP4_INSTANCE="
_CUTLASS = f"{BLACKWELL} -I$cutlass --expt-relaxed-constexpr -DNDEBUG"
_CUTLASS_KERNELS = [(tile, out) for tile in (128, 256) for out in ("kFloat16", "kBFloat16")]


class TranslationUnit(NamedTuple):
    source: str
    flags: str = HOPPER  # Any one target will do for a file with no device code.


class Library(NamedTuple):
    name: str
    units: tuple[TranslationUnit, ...]  # The slowest to compile come first.
    cutlass: str | None = None  # It needs this version of the `nvidia-cutlass` wheel.


MAIN = Library(
    "fp4serve",
    (
        *(TranslationUnit("sm90/instance.cu", f"{_SM90}{i}") for i in range(_SM90_INSTANCES)),
        TranslationUnit("sm80/gemm_blocked.cu", _EVERY_GPU),
        TranslationUnit("sm80/gemm_fragments.cu", HOPPER),
        TranslationUnit("moe/moe.cu", _EVERY_GPU),
        TranslationUnit("moe/in_place.cu", _EVERY_GPU),
        TranslationUnit("sm100/gemm.cu", BLACKWELL),
        TranslationUnit("sm100/swizzle_scales.cu", BLACKWELL),
        TranslationUnit("sm90/repack_weights.cu", HOPPER),
        TranslationUnit("common/dequantize.cu", _EVERY_GPU),
        TranslationUnit("common/copy_via_params.cu", _EVERY_GPU),
        TranslationUnit("host/gemm.cu"),
        TranslationUnit("host/runtime.cu"),
        TranslationUnit("host/express.cu"),
        TranslationUnit("host/weights.cu"),
        TranslationUnit("host/registry.cu"),
    ),
)

CUTLASS = Library(
    "fp4serve-cutlass",
    (
        *(
            TranslationUnit(
                "cutlass/grouped_gemm.cu", f"{_CUTLASS} -DFP4_TILE={tile} -DFP4_OUT_TYPE={out}"
            )
            for tile, out in [*_CUTLASS_KERNELS, (128, "kFloat32")]
        ),
        TranslationUnit("cutlass/backend.cu", _CUTLASS),
        TranslationUnit("sm100/swizzle_scales.cu", BLACKWELL),
        TranslationUnit("common/dequantize.cu", BLACKWELL),
        TranslationUnit("common/copy_via_params.cu", BLACKWELL),
        TranslationUnit("host/gemm.cu"),
    ),
    cutlass="4.2.0.0",
)

ALL = (MAIN, CUTLASS)
