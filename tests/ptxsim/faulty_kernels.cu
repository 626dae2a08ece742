// These tiny kernels are correct, unless they are asked to make one mistake. They use none of the
// library's wrappers, so that the interpreter's tests stand alone.
#include <cuda.h>

#include <cstdint>

// test_ptxsim.py reads the names from here.
enum Mistake {
  kNone,
  // The kernel `exchange` makes these.
  kNoCopyWait,
  kNoCtaBarrier,
  kNoWarpBarrier,
  kCopyAtExit,
  kPastGlobal,
  kPastShared,
  kPastLocal,
  kPastParameters,
  kReadOnly,
  kOddAddress,
  kEndlessLoop,
  // The kernel `multiply` makes these.
  kTooManyBytes,
  kTooFewBytes,
  kNoLoadWait,
  kNoResultWait,
  kEarlyRelease,
  kIdleWatcher,
  kNoMapFence,
  kJunkMap,
  kTileOffPeriod,
  kMatrixOffPeriod,
  kMatrixVersion,
  kWrongType,
  kOddScaleColumn,
  kAssumeBaseZero,
  kLanePast127,
  kWrongQuarter,
  kHalfWarpLoad,
  kNoWaitLd,
  kNoLastWaitLd,
  kNoFenceBefore,
  kNoFenceAfter,
  kNoIssuerFence,
  kNoProxyFence,
  kWriteUnderLoad,
  kNoStoreWait,
  kLastCommit,
  kEarlyDealloc,
  kNoDealloc,
  // The kernel `greet` makes these.
  kNoStartBarrier,
  kNoInitFence,
  kRelaxedStart,
  kEarlyExit,
  // The kernel `count` makes these.
  kNoZeroBarrier,
  kNoCountBarrier,
  // The kernel `follow` makes these.
  kNoGridWait,
};

struct Arguments {
  CUtensorMap map;  // This maps `data` as rows of 128 bytes.
  const uint32_t* data;
  const CUtensorMap* global_map;
  uint32_t* out;
  Mistake mistake;
};

#define KERNEL(name)                                                      \
  extern "C" __attribute__((visibility("default"))) __global__ void name( \
      const __grid_constant__ Arguments arguments)
#define MAKES(which) (arguments.mistake == which)
#define PTX(code, ...) asm volatile(code::__VA_ARGS__ : "memory")

namespace {

__device__ uint32_t address(const void* shared) { return __cvta_generic_to_shared(shared); }

__device__ void init(uint64_t& barrier, int arrivals) {
  PTX("mbarrier.init.shared::cta.b64 [%0], %1;", "r"(address(&barrier)), "r"(arrivals));
}

__device__ void arrive(uint32_t barrier) {
  PTX("mbarrier.arrive.shared::cluster.b64 _, [%0];", "r"(barrier));
}

__device__ void wait(uint64_t& barrier, int parity) {
  PTX("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
      "@!p bra again; }",
      "r"(address(&barrier)), "r"(parity));
}

__device__ void commit(uint64_t& barrier) {
  PTX("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];",
      "r"(address(&barrier)));
}

// The tile is both operands of the MMA, and its first 512 bytes are their scales too.
struct alignas(1024) Storage {
  uint32_t tile[128 * 32], staged[128 * 32];
  uint64_t loaded, multiplied, drained;
  uint32_t tmem;
};

constexpr int kRounds = 2, kScaleColumn = 16;

__device__ void issue(const Arguments& arguments, Storage& shared, uint32_t tmem) {
  constexpr uint64_t kSwizzled = 0x40004040ull << 32, kPlain = 0x00004008ull << 32;
  constexpr uint64_t kVersion = 1ull << 46;
  constexpr uint32_t kM128N8 = 0x08020480, kTypeOfA = 1 << 7;
  const CUtensorMap* map = arguments.global_map + MAKES(kJunkMap);
  if (!MAKES(kNoMapFence)) PTX("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;", "l"(map));
  if (MAKES(kWriteUnderLoad)) shared.tile[0] = 0;
  const uint32_t tile = address(shared.tile);
  const int bytes = sizeof(shared.tile) + 16 * MAKES(kTooManyBytes) - 16 * MAKES(kTooFewBytes);
  PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", "r"(address(&shared.loaded)),
      "r"(bytes));
  PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {0, 0}], [%2];",
      "r"(tile + 128 * MAKES(kTileOffPeriod)), "l"(map), "r"(address(&shared.loaded)));
  if (!MAKES(kNoLoadWait)) wait(shared.loaded, 0);
  PTX("tcgen05.cp.cta_group::1.32x128b.warpx4 [%0], %1;", "r"(tmem + kScaleColumn),
      "l"(kPlain | tile / 16));

  const uint64_t matrix =
      kSwizzled + tile / 16 + 8 * MAKES(kMatrixOffPeriod) + kVersion * MAKES(kMatrixVersion);
  for (int round = 0; round < kRounds; ++round) {
    if (round) wait(shared.drained, 0);
    if (!MAKES(kNoIssuerFence)) PTX("tcgen05.fence::after_thread_sync;");
    PTX("{ .reg .pred p; setp.ne.b32 p, %4, 0;"
        "tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.scale_vec::4X "
        "[%0], %1, %1, %2, [%3], [%3], p; }",
        "r"(tmem), "l"(matrix), "r"(kM128N8 + kTypeOfA * MAKES(kWrongType)),
        "r"(tmem + kScaleColumn + MAKES(kOddScaleColumn)), "r"(round));
    commit(shared.multiplied);
  }
}

__device__ void drain(const Arguments& arguments, Storage& shared, uint32_t tmem) {
  const int warp = threadIdx.x / 32;
  const int lane = 32 * (warp ^ MAKES(kWrongQuarter)) + 128 * MAKES(kLanePast127);
  uint32_t sum = 0;
  for (int round = 0; round < kRounds; ++round) {
    if (!MAKES(kNoResultWait)) wait(shared.multiplied, round);
    if (!MAKES(kNoFenceAfter)) PTX("tcgen05.fence::after_thread_sync;");
    if (MAKES(kEarlyRelease)) arrive(address(&shared.drained));
    if (!MAKES(kHalfWarpLoad) || threadIdx.x % 2) {
      asm volatile("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%0}, [%1];"
                   : "=r"(sum)
                   : "r"(tmem + (lane << 16)));
    }
    if (MAKES(kNoLastWaitLd) && round == kRounds - 1) break;
    if (!MAKES(kNoWaitLd)) PTX("tcgen05.wait::ld.sync.aligned;");
    if (!MAKES(kNoFenceBefore)) PTX("tcgen05.fence::before_thread_sync;");
    if (!MAKES(kEarlyRelease)) arrive(address(&shared.drained));
  }
  for (int i = 0; i < 32; ++i) shared.staged[threadIdx.x * 32 + i] = sum;
  if (!MAKES(kNoProxyFence)) PTX("fence.proxy.async.shared::cta;");
}

}  // namespace

// This runs 64 threads. Words go from global to shared memory, then to the other warp, and then to
// the next lane.
KERNEL(exchange) {
  extern __shared__ uint32_t words[];
  const int i = threadIdx.x;
  const auto copy = [&] {
    PTX("cp.async.ca.shared.global [%0], [%1], 4; cp.async.commit_group;", "r"(address(words + i)),
        "l"(arguments.data + i));
  };
  copy();
  if (!MAKES(kNoCopyWait)) PTX("cp.async.wait_group 0;");
  if (!MAKES(kNoCtaBarrier)) __syncthreads();
  words[64 + i] = words[i ^ 32];
  if (!MAKES(kNoWarpBarrier)) __syncwarp();
  arguments.out[i] = words[64 + (i ^ 1)];
  __syncthreads();

  const uint32_t far = 1 << 20 | i;
  uint32_t local[8];
  for (int j = 0; j < 8; ++j) local[j] = arguments.data[j];
  if (MAKES(kCopyAtExit)) copy();
  if (MAKES(kPastGlobal)) arguments.out[i] = arguments.data[far];
  if (MAKES(kPastShared)) arguments.out[i] = words[far];
  if (MAKES(kPastLocal)) arguments.out[i] = local[i];
  if (MAKES(kPastParameters)) arguments.out[i] = arguments.map.opaque[far];
  if (MAKES(kReadOnly)) const_cast<uint32_t*>(arguments.data)[i] = 0;
  if (MAKES(kOddAddress)) PTX("st.shared.u32 [%0], 0;", "r"(address(words) + 2));
  while (MAKES(kEndlessLoop) && i == 0) PTX("");
}

// This runs 192 threads. Warp 4 loads a tile and multiplies it twice, warps 0 to 3 read each
// result, and TMA stores the last. Warp 5 has nothing to do.
KERNEL(multiply) {
  __shared__ Storage shared;
  const int warp = threadIdx.x / 32;
  if (threadIdx.x == 0) {
    init(shared.loaded, 1);
    init(shared.multiplied, 1);
    init(shared.drained, 128);
  }
  if (warp == 4) {
    PTX("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], 32;",
        "r"(address(&shared.tmem)));
  }
  __syncthreads();
  const uint32_t tmem = MAKES(kAssumeBaseZero) ? 0 : shared.tmem;
  const auto free = [&] {
    PTX("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 32;", "r"(tmem));
  };

  if (warp < 4) drain(arguments, shared, tmem);
  if (threadIdx.x == 128) issue(arguments, shared, tmem);
  if (warp == 5 && MAKES(kIdleWatcher)) wait(shared.multiplied, 0);
  if (warp == 4 && MAKES(kEarlyDealloc)) free();
  __syncthreads();
  if (warp == 4 && !MAKES(kNoDealloc)) free();
  if (threadIdx.x == 0) {
    PTX("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {0, 128}], [%1];"
        "cp.async.bulk.commit_group;",
        "l"(&arguments.map), "r"(address(shared.staged)));
    if (!MAKES(kNoStoreWait)) PTX("cp.async.bulk.wait_group.read 0;");
    if (MAKES(kLastCommit)) commit(shared.multiplied);
  }
}

// This runs a pair of CTAs of 32 threads, each of which arrives at the other's barrier.
KERNEL(greet) {
  __shared__ uint64_t greeted;
  __shared__ uint32_t word;
  if (threadIdx.x == 0) {
    init(greeted, 32);
    word = arguments.data[0];
    if (!MAKES(kNoInitFence)) PTX("fence.mbarrier_init.release.cluster;");
  }
  if (MAKES(kNoStartBarrier)) {
    __syncthreads();
  } else if (MAKES(kRelaxedStart)) {
    PTX("barrier.cluster.arrive.relaxed; barrier.cluster.wait;");
  } else {
    PTX("barrier.cluster.arrive; barrier.cluster.wait;");
  }
  arguments.out[blockIdx.x * 32 + threadIdx.x] = word;
  uint32_t peer;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(peer)
      : "r"(address(&greeted)), "r"(blockIdx.x ^ 1));
  arrive(peer);
  if (!MAKES(kEarlyExit)) wait(greeted, 0);
}

KERNEL(count) {
  __shared__ uint32_t total;
  if (threadIdx.x == 0) total = 0;
  if (!MAKES(kNoZeroBarrier)) __syncthreads();
  atomicAdd(&total, arguments.data[threadIdx.x]);
  if (!MAKES(kNoCountBarrier)) __syncthreads();
  arguments.out[threadIdx.x] = total;
}

KERNEL(follow) {
  if (!MAKES(kNoGridWait)) PTX("griddepcontrol.wait;");
  ++arguments.out[threadIdx.x];
}

// No launch reaches these instructions.
KERNEL(unknown_opcode) {
  if (!MAKES(kNone)) PTX("pmevent 1;");
}

KERNEL(unknown_modifier) {
  if (!MAKES(kNone)) PTX("st.global.wt.u32 [%0], 0;", "l"(arguments.out));
}

// Encodes a map of `rows` rows of 128 bytes, with a box of 128 rows. Returns the driver's status.
extern "C" int encode(CUtensorMap* map, void* data, int rows) {
  void* encoder;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encoder, 12000, cudaEnableDefault);
  const cuuint64_t extents[] = {128, cuuint64_t(rows)}, strides[] = {128};
  const cuuint32_t box[] = {128, 128}, steps[] = {1, 1};
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encoder)(
      map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, data, extents, strides, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

// Only `follow` may overlap the launch before. Returns null, or the report.
extern "C" const char* launch(const void* kernel, int ctas, int cluster, int threads, int shared,
                              const CUtensorMap* map, const uint32_t* data, uint32_t* out,
                              Mistake mistake) {
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeClusterDimension},
                                      {cudaLaunchAttributeProgrammaticStreamSerialization}};
  attributes[0].val.clusterDim = {unsigned(cluster), 1, 1};
  attributes[1].val.programmaticStreamSerializationAllowed = kernel == (void*)follow;
  const cudaLaunchConfig_t config{dim3(ctas), dim3(threads), size_t(shared),
                                  nullptr,    attributes,    2};
  Arguments arguments{*map, data, map, out, mistake};
  void* pointers[] = {&arguments};
  cudaLaunchKernelExC(&config, kernel, pointers);
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
