// A layer runs route, gather, the gate and up GEMM, activate, the down GEMM and combine. Everything
// that depends on the ids stays on the device, so the host never waits, and a CUDA graph can
// capture it.
#include "host/device.h"
#include "moe/activate.cuh"
#include "moe/combine.cuh"
#include "moe/gather.cuh"
#include "moe/route.cuh"

namespace fp4::moe {
namespace {

Operand operand_of(const Fp4Problem& problem) {
  return {const_cast<void*>(problem.a), const_cast<uint8_t*>(problem.a_scales),
          const_cast<double*>(problem.row_scales), problem.k};
}

MoeParams params_of(const Fp4Moe& call) {
  const Fp4Problem &gate_up = *call.gate_up.call->problems, &down = *call.down.call->problems;
  return {call,
          operand_of(gate_up),
          operand_of(down),
          gate_up.fuse_swiglu ? nullptr : static_cast<const float*>(gate_up.out),
          down.out,
          const_cast<int*>(call.down.call->device_sizes),
          down.groups};
}

void run_gemm(const Fp4Gemm& gemm) {
  if (const char* message = gemm.run(gemm.call)) throw std::runtime_error(message);
}

template <class Value>
void run(const MoeParams& layer) {
  const auto stream = static_cast<cudaStream_t>(layer.down.call->stream);
  const bool pdl = use_pdl(layer.down.call->device);
  const auto launch = [&](void (*kernel)(MoeParams), int64_t ctas, int threads) {
    LaunchConfig(ctas, threads, 0, stream)
        .pdl(pdl)
        .launch("launching a stage of the layer", kernel, layer);
  };
  const auto launch_rows = [&](void (*kernel)(MoeParams), int64_t rows, RowGrid grid) {
    launch(kernel, rows * grid.ctas_per_row, grid.threads());
  };

  record(layer.start_event, stream);
  launch(route, 1, kRouteThreads);
  if (layer.pipeline && !layer.x_scales) {
    launch(gather_pipelined<Value>, stripes::kCount, stripes::kStepVectors);
  } else {
    launch_rows(gather<Value>, layer.tokens, RowGrid(layer.gathered.k));
  }
  run_gemm(layer.gate_up);
  if (layer.gate_up_out || layer.quantizes())
    launch_rows(activate<Value>, layer.slots(), RowGrid(layer.activated.k));
  run_gemm(layer.down);
  if (layer.pipeline && layer.out_type != kFloat32) {
    launch(combine_pipelined<Value>, stripes::kCount, kCombineThreads);
  } else {
    launch_rows(combine<Value>, layer.tokens, RowGrid(layer.gathered.k));
  }
  record(layer.end_event, stream);
}

}  // namespace
}  // namespace fp4::moe

const char* fp4_moe(const Fp4Moe* call) {
  using namespace fp4::moe;
  return fp4::on_device(call->down.call->device, [&] {
    (call->value_type == kFloat16 ? run<__half> : run<__nv_bfloat16>)(params_of(*call));
  });
}
