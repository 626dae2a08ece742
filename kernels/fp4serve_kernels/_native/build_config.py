"""What each native library is compiled from."""

from typing import NamedTuple

FLAGS = (
    "-std=c++17 -O3 -I. --threads 0 -Xcompiler -fPIC,-fvisibility=hidden "
    "-Xptxas --warn-on-spills,--warning-as-error"
)

HOPPER = "-gencode arch=compute_90a,code=sm_90a"
BLACKWELL = "-gencode arch=compute_100a,code=sm_100a"
_EVERY_GPU = (
    f"{HOPPER} {BLACKWELL} "
    "-gencode arch=compute_80,code=sm_80 -gencode arch=compute_80,code=compute_80"
)
_WITH_CUTLASS = f"{BLACKWELL} -I$cutlass --expt-relaxed-constexpr -DNDEBUG"
_SM90_INSTANCES = 10  # kInstances in csrc/sm90/instances.h


class TranslationUnit(NamedTuple):
    source: str
    flags: str = HOPPER  # any one target will do for a file with no device code


class Library(NamedTuple):
    name: str
    units: tuple[TranslationUnit, ...]  # the slowest first
    cutlass: str | None = None  # the version of the `nvidia-cutlass` wheel that it needs


MAIN = Library(
    "fp4serve",
    (
        *(
            TranslationUnit("sm90/instance.cu", f"{HOPPER} -DFP4_INSTANCE={i}")
            for i in range(_SM90_INSTANCES)
        ),
        TranslationUnit("kernels/portable_blocked.cu", _EVERY_GPU),
        TranslationUnit("kernels/portable_fragments.cu", HOPPER),
        TranslationUnit("moe/moe.cu", _EVERY_GPU),
        TranslationUnit("kernels/sm100.cu", BLACKWELL),
        TranslationUnit("kernels/arrange.cu", BLACKWELL),
        TranslationUnit("kernels/pack.cu", HOPPER),
        TranslationUnit("kernels/unpack.cu", _EVERY_GPU),
        TranslationUnit("kernels/carry.cu", _EVERY_GPU),
        TranslationUnit("host/gemm.cu"),
        TranslationUnit("host/lane.cu"),
        TranslationUnit("host/resident.cu"),
        TranslationUnit("host/variants.cu"),
    ),
)

_CUTLASS_KERNELS = [(tile, out) for tile in (128, 256) for out in ("kFloat16", "kBFloat16")]

CUTLASS = Library(
    "fp4serve-cutlass",
    (
        *(
            TranslationUnit(
                "nvidia/grouped.cu", f"{_WITH_CUTLASS} -DFP4_TILE={tile} -DFP4_OUT_TYPE={out}"
            )
            for tile, out in [*_CUTLASS_KERNELS, (128, "kFloat32")]
        ),
        TranslationUnit("nvidia/backend.cu", _WITH_CUTLASS),
        TranslationUnit("kernels/arrange.cu", BLACKWELL),
        TranslationUnit("kernels/unpack.cu", BLACKWELL),
        TranslationUnit("kernels/carry.cu", BLACKWELL),
        TranslationUnit("host/gemm.cu"),
    ),
    cutlass="4.2.0.0",
)

ALL = (MAIN, CUTLASS)
