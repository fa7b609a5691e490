// directions[i] = points[i] - centers[camera_ids[i]], and its gradient in the centres.
#include "warp.cuh"

#ifndef ROWS
#define ROWS 16  // a thread's rows: all their loads are in flight at once
#endif

constexpr int NO_CAMERA = 0x7fffffff;

// Reads the ids of the rows `first + k * stride`. Rows past the end get NO_CAMERA.
__device__ __forceinline__ void load_cameras(const long long* camera_ids, long long first,
                                             int stride, long long rows, int cameras,
                                             int (&camera)[ROWS]) {
  bool camera_ids_in_range = true;
#pragma unroll
  for (int k = 0; k < ROWS; ++k) {
    bool inside = first + k * stride < rows;
    unsigned long long id = inside ? camera_ids[first + k * stride] : NO_CAMERA;
    camera_ids_in_range &= !inside | (id < cameras);
    camera[k] = int(id);
  }
  assert(camera_ids_in_range);
}

// A block is (3 axes, N) threads, which touch consecutive floats, and takes N * ROWS rows.
extern "C" __global__ void subtract_centers(const float* __restrict__ points,
                                            const float* __restrict__ centers,
                                            const long long* __restrict__ camera_ids,
                                            float* __restrict__ directions, long long rows,
                                            int cameras) {
  int axis = threadIdx.x, stride = blockDim.y;
  long long first = (long long)blockIdx.x * stride * ROWS + threadIdx.y;
  float point[ROWS];
  int camera[ROWS];
#pragma unroll
  for (int k = 0; k < ROWS; ++k)
    point[k] = first + k * stride < rows ? points[3 * (first + k * stride) + axis] : 0;
  load_cameras(camera_ids, first, stride, rows, cameras, camera);
#pragma unroll
  for (int k = 0; k < ROWS; ++k)
    point[k] -= camera[k] == NO_CAMERA ? 0 : centers[3ll * camera[k] + axis];
#pragma unroll
  for (int k = 0; k < ROWS; ++k)
    if (camera[k] != NO_CAMERA) directions[3 * (first + k * stride) + axis] = point[k];
}

// A block is (32, N) threads. Each warp holds 32 * ROWS rows in registers and makes one atomic
// update for each camera among them. Sorted ids make that one or two; any order is right.
extern "C" __global__ void sum_by_camera(const float* __restrict__ grad_directions,
                                         const long long* __restrict__ camera_ids,
                                         float* __restrict__ grad_centers,  // zeroed
                                         long long rows, int cameras) {
  int lane = threadIdx.x;
  long long first = ((long long)blockIdx.x * blockDim.y + threadIdx.y) * 32 * ROWS + lane;
  float grad[ROWS][3];
  int camera[ROWS];
#pragma unroll
  for (int k = 0; k < ROWS; ++k)
#pragma unroll
    for (int axis = 0; axis < 3; ++axis)
      grad[k][axis] = first + 32 * k < rows ? grad_directions[3 * (first + 32 * k) + axis] : 0;
  load_cameras(camera_ids, first, 32, rows, cameras, camera);

  for (int done = -1;;) {
    int next = NO_CAMERA;
#pragma unroll
    for (int k = 0; k < ROWS; ++k) next = camera[k] > done ? min(next, camera[k]) : next;
#pragma unroll
    for (int flip = 16; flip; flip /= 2) next = min(next, __shfl_xor_sync(ALL_LANES, next, flip));
    if (next == NO_CAMERA) return;

    float mine = 0;  // lanes 0 to 2 keep one axis each
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      float sum = 0;
#pragma unroll
      for (int k = 0; k < ROWS; ++k) sum += camera[k] == next ? grad[k][axis] : 0;
      sum = warp_sum(sum);
      if (lane == axis) mine = sum;
    }
    if (lane < 3) atomicAdd(grad_centers + 3ll * next + lane, -mine);
    done = next;
  }
}
