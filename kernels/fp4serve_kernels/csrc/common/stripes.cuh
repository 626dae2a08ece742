// A payload in host memory crosses PCIe twice, as one kernel writes it and another reads it. These
// functions let the reader follow the writer, so that the two crossings overlap.
//
// The payload is dealt out to kCount stripes, in steps of one vector for each thread of a CTA.
// After each step the writer updates the stripe's progress word, which the reader polls. This file
// includes nothing, because NVRTC compiles it too.
#pragma once

namespace fp4 {

using Word = unsigned long long;

__device__ __forceinline__ Word nanoseconds() {
  Word now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

namespace stripes {

// Fewer bytes in flight leave the link idle, and more make the reader start later. The protocol's
// wire/mailbox.py has sizes that follow from these three.
constexpr int kCount = 32, kStepVectors = 1024;
constexpr int kWordStride = 16;  // Words that share a cache line slow the copy by half.

constexpr int kStepBits = 16, kLaneBits = 8;
// A writer on the same GPU may lose a few time slices. Beyond that, it must keep up 2 GB/s.
constexpr Word kPatienceNanoseconds = 10'000'000, kStepNanoseconds = 250'000;

// A progress word is this plus the number of steps done, so no word is ever reset.
__device__ __forceinline__ Word tag_of(Word sequence, int lane) {
  return (sequence << kLaneBits | lane) << kStepBits;
}

__device__ __forceinline__ int lane_of(Word progress) {
  return progress >> kStepBits & ((1 << kLaneBits) - 1);
}

// Returns -1 if the word belongs to another call or lane.
__device__ __forceinline__ int steps_in(Word progress, Word tag) {
  return (progress ^ tag) >> kStepBits ? -1 : int(progress - tag);
}

__device__ __forceinline__ Word load_progress(const Word* words, int stripe) {
  Word progress;
  asm volatile("ld.acquire.sys.u64 %0, [%1];"
               : "=l"(progress)
               : "l"(words + stripe * kWordStride)
               : "memory");
  return progress;
}

// Returns the number of steps done. That is under `wanted` only if the writer has stalled.
__device__ __forceinline__ int await_steps(const Word* words, int stripe, Word tag, int wanted,
                                           Word began) {
  while (true) {
    // The clock is read first, since this kernel may be preempted too.
    const bool is_late = nanoseconds() - began > kPatienceNanoseconds + wanted * kStepNanoseconds;
    const int done = steps_in(load_progress(words, stripe), tag);
    if (done >= wanted || is_late) return done;
  }
}

// Calls `write_vector(index)` for each vector of this CTA's stripes. The number of CTAs must divide
// kCount. The first step also covers whatever the CTA has written before.
template <class Write>
__device__ __forceinline__ void write(Word* words, Word tag, int vectors, Write write_vector) {
#pragma unroll 1
  for (int step = blockIdx.x; step * kStepVectors < vectors; step += gridDim.x) {
    const int end = min((step + 1) * kStepVectors, vectors);
#pragma unroll 1
    for (int index = step * kStepVectors + threadIdx.x; index < end; index += blockDim.x)
      write_vector(index);
    __syncthreads();
    if (threadIdx.x == 0) {
      asm volatile("st.release.sys.u64 [%0], %1;" ::"l"(words + step % kCount * kWordStride),
                   "l"(tag + step / kCount + 1)
                   : "memory");
    }
  }
}

// It needs kCount CTAs of kStepVectors threads. It calls `read_vector(index)` in every thread at
// each step, so the last indices may be past the end. `done` steps are known to be there. Returns
// false if the writer has stalled.
template <class Read>
__device__ __forceinline__ bool read(const Word* words, Word tag, int vectors, int done,
                                     Read read_vector) {
  const Word began = nanoseconds();
  int step = 1;
#pragma unroll 1
  for (int first = blockIdx.x * kStepVectors; first < vectors;
       first += kCount * kStepVectors, ++step) {
    if (threadIdx.x == 0 && done < step) done = await_steps(words, blockIdx.x, tag, step, began);
    if (__syncthreads_or(threadIdx.x == 0 && done < step)) return false;
    read_vector(first + threadIdx.x);
  }
  return true;
}

}  // namespace stripes
}  // namespace fp4
