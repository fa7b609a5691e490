// Total variation of bilateral grids, and the Adam step that includes it.
//
// A volume is one channel of one grid, [L, H, W]. `kx`, `ky` and `kz` are one over the number of
// neighbouring pairs along each axis.
#include "staged.cuh"
#include "warp.cuh"

#ifndef RUN
#define RUN 4  // consecutive values that a thread loads at once; divides W
#endif

struct alignas(4 * RUN) Run {
    float at[RUN];
};

// The sum over the block, in its first thread. Call it once between barriers.
__device__ inline float block_sum(float value) {
    __shared__ float warps[32];
    value = warp_sum(value);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    if (threadIdx.x == 0)
        for (int warp = 1; warp < blockDim.x / 32; warp++) value += warps[warp];
    return value;
}

// A thread's run on level 0, from which it climbs, and the way to each neighbour. At a border
// that way is 0, so that the difference vanishes without a branch.
struct Column {
    bool inside;
    long long start;
    int left, right, up, down;
};

__device__ inline Column find_column(long long volumes, int L, int H, int W) {
    const long long first = ((long long)blockIdx.x * blockDim.x + threadIdx.x) * RUN;
    const long long volume = first / (H * W);
    const int in_plane = first - volume * H * W, y = in_plane / W, x = in_plane - y * W;
    return {volume < volumes, volume * L * H * W + in_plane, x > 0 ? -1 : 0,
            x + RUN < W ? RUN : RUN - 1, y > 0 ? -W : 0, y + 1 < H ? W : 0};
}

__device__ inline Run load_run(const float* p) { return *(const Run*)p; }

// Writes each block's share to sums [blocks].
extern "C" __global__ void __launch_bounds__(256) variation_forward(
    const float* __restrict__ grids, float* __restrict__ sums, long long volumes, int L, int H,
    int W, float kz, float ky, float kx) {
    const Column column = find_column(volumes, L, H, W);
    float along_x = 0, along_y = 0, along_z = 0;
    if (column.inside) {
        const float* p = grids + column.start;
        Run below = load_run(p);
#pragma unroll 4
        for (int level = 0; level < L; level++, p += H * W) {
            const Run here = load_run(p), down = load_run(p + column.down);
            const float right = p[column.right];
#pragma unroll
            for (int i = 0; i < RUN; i++) {
                const float dx = (i + 1 < RUN ? here.at[(i + 1) % RUN] : right) - here.at[i];
                const float dy = down.at[i] - here.at[i], dz = below.at[i] - here.at[i];
                along_x += dx * dx;
                along_y += dy * dy;
                along_z += dz * dz;
            }
            below = here;
        }
    }
    const float sum = block_sum(kx * along_x + ky * along_y + kz * along_z);
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

extern "C" __global__ void __launch_bounds__(256) variation_backward(
    const float* __restrict__ grids, const float* __restrict__ d_total,
    float* __restrict__ d_grids, long long volumes, int L, int H, int W, float kz, float ky,
    float kx) {
    const Column column = find_column(volumes, L, H, W);
    if (!column.inside) return;
    const float scale = 2 * *d_total;
    const float* p = grids + column.start;
    float* out = d_grids + column.start;
    Run here = load_run(p), below = here;
#pragma unroll 4
    for (int level = 0; level < L; level++, p += H * W, out += H * W) {
        const Run above = load_run(level + 1 < L ? p + H * W : p);
        const Run up = load_run(p + column.up), down = load_run(p + column.down);
        const float left = p[column.left], right = p[column.right];
        Run result;
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            const float v = here.at[i];
            const float before = i > 0 ? here.at[(i + RUN - 1) % RUN] : left;
            const float after = i + 1 < RUN ? here.at[(i + 1) % RUN] : right;
            result.at[i] = scale * (kx * ((v - before) + (v - after)) +
                                    ky * ((v - up.at[i]) + (v - down.at[i])) +
                                    kz * ((v - below.at[i]) + (v - above.at[i])));
        }
        *(Run*)out = result;
        below = here;
        here = above;
    }
}

// Block 12 g + c steps channel c of grid first + g; see `adam_step` in reference.py. Here the k
// include the weight of total variation. gradient [G, 12, L, H, W] is overwritten, and the
// weighted variation is added to total. With one grid, old_drift may be drift itself.
extern "C" __global__ void __launch_bounds__(1024) adam_step(
    float* grids, float* exp_avg, float* exp_avg_sq, float* steps, float* drift,
    const float* old_drift, float* gradient, float* total, const float* skip, Staged<int> first,
    int P, int L, int H, int W, float kz, float ky, float kx, Staged<float> staged_lr,
    float log_beta1, float log_beta2, float eps) {
    const float lr = staged_lr.get();
    const int size = L * H * W, channel = blockIdx.x % 12;
    const long long volume = 12LL * first.get() + blockIdx.x;
    grids += volume * size;
    exp_avg += volume * size;
    exp_avg_sq += volume * size;
    gradient += (long long)blockIdx.x * size;
    drift += (long long)channel * size;
    old_drift += (long long)channel * size;
    const float count = steps[volume] + 1;

    float variation = 0;
    for (int i = threadIdx.x; i < size; i += blockDim.x) {
        const float v = grids[i];
        float slope = 0;
        const auto pair_up = [&](int at, int nodes, int stride, float k) {
            const float back = at > 0 ? v - grids[i - stride] : 0;
            const float ahead = at + 1 < nodes ? v - grids[i + stride] : 0;
            variation += k * ahead * ahead;
            slope += 2 * k * (back + ahead);
        };
        pair_up(i % W, W, 1, kx);
        pair_up(i / W % H, H, W, ky);
        pair_up(i / (H * W), L, H * W, kz);
        gradient[i] += slope;
    }
    variation = block_sum(variation);
    if (threadIdx.x == 0) atomicAdd(total, variation);
    __syncthreads();
    if (*skip != 0) return;

    const float take1 = -expm1f(log_beta1), bias1 = -expm1f(count * log_beta1);
    const float take2 = -expm1f(log_beta2), bias2 = -expm1f(count * log_beta2);
    for (int i = threadIdx.x; i < size; i += blockDim.x) {
        const float g = gradient[i];
        const float m = exp_avg[i] = (1 - take1) * exp_avg[i] + take1 * g;
        const float v = exp_avg_sq[i] = (1 - take2) * exp_avg_sq[i] + take2 * g * g;
        const float move = -lr * (m / bias1) / (sqrtf(v / bias2) + eps) - old_drift[i];
        grids[i] += move;
        atomicAdd(drift + i, move / P);
    }
    if (threadIdx.x == 0) steps[volume] = count;
}
