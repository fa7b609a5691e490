// Refined camera poses, and the Adam step on their deltas. splatlab/ops/pose_deltas.py has the
// references that define both.
#include "fast_math.cuh"
#include "staged.cuh"

#ifndef CAPACITY
#define CAPACITY 16
#endif

// The step's photos travel in the launch's arguments, which spares a copy to the device.
struct Batch {
  const int* source;  // if not null, it replaces `photos`
  int size;
  int photos[CAPACITY];

  __device__ int photo(int view) const { return source ? source[view] : photos[view]; }
};

struct Pose {
  float rotation[3][3];  // camera to world
  float center[3];
};

// The quaternion (1, v), normalised, is the rotation I + s * ([v]x + v v' - |v|^2 I).
struct Turn {
  float v[3], norm2, s;

  __device__ explicit Turn(const float* delta) : v{delta[3] / 2, delta[4] / 2, delta[5] / 2} {
    norm2 = v[0] * v[0] + v[1] * v[1] + v[2] * v[2];
    s = 2 / (1 + norm2);
  }

  __device__ float bracket(int i, int j) const {
    if (i == j) return v[i] * v[i] - norm2;
    return v[i] * v[j] + (j == (i + 1) % 3 ? -1 : 1) * v[3 - i - j];
  }
};

__device__ Pose refine(const float* base, const float* delta) {
  Turn turn(delta);
  Pose pose;
  for (int i = 0; i < 3; ++i) {
    pose.center[i] = base[4 * i + 3];
    for (int j = 0; j < 3; ++j) {
      pose.center[i] += base[4 * i + j] * delta[j];
      pose.rotation[i][j] = base[4 * i + j];
      for (int k = 0; k < 3; ++k)
        pose.rotation[i][j] += turn.s * base[4 * i + k] * turn.bracket(k, j);
    }
  }
  return pose;
}

// Adds one view's gradient to `total`, unless any part of it reaches `limit` or is NaN.
__device__ void add_gradient(const float* base, const float* delta, const float* grad_view,
                             const float* grad_center, float limit, float (&total)[6]) {
  Pose pose = refine(base, delta);
  float grad[6] = {}, grad_turn[3][3] = {};
  for (int i = 0; i < 3; ++i) {
    // world_to_cam is [R' | -R' c].
    float by_center = grad_center[i];
    for (int j = 0; j < 3; ++j) {
      by_center -= pose.rotation[i][j] * grad_view[4 * j + 3];
      float by_rotation = grad_view[4 * j + i] - pose.center[i] * grad_view[4 * j + 3];
      for (int k = 0; k < 3; ++k) grad_turn[k][j] += base[4 * i + k] * by_rotation;
    }
    for (int k = 0; k < 3; ++k) grad[k] += base[4 * i + k] * by_center;
  }

  Turn turn(delta);
  float by_s = 0, trace = grad_turn[0][0] + grad_turn[1][1] + grad_turn[2][2];
  for (int i = 0; i < 3; ++i)
    for (int j = 0; j < 3; ++j) by_s += grad_turn[i][j] * turn.bracket(i, j);
  for (int i = 0; i < 3; ++i) {
    int a = (i + 1) % 3, b = (i + 2) % 3;
    float by_v = grad_turn[b][a] - grad_turn[a][b] - (2 * trace + turn.s * by_s) * turn.v[i];
    for (int j = 0; j < 3; ++j) by_v += (grad_turn[i][j] + grad_turn[j][i]) * turn.v[j];
    grad[3 + i] = turn.s * by_v / 2;
  }

  for (int i = 0; i < 6; ++i)
    if (!(fabsf(grad[i]) < limit)) return;
  for (int i = 0; i < 6; ++i) total[i] += grad[i];
}

// One thread a view.
extern "C" __global__ void refined_poses(const float* __restrict__ bases,    // [P, 4, 4]
                                         const float* __restrict__ deltas,   // [P, 6]
                                         const __grid_constant__ Batch batch,
                                         float* __restrict__ world_to_cam,  // [B, 4, 4]
                                         float* __restrict__ centers) {     // [B, 3]
  int view = blockIdx.x * blockDim.x + threadIdx.x;
  if (view >= batch.size) return;
  long long photo = batch.photo(view);
  Pose pose = refine(bases + 16 * photo, deltas + 6 * photo);
  float* matrix = world_to_cam + 16 * view;
  for (int i = 0; i < 3; ++i) {
    float shift = 0;
    for (int j = 0; j < 3; ++j) {
      matrix[4 * i + j] = pose.rotation[j][i];
      shift -= pose.rotation[j][i] * pose.center[j];
    }
    matrix[4 * i + 3] = shift;
    matrix[12 + i] = 0;
    centers[3 * view + i] = pose.center[i];
  }
  matrix[15] = 1;
}

// One thread a photo, whether it is in the batch or not. `rate1` and `rate2` are 1 - beta.
extern "C" __global__ void update_deltas(const float* __restrict__ bases,  // [P, 4, 4]
                                         float* __restrict__ deltas,       // [P, 6]
                                         float* __restrict__ moment1,      // [P, 6]
                                         float* __restrict__ moment2,      // [P, 6]
                                         int* __restrict__ steps,          // [P]
                                         int photos, const __grid_constant__ Batch batch,
                                         const float* __restrict__ grad_world_to_cam,  // [B, 4, 4]
                                         const float* __restrict__ grad_centers,       // [B, 3]
                                         const float* __restrict__ directions,  // [P, 6, 6] or null
                                         const float* __restrict__ skip, Staged<float> staged_lr,
                                         float weight_decay, float rate1, float rate2, float eps,
                                         float gradient_limit) {
  long long photo = blockIdx.x * blockDim.x + threadIdx.x;
  if (photo >= photos) return;
  // The step ends with this kernel, so it waits for memory once and not in turns.
  const bool skips = *skip != 0;
  const float lr = staged_lr.get();
  const int step = steps[photo] + 1;
  float base[12], delta[6], avg[6], avg_sq[6], direction[6][6];
  for (int i = 0; i < 12; ++i) base[i] = bases[16 * photo + i];
  for (int i = 0; i < 6; ++i) {
    const long long at = 6 * photo + i;
    delta[i] = deltas[at], avg[i] = moment1[at], avg_sq[i] = moment2[at];
    for (int j = 0; j < 6; ++j) direction[i][j] = directions ? directions[6 * at + j] : float(i == j);
  }
  float grad[6] = {};
  for (int view = 0; view < batch.size; ++view)
    add_gradient(base, delta, grad_world_to_cam + 16 * view, grad_centers + 3 * view,
                 batch.photo(view) == photo ? gradient_limit : 0, grad);

  float filled1 = -expm1f(step * log1pf(-rate1)), filled2 = -expm1f(step * log1pf(-rate2));
  float move[6] = {};
  for (int i = 0; i < 6; ++i) {
    float g = 0;
    for (int j = 0; j < 6; ++j) g += direction[j][i] * (grad[j] + weight_decay * delta[j]);
    avg[i] += rate1 * (g - avg[i]);
    avg_sq[i] += rate2 * (g * g - avg_sq[i]);
    float along = lr / filled1 * avg[i] * fast_reciprocal(fast_sqrt(avg_sq[i] * (1 / filled2)) + eps);
    for (int j = 0; j < 6; ++j) move[j] += direction[j][i] * along;
  }
  if (skips) return;
  steps[photo] = step;
  for (int i = 0; i < 6; ++i) {
    const long long at = 6 * photo + i;
    deltas[at] = delta[i] - move[i], moment1[at] = avg[i], moment2[at] = avg_sq[i];
  }
}
