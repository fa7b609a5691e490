// The multiresolution hash encoding of Instant NGP, with two features a level.
//
// blockIdx.y is the level. Blocks start in order, so the whole GPU works on one or two levels at a
// time and their tables stay in L2. Features are [2 * levels, points], which coalesces their access.
#include <cuda_fp16.h>

#ifndef FEATURE
#define FEATURE __half
#endif

// A point's cell in one level.
struct Cell {
  unsigned low[3];
  float fraction[3];
  float cells_per_unit;
  unsigned side, first_entry, hash_mask;  // the mask is 0 where every vertex has its own entry

  __device__ Cell(const float* position, const int* level) {
    const int resolution = level[0];
    side = resolution + 1, first_entry = level[1], hash_mask = level[2];
    cells_per_unit = 0.5f * resolution;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const float inside = fminf(fmaxf(position[axis], -1.f), 1.f);  // also of a NaN
      const float scaled = __fmul_rn(inside + 1.f, cells_per_unit);
      low[axis] = min(int(scaled), resolution - 1);
      fraction[axis] = scaled - low[axis];
    }
  }

  __device__ unsigned entry(int corner) const {
    const unsigned x = low[0] + (corner & 1), y = low[1] + (corner >> 1 & 1),
                   z = low[2] + (corner >> 2);
    return first_entry + (hash_mask ? (x ^ y * 2654435761u ^ z * 805459861u) & hash_mask
                                    : x + side * (y + side * z));
  }

  __device__ float share(int corner, int axis) const {
    return corner >> axis & 1 ? fraction[axis] : 1.f - fraction[axis];
  }

  __device__ float weight(int corner) const {
    return share(corner, 0) * share(corner, 1) * share(corner, 2);
  }
};

__device__ __forceinline__ void add_to(float2* target, float x, float y) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};"
               :
               : "l"(__cvta_generic_to_global(target)), "f"(x), "f"(y));
#else
  atomicAdd(&target->x, x);
  atomicAdd(&target->y, y);
#endif
}

extern "C" __global__ void hash_encode(const float* __restrict__ positions,
                                       const float2* __restrict__ table,
                                       const int* __restrict__ levels,
                                       FEATURE* __restrict__ features, long long points) {
  const long long point = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (point >= points) return;
  const Cell cell(positions + 3 * point, levels + 3 * blockIdx.y);
  float2 values[8];
#pragma unroll
  for (int corner = 0; corner < 8; ++corner) values[corner] = table[cell.entry(corner)];
  float x = 0, y = 0;
#pragma unroll
  for (int corner = 0; corner < 8; ++corner) {
    x += cell.weight(corner) * values[corner].x;
    y += cell.weight(corner) * values[corner].y;
  }
  features[2 * blockIdx.y * points + point] = FEATURE(x);
  features[(2 * blockIdx.y + 1) * points + point] = FEATURE(y);
}

// Adds to `d_table`, and to `d_positions` unless that is null.
extern "C" __global__ void hash_encode_backward(const float* __restrict__ positions,
                                                const float2* __restrict__ table,
                                                const int* __restrict__ levels,
                                                const FEATURE* __restrict__ d_features,
                                                float2* d_table, float* d_positions,
                                                long long points) {
  const long long point = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (point >= points) return;
  const float dx = float(d_features[2 * blockIdx.y * points + point]);
  const float dy = float(d_features[(2 * blockIdx.y + 1) * points + point]);
  if (dx == 0 && dy == 0) return;
  const Cell cell(positions + 3 * point, levels + 3 * blockIdx.y);
#pragma unroll
  for (int corner = 0; corner < 8; ++corner)
    add_to(d_table + cell.entry(corner), cell.weight(corner) * dx, cell.weight(corner) * dy);
  if (!d_positions) return;

  float slope[3] = {};
#pragma unroll
  for (int corner = 0; corner < 8; ++corner) {
    const float2 value = table[cell.entry(corner)];
    const float pull = value.x * dx + value.y * dy;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis)
      slope[axis] += (corner >> axis & 1 ? pull : -pull) * cell.share(corner, (axis + 1) % 3) *
                     cell.share(corner, (axis + 2) % 3);
  }
#pragma unroll
  for (int axis = 0; axis < 3; ++axis)
    if (fabsf(positions[3 * point + axis]) <= 1.f)
      atomicAdd(d_positions + 3 * point + axis, slope[axis] * cell.cells_per_unit);
}
