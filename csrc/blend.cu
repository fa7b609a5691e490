// Front-to-back alpha blending, forward and backward. Reference: ops/blend.py.
//
// A block takes a bin, and each of its warps a patch of it, on its own: the warp tests 32 of the
// bin's splats at a time against its patch and blends only those that reach it. A lane holds PIXELS
// pixels of one column. The backward pass runs front to back too: what lies behind a splat is the
// finished pixel minus what has been blended so far, so the forward pass saves nothing for it.
#include "warp.cuh"

#ifndef PIXELS
#define PIXELS 2  // 1, 2, 4 or 8
#endif
#ifndef WITH_DEPTH
#define WITH_DEPTH 0
#endif
#ifndef ABSGRAD
#define ABSGRAD 0
#endif
#ifndef WEIGHS
#define WEIGHS 0  // the backward pass also sums each splat's weight times two maps
#endif

constexpr int WARPS = BIN * BIN / (32 * PIXELS);
constexpr int PATCH_WIDTH = PIXELS > 2 ? 16 : 8, PATCH_HEIGHT = 32 * PIXELS / PATCH_WIDTH;
constexpr int ROW_STEP = 32 / PATCH_WIDTH;
constexpr int CHANNELS = 3 + WITH_DEPTH;
constexpr float LOG2_E = 1.4426950408889634f;

// A splat made ready for the inner loop: log2(alpha) = xx dx² + xy dx dy + yy dy² + log_opacity.
struct alignas(16) Staged {
    float x, y, xx, xy;
    float yy, log_opacity, per_opacity;
    int row;
    float color[4];
};

__device__ __forceinline__ float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return exp2f(x);
#endif
}

// What a splat does to one pixel. Both passes must take the same decisions, hence the intrinsics.
struct Hit {
    float dx, dy, raw_alpha, alpha, weight;  // alpha and weight are zero if it is not blended
};

// A lane's pixels, and how much light still reaches each.
struct Pixels {
    int left, top, x, y;  // the patch's corner and this lane's first pixel, within the tile
    float center_x, center_y, transmittance[PIXELS];
    float min_alpha[PIXELS];  // out of reach once a pixel is finished

    __device__ __forceinline__ Pixels(int x0, int y0, int width, int height) {
        const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
        left = blockIdx.x * BIN + warp % (BIN / PATCH_WIDTH) * PATCH_WIDTH;
        top = blockIdx.y * BIN + warp / (BIN / PATCH_WIDTH) * PATCH_HEIGHT;
        x = left + lane % PATCH_WIDTH, y = top + lane / PATCH_WIDTH;
        center_x = x0 + x + 0.5f, center_y = y0 + y + 0.5f;
#pragma unroll
        for (int i = 0; i < PIXELS; ++i) {
            transmittance[i] = 1.f, min_alpha[i] = MIN_ALPHA;
            if (index(i, width, height) < 0) finish(i);
        }
    }

    __device__ __forceinline__ long long index(int i, int width, int height) const {
        const int row = y + i * ROW_STEP;
        return x < width && row < height ? (long long)row * width + x : -1;
    }

    __device__ __forceinline__ void finish(int i) { min_alpha[i] = 2.f; }

    __device__ __forceinline__ bool warp_finished() const {
        bool finished = true;
#pragma unroll
        for (int i = 0; i < PIXELS; ++i) finished &= min_alpha[i] > 1.f;
        return __all_sync(ALL_LANES, finished);
    }

    __device__ __forceinline__ Hit blend(int i, const Staged& s) {
        const float dx = s.x - center_x, dy = s.y - (center_y + i * ROW_STEP);
        const float column = __fmaf_rn(__fmul_rn(s.xx, dx), dx, s.log_opacity);
        const float raw = fast_exp2(__fmaf_rn(__fmaf_rn(s.yy, dy, __fmul_rn(s.xy, dx)), dy, column));
        float alpha = fminf(raw, MAX_ALPHA);
        if (alpha < min_alpha[i]) alpha = 0.f;
        if (__fmaf_rn(-alpha, transmittance[i], transmittance[i]) <= MIN_TRANSMITTANCE)
            alpha = 0.f, finish(i);
        const float weight = __fmul_rn(alpha, transmittance[i]);
        transmittance[i] = __fmaf_rn(-alpha, transmittance[i], transmittance[i]);
        return {dx, dy, raw, alpha, weight};
    }
};

// Calls visit(splat), with the whole warp, for the bin's splats that reach the warp's patch.
template <class Visit>
__device__ __forceinline__ void for_splats(const float4* splats, const int* starts, const int* order,
                                           int overlaps, int x0, int y0, const Pixels& pixels,
                                           Visit visit) {
    __shared__ Staged all_staged[WARPS][32];
    Staged* staged = all_staged[threadIdx.x / 32];
    const int lane = threadIdx.x % 32, bin = blockIdx.y * gridDim.x + blockIdx.x;
    const int end = bin + 1 < gridDim.x * gridDim.y ? starts[bin + 1] : overlaps;
    int next = starts[bin] + lane;
    int row = next < end ? order[next] : -1;
    for (; next - lane < end && !pixels.warp_finished(); next += 32) {
        const ScreenSplat s = load_splat(splats, max(row, 0));
        const int following = next + 32 < end ? order[next + 32] : -1;
        const bool reaches = row >= 0 && Ellipse::of(s).meets(x0 + pixels.left, y0 + pixels.top,
                                                              PATCH_WIDTH, PATCH_HEIGHT);
        const unsigned reaching = __ballot_sync(ALL_LANES, reaches);
        if (reaches)
            staged[__popc(reaching & ((1u << lane) - 1))] = {
                s.x, s.y, -0.5f * LOG2_E * s.xx, -LOG2_E * s.xy, -0.5f * LOG2_E * s.yy,
                __log2f(s.opacity), __fdividef(1.f, s.opacity), row, {s.r, s.g, s.b, s.depth}};
        __syncwarp();
        const int count = __popc(reaching);
#pragma unroll 2
        for (int i = 0; i < count; ++i) visit(Staged(staged[i]));
        __syncwarp();
        row = following;
    }
}

// The grid is the tile's bins; (x0, y0) is the tile's corner in the splats' coordinates.
extern "C" __global__ void __launch_bounds__(32 * WARPS) blend_forward(
    const float4* splats, const int* starts, const int* order, int overlaps, int x0, int y0,
    int width, int height, float* rgb, float* alpha, float* depth) {
    Pixels pixels(x0, y0, width, height);
    float sums[PIXELS][CHANNELS] = {};
    for_splats(splats, starts, order, overlaps, x0, y0, pixels, [&](const Staged& s) {
#pragma unroll
        for (int i = 0; i < PIXELS; ++i) {
            const float weight = pixels.blend(i, s).weight;
#pragma unroll
            for (int c = 0; c < CHANNELS; ++c) sums[i][c] += weight * s.color[c];
        }
    });
#pragma unroll
    for (int i = 0; i < PIXELS; ++i) {
        const long long pixel = pixels.index(i, width, height);
        if (pixel < 0) continue;
#pragma unroll
        for (int c = 0; c < 3; ++c) rgb[3 * pixel + c] = sums[i][c];
        alpha[pixel] = 1.f - pixels.transmittance[i];
        if (WITH_DEPTH) depth[pixel] = sums[i][CHANNELS - 1];
    }
}

// Adds to the screen gradients `into`. d_depth may be null. With WEIGHS, also to `weighed`.
extern "C" __global__ void __launch_bounds__(32 * WARPS) blend_backward(
    const float4* splats, const int* starts, const int* order, int overlaps, int x0, int y0,
    int width, int height, const float* rgb, const float* alpha, const float* depth,
    const float* d_rgb, const float* d_alpha, const float* d_depth, float* into,
    const float2* maps, float* weighed) {
    constexpr int GRADS = 6 + CHANNELS + 2 * ABSGRAD, SUMS = GRADS + 2 * WEIGHS;
    Pixels pixels(x0, y0, width, height);
    // `behind` is the loss's share, to first order, of the splats not yet blended.
    float d_color[PIXELS][CHANNELS] = {}, d_coverage[PIXELS] = {}, behind[PIXELS] = {};
    float2 map[PIXELS] = {};
#pragma unroll
    for (int i = 0; i < PIXELS; ++i) {
        const long long pixel = pixels.index(i, width, height);
        if (pixel < 0) continue;
        d_coverage[i] = d_alpha[pixel];
        behind[i] = d_coverage[i] * alpha[pixel];
        if (WEIGHS) map[i] = maps[pixel];
        bool matters = d_coverage[i] != 0.f || map[i].x != 0.f || map[i].y != 0.f;
#pragma unroll
        for (int c = 0; c < CHANNELS; ++c) {
            d_color[i][c] = c < 3 ? d_rgb[3 * pixel + c] : d_depth ? d_depth[pixel] : 0.f;
            behind[i] += d_color[i][c] * (c < 3 ? rgb[3 * pixel + c] : depth[pixel]);
            matters |= d_color[i][c] != 0.f;
        }
        if (!matters) pixels.finish(i);  // halo and masked pixels
    }

    // Each lane ends up with one column of the gradient, and applies that column's constant.
    const int lane = threadIdx.x % 32, held = folded_index<SUMS>(lane);
    const int column = held < 6 + CHANNELS ? held : held + 4 - CHANNELS;
    const bool holds_weight = WEIGHS && held >= GRADS;
    float* const first_row = holds_weight ? weighed + held - GRADS : into + column;
    const long long row_length = holds_weight ? 2 : 12;
    const float factor = holds_weight               ? 1.f
                         : column < 2 || column >= 10 ? 1.f / LOG2_E
                         : column == 3              ? -1.f
                         : column < 5               ? -0.5f
                                                    : 1.f;
    for_splats(splats, starts, order, overlaps, x0, y0, pixels, [&](const Staged& s) {
        float sums[SUMS] = {}, total = 0.f, by_dy = 0.f, dx = 0.f;
#pragma unroll
        for (int i = 0; i < PIXELS; ++i) {
            const Hit hit = pixels.blend(i, s);
            float gain = d_coverage[i];
#pragma unroll
            for (int c = 0; c < CHANNELS; ++c) {
                gain += d_color[i][c] * s.color[c];
                sums[6 + c] += d_color[i][c] * hit.weight;
            }
            gain *= hit.weight;
            behind[i] -= gain;
            float d_log_alpha = gain - behind[i] * __fdividef(hit.alpha, 1.f - hit.alpha);
            if (hit.raw_alpha > MAX_ALPHA) d_log_alpha = 0.f;
            dx = hit.dx;
            total += d_log_alpha;
            by_dy += d_log_alpha * hit.dy;
            sums[4] += d_log_alpha * hit.dy * hit.dy;
            if (ABSGRAD) {
                sums[GRADS - 2] += fabsf(d_log_alpha * (2.f * s.xx * dx + s.xy * hit.dy));
                sums[GRADS - 1] += fabsf(d_log_alpha * (2.f * s.yy * hit.dy + s.xy * dx));
            }
            if (WEIGHS) sums[SUMS - 2] += hit.weight * map[i].x, sums[SUMS - 1] += hit.weight * map[i].y;
        }
        const float by_dx = total * dx;
        sums[0] = 2.f * s.xx * by_dx + s.xy * by_dy;
        sums[1] = 2.f * s.yy * by_dy + s.xy * by_dx;
        sums[2] = by_dx * dx;
        sums[3] = by_dy * dx;
        sums[5] = total * s.per_opacity;
        const float sum = warp_fold(sums, lane);
        if (held >= 0 && sum != 0.f) atomicAdd(first_row + row_length * s.row, factor * sum);
    });
}
