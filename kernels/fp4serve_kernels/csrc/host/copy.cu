// Copies between the host and the GPU, by address and many in one call.
#include "api.h"
#include "host/check.h"

const char* fp4_copy(const Fp4Copy* copies, int32_t count, void* after_event, void* then_event,
                     int32_t device, void* stream) {
  using namespace fp4;
  return on_device(device, [&] {
    const auto queue = static_cast<cudaStream_t>(stream);
    if (after_event)
      check(cudaStreamWaitEvent(queue, static_cast<cudaEvent_t>(after_event)), "ordering a copy");
    for (const Fp4Copy* copy = copies; copy < copies + count; ++copy)
      check(cudaMemcpyAsync(copy->to, copy->from, copy->bytes, cudaMemcpyDefault, queue),
            "copying");
    record(then_event, queue);
  });
}
