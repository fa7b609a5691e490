// A point's cell in one level of a hash grid. `plan_levels` in splatlab/ops/hash_grid.py gives the levels.
#pragma once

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

  // The features at the point.
  __device__ float2 blend(const float2* __restrict__ table) const {
    float2 values[8], sum = {};
#pragma unroll
    for (int corner = 0; corner < 8; ++corner) values[corner] = table[entry(corner)];
#pragma unroll
    for (int corner = 0; corner < 8; ++corner) {
      sum.x += weight(corner) * values[corner].x;
      sum.y += weight(corner) * values[corner].y;
    }
    return sum;
  }
};
