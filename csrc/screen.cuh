// Screen splats and warp helpers. splatlab/ops/screen.py defines the same layout and constants.
#pragma once
#include "fast_math.cuh"

constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr int BIN = 16;  // side of a bin in pixels
constexpr float MIN_ALPHA = 1.f / 255.f;
constexpr float MAX_ALPHA = 0.999f;
constexpr float MIN_TRANSMITTANCE = 1e-4f;
constexpr float HIDDEN_TRANSMITTANCE = 1.f / 255.f;

using Key = unsigned long long;  // of a splat in a bin: its depth, and then its row

// A gradient has the same layout, with the absolute gradient of (x, y) in place of the radii.
struct alignas(16) ScreenSplat {
    float x, y, xx, xy;
    float yy, opacity, r, g;
    float b, depth, radius_x, radius_y;
};

__device__ __forceinline__ ScreenSplat load_splat(const float4* splats, long long row) {
    const float4 a = splats[3 * row], b = splats[3 * row + 1], c = splats[3 * row + 2];
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w, c.x, c.y, c.z, c.w};
}

__device__ __forceinline__ void store_splat(float4* splats, long long row, const ScreenSplat& s) {
    splats[3 * row] = make_float4(s.x, s.y, s.xx, s.xy);
    splats[3 * row + 1] = make_float4(s.yy, s.opacity, s.r, s.g);
    splats[3 * row + 2] = make_float4(s.b, s.depth, s.radius_x, s.radius_y);
}

__device__ __forceinline__ float clamped(float value, float low, float high) {
    return fminf(fmaxf(value, low), high);
}

// Where a splat's alpha reaches MIN_ALPHA.
//
// Two kernels that test the same rectangle must agree, so every rounding is spelt out and the
// compiler has no choice of what to fuse.
struct Ellipse {
    float x, y, xx, xy, yy, limit;

    __device__ static Ellipse of(const ScreenSplat& s) {
        constexpr float LN_255 = 5.5412635f;
        // The margin covers the rounding of alpha itself.
        const float limit = __fmaf_rn(2.f / LOG2_E, fast_log2(s.opacity), 2.f * LN_255 + 0.01f);
        return {s.x, s.y, s.xx, s.xy, s.yy, limit};
    }

    __device__ float distance(float dx, float dy) const {
        const float along = __fmaf_rn(__fmul_rn(2.f, xy), dy, __fmul_rn(xx, dx));
        return __fmaf_rn(along, dx, __fmul_rn(__fmul_rn(yy, dy), dy));
    }

    // The nearest pixel centre of a rectangle lies on one of the two edges that face the mean.
    __device__ bool meets(int left, int top, int width, int height) const {
        const float x0 = __fadd_rn(left + 0.5f, -x), x1 = __fadd_rn(x0, width - 1.f);
        const float y0 = __fadd_rn(top + 0.5f, -y), y1 = __fadd_rn(y0, height - 1.f);
        const float near_x = clamped(0.f, x0, x1), near_y = clamped(0.f, y0, y1);
        const float best_y = clamped(__fmul_rn(__fmul_rn(-xy, near_x), fast_reciprocal(yy)), y0, y1);
        const float best_x = clamped(__fmul_rn(__fmul_rn(-xy, near_y), fast_reciprocal(xx)), x0, x1);
        return fminf(distance(near_x, best_y), distance(best_x, near_y)) <= limit;
    }
};
