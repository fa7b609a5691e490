// The pixels that a warp blends, and what a splat does to them.
//
// A warp takes one patch, or two side by side that each have their own lanes and splats. Within a patch,
// a splat is a polynomial about the patch's middle. Patches lie on one lattice wherever a tile begins,
// so a pixel comes out the same in any tile.
#pragma once
#include "warp.cuh"

#ifndef WITH_DEPTH
#define WITH_DEPTH 0
#endif
#ifndef PIXELS
#define PIXELS 2  // of a lane: 2 or 4
#endif

constexpr int PATCH = 8, LANES = PATCH * PATCH / PIXELS, PATCHES = 32 / LANES, PAIRS = PIXELS / 2;
constexpr int CHANNELS = 3 + WITH_DEPTH;
constexpr int BIN_COLUMNS = BIN / (PATCH * PATCHES), BIN_ROWS = BIN / PATCH;  // of blocks

// Alpha has a unit in which MIN_ALPHA is the smallest normal float. `fast_exp2` flushes anything less to
// zero, which spares every pixel a test. Light starts at the inverse, so a weight's unit is MIN_ALPHA.
constexpr float FULL_LIGHT = 0x1p126f, ALPHA_UNIT = MIN_ALPHA * FULL_LIGHT, LOG2_ALPHA_UNIT = 118.0056466f;
constexpr float WEIGHT_UNIT = MIN_ALPHA;

// A patch has 32 pairs of pixels. Each lies at (x, -y) and (x, y) from the middle.
__device__ __forceinline__ float2 place_of_pair(int pair) {
    return make_float2(pair / (PATCH / 2) - (PATCH - 1) / 2.f, pair % (PATCH / 2) + 0.5f);
}

// log2(alpha) = one + x X + y Y + xx X² + xy X Y + yy Y², at (X, Y) from the middle of a patch.
// Both passes must take the same decisions, so here and in `Pixels` every rounding is spelt out.
struct Prepared {
    float one, x, y, xx, xy, yy, color[4];

    // The splat's own x and y count from the middle.
    __device__ __forceinline__ static Prepared of(const ScreenSplat& s) {
        const float xx = __fmul_rn(-0.5f * LOG2_E, s.xx), yy = __fmul_rn(-0.5f * LOG2_E, s.yy);
        const float xy = __fmul_rn(-LOG2_E, s.xy);
        const float x = -__fmaf_rn(__fmul_rn(2.f, xx), s.x, __fmul_rn(xy, s.y));
        const float y = -__fmaf_rn(__fmul_rn(2.f, yy), s.y, __fmul_rn(xy, s.x));
        const float one = __fmaf_rn(-0.5f, __fmaf_rn(x, s.x, __fmul_rn(y, s.y)), fast_log2(s.opacity));
        return {__fsub_rn(one, LOG2_ALPHA_UNIT), x, y, xx, xy, yy, {s.r, s.g, s.b, s.depth}};
    }
};

struct Hit {
    float weight;
    bool is_blended, is_clamped;
};

// Whether a splat may be so opaque that its alpha exceeds MAX_ALPHA, or takes a pixel from above
// HIDDEN_TRANSMITTANCE to MIN_TRANSMITTANCE. Few are, and the tests cost.
template <bool MAY_BE>
struct Opaque {};
constexpr float SURELY_NOT_OPAQUE = 0.97f;  // an opacity, with room for a needle's rounding

// A tile of the image, in the splats' coordinates. Its bins begin on the lattice of patches.
struct Frame {
    int x0, y0, width, height;
};

// A lane's pixels, which are pairs in one column, and how much light still reaches each. A pixel is
// finished once that is down to MIN_TRANSMITTANCE, and the splat that took it there is not blended.
// With SKIPS, it is also finished behind the splat that takes it down to HIDDEN_TRANSMITTANCE.
template <bool SKIPS>
struct Pixels {
    static constexpr float LEAST_LIGHT = MIN_TRANSMITTANCE * FULL_LIGHT, MOST_ALPHA = MAX_ALPHA / ALPHA_UNIT;
    static constexpr float LAST_LIGHT = SKIPS ? HIDDEN_TRANSMITTANCE * FULL_LIGHT : LEAST_LIGHT;

    const int lane = threadIdx.x, patch = lane / LANES;
    int left, top;  // of the warp's first patch
    float x, y[PAIRS], light[PIXELS];

    __device__ __forceinline__ explicit Pixels(const Frame& frame) {
        left = (frame.x0 & -PATCH) + blockIdx.x * PATCHES * PATCH, top = (frame.y0 & -PATCH) + blockIdx.y * PATCH;
#pragma unroll
        for (int i = 0; i < PIXELS; ++i) {
            const float2 place = place_of_pair(lane % LANES * PAIRS + i / 2);
            x = place.x, y[i / 2] = place.y;
            light[i] = index(i, frame) >= 0 ? FULL_LIGHT : 0.f;
        }
    }

    __device__ __forceinline__ float2 place(int i) const { return make_float2(x, i % 2 ? y[i / 2] : -y[i / 2]); }

    __device__ __forceinline__ float2 middle() const {
        return make_float2(left + patch * PATCH + PATCH / 2, top + PATCH / 2);
    }

    // In the tile, or -1 outside it.
    __device__ __forceinline__ long long index(int i, const Frame& frame) const {
        const unsigned column = left + patch * PATCH + (int)(place(i).x + PATCH / 2) - frame.x0;
        const unsigned row = top + (int)(place(i).y + PATCH / 2) - frame.y0;
        return column < frame.width && row < frame.height ? (long long)row * frame.width + column : -1;
    }

    __device__ __forceinline__ unsigned unfinished_lanes() const {
        float most = light[0];
#pragma unroll
        for (int i = 1; i < PIXELS; ++i) most = fmaxf(most, light[i]);
        return __ballot_sync(ALL_LANES, most > LAST_LIGHT);
    }

    template <bool OPAQUE>
    __device__ __forceinline__ Hit blend(int i, const Prepared& s, Opaque<OPAQUE>) {
        const float column = __fmaf_rn(__fmaf_rn(s.xx, x, s.x), x, s.one);
        const float pair = __fmaf_rn(s.yy, y[i / 2] * y[i / 2], column);
        const float alpha = fast_exp2(__fmaf_rn(__fmaf_rn(s.xy, x, s.y), place(i).y, pair));
        const float weight = __fmul_rn(OPAQUE ? fminf(alpha, MOST_ALPHA) : alpha, light[i]);
        const bool is_reached = !SKIPS || light[i] > LAST_LIGHT;
        light[i] = __fmaf_rn(weight, -ALPHA_UNIT, light[i]);
        return {weight, is_reached && (SKIPS && !OPAQUE || light[i] > LEAST_LIGHT), OPAQUE && alpha > MOST_ALPHA};
    }
};
