// Slicing bilateral grids at arbitrary points, each of which may read another grid.
//
// Grids come channel-last, [N, L, H, W, 12], so that a node is three 16-byte loads or reductions.
#include "bilagrid.cuh"

struct Point {
    Place x, y, z;
    long long node;  // of the cell's first corner; negative for a wrong index
};

// index has one entry for each `sharing` consecutive points.
__device__ inline Point find_point(long long i, float3 c, const float* xy, const long long* index,
                                   long long sharing, int N, int L, int H, int W) {
    Point p = {locate(xy[2 * i], W), locate(xy[2 * i + 1], H), locate(grey(c), L), -1};
    const long long grid = index[i / sharing];
    if (grid >= 0 && grid < N) p.node = ((grid * L + p.z.cell) * H + p.y.cell) * W + p.x.cell;
    return p;
}

// One row of the map on one level, and the derivatives of its output by the fractions in x and y.
struct Bilinear {
    float4 row;
    float by_x, by_y;
};

__device__ inline Bilinear interpolate(const float4* corner, int W, const Point& p, float3 c) {
    const float4 a = corner[0], b = corner[3], e = corner[3 * W], f = corner[3 * W + 3];
    const float4 upper = mix(a, b, p.x.fraction), lower = mix(e, f, p.x.fraction);
    const float by_x = apply(mix(b, f, p.y.fraction), c) - apply(mix(a, e, p.y.fraction), c);
    return {mix(upper, lower, p.y.fraction), by_x, apply(lower, c) - apply(upper, c)};
}

// rgb and out [count, 3]; xy [count, 2].
extern "C" __global__ void __launch_bounds__(128) scattered_forward(
    const float4* __restrict__ grids, const float* __restrict__ rgb, const float* __restrict__ xy,
    float* __restrict__ out, const long long* __restrict__ index, long long sharing,
    long long count, int N, int L, int H, int W) {
    const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    const float3 c = load3(rgb + 3 * i);
    const Point p = find_point(i, c, xy, index, sharing, N, L, H, W);
    const float4* low = grids + 3 * (p.node < 0 ? 0 : p.node);
    const float4* high = low + 3LL * H * W;
#pragma unroll
    for (int row = 0; row < 3; row++) {
        const float4 map = mix(interpolate(low + row, W, p, c).row,
                               interpolate(high + row, W, p, c).row, p.z.fraction);
        out[3 * i + row] = p.node < 0 ? not_a_number() : apply(map, c);
    }
}

__device__ inline void add_to(float4* target, float4 value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(__cvta_generic_to_global(target)), "f"(value.x), "f"(value.y), "f"(value.z),
                   "f"(value.w));
#else
    atomicAdd(&target->x, value.x);
    atomicAdd(&target->y, value.y);
    atomicAdd(&target->z, value.z);
    atomicAdd(&target->w, value.w);
#endif
}

// Writes d_rgb and, unless it is null, d_xy. Adds to d_grids [copies, N, L, H, W, 12]: blocks take
// turns over the copies, which eases contention and keeps the float32 sums short.
extern "C" __global__ void __launch_bounds__(128) scattered_backward(
    const float4* __restrict__ grids, const float* __restrict__ rgb, const float* __restrict__ xy,
    const float* __restrict__ d_out, float4* __restrict__ d_grids, float* __restrict__ d_rgb,
    float* __restrict__ d_xy, int copies, const long long* __restrict__ index, long long sharing,
    long long count, int N, int L, int H, int W) {
    __shared__ long long nodes[128];
    __shared__ float4 colours[128], gradients[128], fractions[128];
    const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;

    // A lane to a point: the gradients of its colour and coordinates.
    nodes[threadIdx.x] = -1;
    if (i < count) {
        const float3 c = load3(rgb + 3 * i), d = load3(d_out + 3 * i);
        const Point p = find_point(i, c, xy, index, sharing, N, L, H, W);
        nodes[threadIdx.x] = p.node;
        colours[threadIdx.x] = make_float4(c.x, c.y, c.z, 0);
        gradients[threadIdx.x] = make_float4(d.x, d.y, d.z, 0);
        fractions[threadIdx.x] = make_float4(p.x.fraction, p.y.fraction, p.z.fraction, 0);

        const float4* corner = grids + 3 * (p.node < 0 ? 0 : p.node);
        float d_z = p.node < 0 ? not_a_number() : 0, d_x = d_z, d_y = d_z;
        float3 d_c = make_float3(0, 0, 0);
#pragma unroll
        for (int row = 0; row < 3; row++) {
            const Bilinear low = interpolate(corner + row, W, p, c);
            const Bilinear high = interpolate(corner + 3LL * H * W + row, W, p, c);
            const float d_row = row == 0 ? d.x : row == 1 ? d.y : d.z;
            pull_row(low.row, high.row, c, p.z, d_row, d_c, d_z);
            d_x += d_row * (low.by_x + p.z.fraction * (high.by_x - low.by_x));
            d_y += d_row * (low.by_y + p.z.fraction * (high.by_y - low.by_y));
        }
        d_c = add_grey(d_c, d_z * p.z.rate);
        d_rgb[3 * i] = d_c.x;
        d_rgb[3 * i + 1] = d_c.y;
        d_rgb[3 * i + 2] = d_c.z;
        if (d_xy) {
            d_xy[2 * i] = d_x * p.x.rate;
            d_xy[2 * i + 1] = d_y * p.y.rate;
        }
    }
    __syncwarp();

    // A lane to each (corner, row), walking the warp's points. A point's reductions then fall in
    // four runs of 96 bytes, and consecutive points in one cell share them.
    const int lane = threadIdx.x % 32, first = threadIdx.x - lane;
    if (lane >= 24) return;
    const int row = lane % 3, right = lane / 3 % 2, lower = lane / 6 % 2, high = lane / 12;
    const long long copy = (long long)(blockIdx.x % copies) * N * L;
    float4* own = d_grids + 3 * (((copy + high) * H + lower) * W + right) + row;
    float4 sum = make_float4(0, 0, 0, 0);
    for (int j = first; j < first + 32; j++) {
        const long long node = nodes[j];
        if (node < 0) continue;
        const float4 f = fractions[j], c = colours[j];
        const float weight =
            (right ? f.x : 1 - f.x) * (lower ? f.y : 1 - f.y) * (high ? f.z : 1 - f.z);
        add_scaled(sum, weight * ((const float*)&gradients[j])[row], make_float3(c.x, c.y, c.z));
        if (j == first + 31 || nodes[j + 1] != node) {
            add_to(own + 3 * node, sum);
            sum = make_float4(0, 0, 0, 0);
        }
    }
}
