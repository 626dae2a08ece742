// This file instantiates CUTLASS's pointer-array NVFP4 kernel. An instance takes a minute to
// compile, so the file is compiled in parallel, once for each FP4_TILE and FP4_OUT_TYPE that
// backend.cu uses.
#include <cutlass/cutlass.h>
#include <cutlass/device_kernel.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "cutlass/grouped_gemm.h"
#include "host/check.h"
#include "host/tensor_map_workaround.h"

namespace fp4::nvidia {
namespace {

namespace gemm = cutlass::gemm;
namespace epilogue = cutlass::epilogue;
using cute::Int;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

// Multiplies its input by a float of each group.
using GroupScalar =
    epilogue::fusion::Sm90ScalarBroadcastPtrArray<float, cute::Stride<Int<0>, Int<0>, int64_t>>;
template <class Result, class Input>
using Scaled = epilogue::fusion::Sm90EVT<
    epilogue::fusion::Sm90Compute<cutlass::multiplies, Result, float,
                                  cutlass::FloatRoundStyle::round_to_nearest>,
    GroupScalar, Input>;

GroupScalar::Arguments one_for_each_group(const float* values) {
  GroupScalar::Arguments arguments;
  arguments.scalar_ptrs[0] = values;
  arguments.dScalar[0] = {{}, {}, 1};
  return arguments;
}

template <int kTile, Fp4Type kOutType>
struct Builder {
  using Out =
      std::tuple_element_t<kOutType, std::tuple<cutlass::half_t, cutlass::bfloat16_t, float>>;
  using Packed = cutlass::nv_float4_t<cutlass::float_e2m1_t>;
  static constexpr int kPackedAlignment = 32, kOutAlignment = 16 / sizeof(Out);

  static constexpr bool kPair = kTile == 256;
  using Arch = cutlass::arch::Sm100;
  using Operator = cutlass::arch::OpClassBlockScaledTensorOp;
  using Tile = cute::Shape<Int<kTile>, Int<kTile>, Int</*K=*/256>>;
  using Cluster = cute::Shape<Int<kPair ? 2 : 1>, Int<1>, Int<1>>;

  // The default epilogue has a single alpha, which cannot hold every product of global scales.
  using Scaling = Scaled<Out, Scaled<float, epilogue::fusion::Sm90AccFetch>>;
  using Epilogue = typename epilogue::collective::CollectiveBuilder<
      Arch, Operator, Tile, Cluster, cute::Shape<Int<128>, Int<128 / sizeof(Out)>>, float, float,
      /*no C=*/void, RowMajor*, kOutAlignment, Out, RowMajor*, kOutAlignment,
      std::conditional_t<kPair, epilogue::PtrArrayTmaWarpSpecialized2Sm,
                         epilogue::PtrArrayTmaWarpSpecialized1Sm>,
      Scaling>::CollectiveOp;

  using Mainloop = typename gemm::collective::CollectiveBuilder<
      Arch, Operator, Packed, RowMajor*, kPackedAlignment, Packed, ColumnMajor*, kPackedAlignment,
      float, Tile, Cluster,
      gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      std::conditional_t<kPair, gemm::KernelPtrArrayTmaWarpSpecialized2SmNvf4Sm100,
                         gemm::KernelPtrArrayTmaWarpSpecialized1SmNvf4Sm100>>::CollectiveOp;

  using Kernel = gemm::kernel::GemmUniversal<gemm::GroupProblemShape<cute::Shape<int, int, int>>,
                                             Mainloop, Epilogue>;
};

}  // namespace

template <int kTile, Fp4Type kOutType>
void launch_grouped_gemm(const GroupedLaunch& launch) {
  using Built = Builder<kTile, kOutType>;
  using Kernel = typename Built::Kernel;
  GroupArguments* const groups = launch.groups;
  typename Kernel::Arguments arguments{
      gemm::GemmUniversalMode::kGrouped,
      {launch.num_groups, groups->shapes, /*on the host=*/nullptr},
      {groups->a, groups->a_strides, groups->b, groups->b_strides, groups->a_scales,
       groups->a_layouts, groups->b_scales, groups->b_layouts},
      {{}, nullptr, nullptr, reinterpret_cast<typename Built::Out**>(groups->d), groups->d_strides},
      {launch.device, launch.ctas}};
  arguments.epilogue.thread = {
      one_for_each_group(groups->factors), {one_for_each_group(groups->powers), {}, {}}, {}};

  if (Kernel::get_workspace_size(arguments) > launch.ctas * kTensorMapBytesPerCta)
    throw std::runtime_error("this version of CUTLASS needs a larger workspace");
  auto params = Kernel::to_underlying_arguments(arguments, launch.tensor_maps);
  // The kernel uses these maps as templates, and points them at each group in turn, however small.
  const auto& loads = params.mainloop;
  for (const CUtensorMap* map :
       {loads.tma_load_a.get_tma_descriptor(), loads.tma_load_b.get_tma_descriptor(),
        loads.tma_load_sfa.get_tma_descriptor(), loads.tma_load_sfb.get_tma_descriptor(),
        params.epilogue.tma_store_d.get_tma_descriptor()}) {
    allow_small_tensor(const_cast<CUtensorMap&>(*map));
  }

  // CUTLASS's own launcher would swallow the driver's error.
  const auto entry = cutlass::device_kernel<Kernel>;
  constexpr int kSharedBytes = Kernel::SharedStorageSize;
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension, {}, {}};
  cluster.val.clusterDim = {Built::kPair ? 2u : 1u, 1, 1};
  const cudaLaunchConfig_t config{Kernel::get_grid_shape(params),
                                  Kernel::get_block_shape(),
                                  kSharedBytes,
                                  launch.stream,
                                  &cluster,
                                  Built::kPair};
  check(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
        "loading CUTLASS's GEMM");
  check(cudaLaunchKernelEx(&config, entry, params), "launching CUTLASS's GEMM");
}

template void launch_grouped_gemm<FP4_TILE, FP4_OUT_TYPE>(const GroupedLaunch&);

}  // namespace fp4::nvidia
