// Front-to-back alpha blending, forward and backward. Reference: ops/blend.py.
//
// A block takes a bin, and each of its warps a patch of it, on its own: the warp tests 32 of the
// bin's splats at a time against its patch and blends only those that reach it. A lane holds PIXELS
// pixels of one column. The backward pass runs front to back too: what lies behind a splat is the
// finished pixel minus what has been blended so far, so the forward pass saves nothing for it.
#include "staged.cuh"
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
#ifndef BATCHED
#define BATCHED 0  // the backward pass sums 8 splats at a time, through shared memory
#endif

constexpr int WARPS = BIN * BIN / (32 * PIXELS);
constexpr int PATCH_WIDTH = PIXELS > 2 ? 16 : 8, PATCH_HEIGHT = 32 * PIXELS / PATCH_WIDTH;
constexpr int ROW_STEP = 32 / PATCH_WIDTH;
constexpr int CHANNELS = 3 + WITH_DEPTH;
constexpr float LOG2_E = 1.4426950408889634f;

// A splat made ready for the inner loop: log2(alpha) = xx dx² + xy dx dy + yy dy² + log_opacity.
struct alignas(16) Prepared {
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

// alpha / (1 - alpha), where a quotient would spend instructions on denormals.
__device__ __forceinline__ float odds(float alpha) {
    float rest = 1.f - alpha;
#if defined(__CUDA_ARCH__) && BATCHED
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(rest));
    return alpha * rest;
#else
    return __fdividef(alpha, rest);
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

    __device__ __forceinline__ Hit blend(int i, const Prepared& s) {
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
template <int UNROLLED, class Visit>
__device__ __forceinline__ void for_splats(const float4* splats, const int* starts, const int* order,
                                           Staged<int> overlaps, int x0, int y0,
                                           const Pixels& pixels, Visit visit) {
    __shared__ Prepared all_prepared[WARPS][32];
    Prepared* prepared = all_prepared[threadIdx.x / 32];
    const int lane = threadIdx.x % 32, bin = blockIdx.y * gridDim.x + blockIdx.x;
    const int end = bin + 1 < gridDim.x * gridDim.y ? starts[bin + 1] : overlaps.get();
    int next = starts[bin] + lane;
    int row = next < end ? order[next] : -1;
    for (; next - lane < end && !pixels.warp_finished(); next += 32) {
        const ScreenSplat s = load_splat(splats, max(row, 0));
        const int following = next + 32 < end ? order[next + 32] : -1;
        const bool reaches = row >= 0 && Ellipse::of(s).meets(x0 + pixels.left, y0 + pixels.top,
                                                              PATCH_WIDTH, PATCH_HEIGHT);
        const unsigned reaching = __ballot_sync(ALL_LANES, reaches);
        if (reaches)
            prepared[__popc(reaching & ((1u << lane) - 1))] = {
                s.x, s.y, -0.5f * LOG2_E * s.xx, -LOG2_E * s.xy, -0.5f * LOG2_E * s.yy,
                __log2f(s.opacity), __fdividef(1.f, s.opacity), row, {s.r, s.g, s.b, s.depth}};
        __syncwarp();
        const int count = __popc(reaching);
#pragma unroll UNROLLED
        for (int i = 0; i < count; ++i) visit(Prepared(prepared[i]));
        __syncwarp();
        row = following;
    }
}

// The grid is the tile's bins; (x0, y0) is the tile's corner in the splats' coordinates.
extern "C" __global__ void __launch_bounds__(32 * WARPS) blend_forward(
    const float4* splats, const int* starts, const int* order, Staged<int> overlaps, int x0, int y0,
    int width, int height, float* rgb, float* alpha, float* depth) {
    Pixels pixels(x0, y0, width, height);
    float sums[PIXELS][CHANNELS] = {};
    for_splats<2>(splats, starts, order, overlaps, x0, y0, pixels, [&](const Prepared& s) {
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

#if BATCHED
// Summing a splat's gradient over the warp costs nearly as much as finding it. So the lanes leave
// each pixel's weight and slope in shared memory, and after 8 splats they change roles: a lane takes
// one splat and two rows of the patch, and only 4 lanes have to add up.
struct Batch {
    static_assert(PIXELS == 2, "a batch has the layout of 8x8 pixels");
    static constexpr int SIZE = 8;

    struct Shared {
        float4 hits[SIZE][32 + 1];  // by lane; the padding keeps both roles free of bank conflicts
        float4 factors[PIXELS][32];  // d_rgb and the first map
        float2 second_maps[WEIGHS ? 32 : 1], d_depths[WITH_DEPTH ? 32 : 1];
    };

    Shared& shared;
    const int lane = threadIdx.x % 32, slot = lane % SIZE;
    const float left_x, upper_y;  // the centre of the first pixel that this lane sums
    float *const into, *const weighed;
    int count = 0;
    Prepared own;  // in this lane's slot

    __device__ static Shared& of_warp() {
        __shared__ Shared all[WARPS];
        return all[threadIdx.x / 32];
    }

    __device__ __forceinline__ Batch(const Pixels& pixels, const float (&d_color)[PIXELS][CHANNELS],
                                     const float2 (&map)[PIXELS], float* into, float* weighed)
        : shared(of_warp()), left_x(pixels.center_x - slot), upper_y(pixels.center_y), into(into),
          weighed(weighed), own{} {
#pragma unroll
        for (int i = 0; i < PIXELS; ++i)
            shared.factors[i][lane] = make_float4(d_color[i][0], d_color[i][1], d_color[i][2], map[i].x);
        if (WEIGHS) shared.second_maps[lane] = make_float2(map[0].y, map[1].y);
        if (WITH_DEPTH)
            shared.d_depths[lane] = make_float2(d_color[0][CHANNELS - 1], d_color[1][CHANNELS - 1]);
    }

    // `hits` holds the weight and the slope of each of this lane's two pixels.
    __device__ __forceinline__ void add(const Prepared& s, float4 hits) {
        shared.hits[count][lane] = hits;
        if (count == slot) own = s;
        if (++count == SIZE) flush();
    }

    __device__ __forceinline__ void flush() {
        __syncwarp();
        const int first = lane - slot;
        const float dys[PIXELS] = {own.y - upper_y, own.y - (upper_y + ROW_STEP)};
        float sums[16] = {};  // a screen gradient, and the two weighed maps
        float totals[PIXELS] = {}, by_dx[PIXELS] = {};
#pragma unroll 2  // more would spill registers
        for (int x = 0; x < PATCH_WIDTH; ++x) {
            const float4 hits = shared.hits[slot][first + x];
            const float2 second_maps = shared.second_maps[WEIGHS ? first + x : 0];
            const float2 d_depths = shared.d_depths[WITH_DEPTH ? first + x : 0];
            const float dx = own.x - (left_x + x);
            sums[2] += (hits.y + hits.w) * dx * dx;
#pragma unroll
            for (int i = 0; i < PIXELS; ++i) {
                const float weight = i ? hits.z : hits.x, slope = i ? hits.w : hits.y;
                const float4 factors = shared.factors[i][first + x];
                totals[i] += slope, by_dx[i] += slope * dx;
                sums[6] += weight * factors.x, sums[7] += weight * factors.y, sums[8] += weight * factors.z;
                if (WITH_DEPTH) sums[9] += weight * (i ? d_depths.y : d_depths.x);
                if (ABSGRAD) {
                    sums[10] += fabsf(slope) * fabsf(__fmaf_rn(2.f * own.xx, dx, own.xy * dys[i]));
                    sums[11] += fabsf(slope) * fabsf(__fmaf_rn(own.xy, dx, 2.f * own.yy * dys[i]));
                }
                if (WEIGHS) sums[12] += weight * factors.w;
                if (WEIGHS) sums[13] += weight * (i ? second_maps.y : second_maps.x);
            }
        }
        const float along_x = by_dx[0] + by_dx[1], along_y = totals[0] * dys[0] + totals[1] * dys[1];
        sums[0] = (2.f * own.xx * along_x + own.xy * along_y) * (1.f / LOG2_E);
        sums[1] = (2.f * own.yy * along_y + own.xy * along_x) * (1.f / LOG2_E);
        sums[2] *= -0.5f;
        sums[3] = -(by_dx[0] * dys[0] + by_dx[1] * dys[1]);
        sums[4] = -0.5f * (totals[0] * dys[0] * dys[0] + totals[1] * dys[1] * dys[1]);
        sums[5] = (totals[0] + totals[1]) * own.per_opacity;
        sums[10] *= 1.f / LOG2_E, sums[11] *= 1.f / LOG2_E;

        // A splat's 4 lanes add to neighbouring columns, which is one transaction.
        const bool upper = lane & 16, odd = lane & 8;
#pragma unroll
        for (int column = 0; column < 12 + 4 * WEIGHS; column += 4) {
            const float* four = sums + column;
            const auto fold = [](bool second, float a, float b, int offset) {
                return (second ? b : a) + __shfl_xor_sync(ALL_LANES, second ? a : b, offset);
            };
            const float sum = fold(odd, fold(upper, four[0], four[2], 16), fold(upper, four[1], four[3], 16), 8);
            float* row = column < 12 ? into + 12ll * own.row + column : weighed + 2ll * own.row;
            if (slot < count && sum != 0.f) atomicAdd(row + lane / SIZE, sum);
        }
        count = 0;
        __syncwarp();
    }
};
#endif

// Adds to the screen gradients `into`. d_depth may be null. With WEIGHS, also to `weighed`.
extern "C" __global__ void __launch_bounds__(32 * WARPS, BATCHED ? 7 : 0) blend_backward(
    const float4* splats, const int* starts, const int* order, Staged<int> overlaps, int x0, int y0,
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

    // The gradient of the loss in the logarithm of a splat's alpha at one pixel.
    const auto slope = [&](int i, const Prepared& s, const Hit& hit) {
        float gain = d_coverage[i];
#pragma unroll
        for (int c = 0; c < CHANNELS; ++c) gain += d_color[i][c] * s.color[c];
        gain *= hit.weight;
        behind[i] -= gain;
        const float d_log_alpha = gain - behind[i] * odds(hit.alpha);
        return hit.raw_alpha > MAX_ALPHA ? 0.f : d_log_alpha;
    };

#if BATCHED
    Batch batch(pixels, d_color, map, into, weighed);
    for_splats<1>(splats, starts, order, overlaps, x0, y0, pixels, [&](const Prepared& s) {
        const Hit upper = pixels.blend(0, s), lower = pixels.blend(1, s);
        batch.add(s, make_float4(upper.weight, slope(0, s, upper), lower.weight, slope(1, s, lower)));
    });
    batch.flush();
#else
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
    for_splats<2>(splats, starts, order, overlaps, x0, y0, pixels, [&](const Prepared& s) {
        float sums[SUMS] = {}, total = 0.f, by_dy = 0.f, dx = 0.f;
#pragma unroll
        for (int i = 0; i < PIXELS; ++i) {
            const Hit hit = pixels.blend(i, s);
            const float d_log_alpha = slope(i, s, hit);
#pragma unroll
            for (int c = 0; c < CHANNELS; ++c) sums[6 + c] += d_color[i][c] * hit.weight;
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
#endif
}
