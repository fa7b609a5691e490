// The multiresolution hash encoding of Instant NGP, with two features a level.
//
// blockIdx.y is the level. Blocks start in order, so the whole GPU works on one or two levels at a
// time and their tables stay in L2. Features are [2 * levels, points], which coalesces their access.
#include <cuda_fp16.h>

#include "hash_cell.cuh"
#include "warp.cuh"

#ifndef FEATURE
#define FEATURE __half
#endif

// A run is a warp's consecutive points in one cell, at two lanes a point. Returns whether this point
// is the first of its run, whose `sums` then hold the whole run's.
__device__ __forceinline__ bool sum_over_run(const Cell& cell, int lane, float2 (&sums)[4]) {
  bool continues = lane >= 2;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis)
    continues &= cell.low[axis] == __shfl_up_sync(ALL_LANES, cell.low[axis], 2);
  // Bit `l` says that the lane `l + offset` is in the run of the lane `l`.
  unsigned reaches = __ballot_sync(ALL_LANES, continues) >> 2;
  for (int offset = 2; reaches; reaches &= reaches >> offset, offset *= 2) {
#pragma unroll
    for (float2& sum : sums) {
      const float x = __shfl_down_sync(ALL_LANES, sum.x, offset), y = __shfl_down_sync(ALL_LANES, sum.y, offset);
      if (reaches >> lane & 1) sum.x += x, sum.y += y;
    }
  }
  return !continues;
}

extern "C" __global__ void hash_encode(const float* __restrict__ positions,
                                       const float2* __restrict__ table,
                                       const int* __restrict__ levels,
                                       FEATURE* __restrict__ features, long long points) {
  const long long point = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (point >= points) return;
  const float2 blend = Cell(positions + 3 * point, levels + 3 * blockIdx.y).blend(table);
  features[2 * blockIdx.y * points + point] = FEATURE(blend.x);
  features[(2 * blockIdx.y + 1) * points + point] = FEATURE(blend.y);
}

// Adds to `d_table`, and to `d_positions` unless that is null.
//
// Atomics bound it. So a point has two lanes, for its cell's low and high x, whose entries mostly
// share a sector and then travel as one request. And a ray's neighbouring samples in one cell are
// summed first.
extern "C" __global__ void hash_encode_backward(const float* __restrict__ positions,
                                                const float2* __restrict__ table,
                                                const int* __restrict__ levels,
                                                const FEATURE* __restrict__ d_features,
                                                float2* d_table, float* d_positions,
                                                long long points) {
  const int lane = threadIdx.x % 32, side = lane % 2;
  const long long place = ((long long)blockIdx.x * blockDim.x + threadIdx.x) / 2;
  const long long point = min(place, points - 1);  // spare lanes stay for the shuffles
  const Cell cell(positions + 3 * point, levels + 3 * blockIdx.y);
  const float dx = place < points ? float(d_features[2 * blockIdx.y * points + point]) : 0.f;
  const float dy = place < points ? float(d_features[(2 * blockIdx.y + 1) * points + point]) : 0.f;

  float2 sums[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = {cell.weight(2 * i + side) * dx, cell.weight(2 * i + side) * dy};
  if (sum_over_run(cell, lane, sums)) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (sums[i].x != 0 || sums[i].y != 0) atomic_add(d_table + cell.entry(2 * i + side), sums[i]);
  }
  if (!d_positions) return;

  float slope[3] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int corner = 2 * i + side;
    const float2 value = table[cell.entry(corner)];
    const float pull = value.x * dx + value.y * dy;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis)
      slope[axis] += (corner >> axis & 1 ? pull : -pull) * cell.share(corner, (axis + 1) % 3) *
                     cell.share(corner, (axis + 2) % 3);
  }
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    const float both = slope[axis] + __shfl_xor_sync(ALL_LANES, slope[axis], 1);
    if (side == 0 && both != 0 && fabsf(positions[3 * point + axis]) <= 1.f)
      atomicAdd(d_positions + 3 * point + axis, both * cell.cells_per_unit);
  }
}
