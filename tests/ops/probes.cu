// Small kernels that probe the launcher, and compare the emulator with a GPU.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#ifndef ELEMENT
#define ELEMENT float
#endif
#ifndef FACTOR
#define FACTOR 2
#endif

constexpr unsigned ALL = 0xffffffffu;

extern "C" __global__ void __launch_bounds__((32 * 4), 1)
scale(const ELEMENT* __restrict__ in,  // [count], (any dtype)
      ELEMENT* out, long long count) {
  long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (i < count) out[i] = ELEMENT(float(in[i]) * FACTOR);
}

struct Record {
  const float* pointer;
  float number;
};

extern "C" __global__ void echo(bool a, double b, int c, long long d, unsigned e, const Record f,
                                unsigned long long g, float h, const float4* maybe, double* out) {
  double values[] = {double(a), b, double(c), double(d), double(e), *f.pointer, f.number,
                     double(g), h, maybe ? maybe->w : -1.0};
  for (int i = 0; i < 10; ++i) out[i] = values[i];
}

extern "C" __global__ void count_threads(int* counts) {
  int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  atomicAdd(counts + block * blockDim.x * blockDim.y * blockDim.z + thread, 1);
}

extern "C" __global__ void reverse(float* values, int count) {
  extern __shared__ __align__(16) float staged[];
  for (int i = threadIdx.x; i < count; i += blockDim.x) staged[i] = values[i];
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) values[i] = staged[count - 1 - i];
}

extern "C" __global__ void collectives(const int* in, int* out) {  // [64] and [64, 12]
  __shared__ int staged[64];
  int value = staged[threadIdx.x] = in[threadIdx.x];
  out += 12 * threadIdx.x;
  out[0] = __shfl_sync(ALL, value, 3, 8);
  out[1] = __shfl_up_sync(ALL, value, 2);
  out[2] = __shfl_down_sync(ALL, value, 5, 16);
  out[3] = __shfl_xor_sync(ALL, value, 9);
  out[4] = __popc(__ballot_sync(ALL, value > 4));
  out[5] = __popc(__match_any_sync(ALL, value));
  out[6] = __any_sync(ALL, value == 9) + 2 * __all_sync(ALL, value < 9);
  if (threadIdx.x & 16) out[7] = __shfl_sync(0xffff0000u, value, 31);
  else out[7] = __shfl_sync(0x0000ffffu, value, 0);
  out[8] = __syncthreads_count(value > 4);
  out[9] = __syncthreads_or(threadIdx.x == 63) + 2 * __syncthreads_and(threadIdx.x != 63);
  out[10] = staged[63 - threadIdx.x];
  if (threadIdx.x % 32 >= 20) return;
  out[11] = __popc(__ballot_sync(ALL, true));
}

extern "C" __global__ void misbehave(float* values, int how) {
  assert(how != 0);
  if (how == 1) __trap();
  if (how == 2) *(float4*)(values + 1) = make_float4(0, 0, 0, 0);
  if (how == 3 && threadIdx.x == 0) __syncwarp();
  __syncthreads();
}
