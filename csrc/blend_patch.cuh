// What both passes of blending share: a warp walks the splats that reach its patch of a bin.
//
// The warp tests 32 of the bin's splats at a time against the patch, and blends those that reach it
// in batches of 8. A lane holds two pixels of one column.
#pragma once
#include "warp.cuh"

#ifndef WITH_DEPTH
#define WITH_DEPTH 0
#endif

constexpr int PATCH = 8, PIXELS = 2, ROW_STEP = PATCH / PIXELS, WARPS = BIN * BIN / (PATCH * PATCH);
constexpr int BATCH = 8, CHANNELS = 3 + WITH_DEPTH;

// A splat made ready for the inner loop: log2(alpha) = xx dx² + xy dx dy + yy dy² + log_opacity.
struct alignas(16) Prepared {
    float x, y, xx, xy;
    float yy, log_opacity, color[4], per_opacity;
    int row;
};

// Through a shuffle, which tells the compiler that all lanes have the same.
__device__ __forceinline__ int warp_index() { return __shfl_sync(ALL_LANES, (int)threadIdx.x / 32, 0); }

// Or the compiler would load it only once it is known to be needed, and wait a second time.
__device__ __forceinline__ void keep_loaded(float value) {
#ifdef __CUDA_ARCH__
    asm volatile("" ::"f"(value));
#endif
}

// The block's part of `order`.
struct Bin {
    int index, start, end;
    bool is_due;

    // The grid has a layer for each class of bins. The crowded ones go first, so that the launch
    // does not end with a few of them at work on an idle GPU.
    __device__ __forceinline__ Bin(const int* starts, int overlaps) {
        const int bins = gridDim.x * gridDim.y;
        index = blockIdx.y * gridDim.x + blockIdx.x;
        start = starts[index], end = index + 1 < bins ? starts[index + 1] : overlaps;
        const int by_mean = __fdividef((float)(end - start) * bins, overlaps + 1.f);
        is_due = min(by_mean, (int)gridDim.z - 1) == gridDim.z - 1 - blockIdx.z;
    }
};

// What a splat does to one pixel. Both passes must take the same decisions, hence the intrinsics.
struct Hit {
    float dx, dy, weight;
    bool is_blended, is_clamped;
};

// Whether a batch may hold a splat whose alpha exceeds MAX_ALPHA. Few do, and the test costs.
template <bool MAY_CLAMP>
struct Opaque {};

// A lane's pixels, and how much light still reaches each, in units of 1 / LIGHT. A pixel is finished
// once that is down to MIN_TRANSMITTANCE, and the splat that took it there is not blended.
template <int LIGHT>
struct Pixels {
    static constexpr float LEAST_LIGHT = MIN_TRANSMITTANCE * LIGHT;

    const int warp = warp_index(), lane = threadIdx.x % 32;
    int left, top, x, y;  // the patch's corner and this lane's first pixel, within the tile
    float center_x, center_y[PIXELS], light[PIXELS];

    __device__ __forceinline__ Pixels(int x0, int y0, int width, int height) {
        left = blockIdx.x * BIN + warp % (BIN / PATCH) * PATCH;
        top = blockIdx.y * BIN + warp / (BIN / PATCH) * PATCH;
        x = left + lane % PATCH, y = top + lane / PATCH;
        center_x = x0 + x + 0.5f;
#pragma unroll
        for (int i = 0; i < PIXELS; ++i) {
            center_y[i] = y0 + y + i * ROW_STEP + 0.5f;
            light[i] = index(i, width, height) >= 0 ? LIGHT : 0;
        }
    }

    __device__ __forceinline__ long long index(int i, int width, int height) const {
        const int row = y + i * ROW_STEP;
        return x < width && row < height ? (long long)row * width + x : -1;
    }

    __device__ __forceinline__ bool warp_finished() const {
        return __all_sync(ALL_LANES, fmaxf(light[0], light[1]) <= LEAST_LIGHT);
    }

    template <bool MAY_CLAMP>
    __device__ __forceinline__ Hit blend(int i, const Prepared& s, Opaque<MAY_CLAMP>) {
        const float dx = s.x - center_x, dy = s.y - center_y[i];
        const float column = __fmaf_rn(__fmul_rn(s.xx, dx), dx, s.log_opacity);
        const float alpha = fast_exp2(__fmaf_rn(__fmaf_rn(s.yy, dy, __fmul_rn(s.xy, dx)), dy, column));
        const float weight = __fmul_rn(MAY_CLAMP ? fminf(alpha, MAX_ALPHA) : alpha, light[i]);
        int is_blended;
#ifdef __CUDA_ARCH__  // left to itself, the compiler spends a third instruction on the two tests
        asm("{ .reg .pred p; setp.ge.f32 p, %3, %4; @p sub.rn.f32 %0, %0, %2; setp.gt.and.f32 p, %0, %5, p; selp.s32 %1, 1, 0, p; }"
            : "+f"(light[i]), "=r"(is_blended) : "f"(weight), "f"(alpha), "f"(MIN_ALPHA), "f"(LEAST_LIGHT));
#else
        is_blended = alpha >= MIN_ALPHA && (light[i] -= weight) > LEAST_LIGHT;
#endif
        return {dx, dy, weight, is_blended != 0, MAY_CLAMP && alpha > MAX_ALPHA};
    }
};

// Calls visit(BATCH splats, Opaque), with the whole warp, for the bin's splats that reach the patch.
// Transparent ones of row -1 fill up the last batch.
//
// The FORWARD pass tests which do, and notes that for the backward pass. `reached` has a word for each
// warp and 32 splats, and a spare one for each warp and bin.
template <bool FORWARD, int LIGHT, class Visit>
__device__ __forceinline__ void for_batches(const float4* splats, const int* order, int* reached, const Bin& bin,
                                            int x0, int y0, const Pixels<LIGHT>& pixels, Visit visit) {
    constexpr int RING = 32 + BATCH;
    constexpr float SURELY_UNCLAMPED = 0.99f;  // an opacity, with room for a needle's rounding
    __shared__ Prepared rings[WARPS][RING];
    Prepared* ring = rings[pixels.warp];
    const auto wrapped = [](int place) { return place < RING ? place : place - RING; };
    const int lane = threadIdx.x % 32;
    int next = bin.start + lane, first = 0, waiting = 0;
    int row = next < bin.end ? order[next] : -1;
    int word = (bin.start / 32 + bin.index) * WARPS + pixels.warp;
    unsigned noted = FORWARD ? 0 : reached[word];
    bool may_clamp = false;
    for (; next - lane < bin.end && !pixels.warp_finished(); next += 32, word += WARPS) {
        const bool is_last = next - lane + 32 >= bin.end;
        unsigned reaching = noted;
        const ScreenSplat s = load_splat(splats, max(FORWARD || reaching >> lane & 1 ? row : 0, 0));
        const int following = next + 32 < bin.end ? order[next + 32] : -1;
        keep_loaded(s.x), keep_loaded(s.b);
        if (FORWARD) {
            const bool meets = Ellipse::of(s).meets(x0 + pixels.left, y0 + pixels.top, PATCH, PATCH);
            reaching = __ballot_sync(ALL_LANES, meets && row >= 0);
            if (lane == 0) reached[word] = reaching;
        } else if (!is_last) {
            noted = reached[word + WARPS];
        }
        const bool reaches = reaching >> lane & 1;
        const bool has_opaque = __any_sync(ALL_LANES, reaches && s.opacity > SURELY_UNCLAMPED);
        if (reaches)
            ring[wrapped(first + waiting + lanes_before(reaching, lane))] = {
                s.x, s.y, -0.5f * LOG2_E * s.xx, -LOG2_E * s.xy, -0.5f * LOG2_E * s.yy,
                fast_log2(s.opacity), {s.r, s.g, s.b, s.depth}, fast_reciprocal(s.opacity), row};
        waiting += __popc(reaching);
        if (is_last) {
            const int missing = -waiting & (BATCH - 1);
            if (lane < missing)
                ring[wrapped(first + waiting + lane)] = {0.f, 0.f, 0.f, 0.f, 0.f, -99.f, {}, 0.f, -1};
            waiting += missing;
        }
        __syncwarp();
        may_clamp |= has_opaque;
#pragma unroll 1
        for (; waiting >= BATCH; waiting -= BATCH, first = wrapped(first + BATCH)) {
            if (may_clamp) visit(ring + first, Opaque<true>());
            else visit(ring + first, Opaque<false>());
            may_clamp = has_opaque;
        }
        __syncwarp();
        row = following;
    }
}
