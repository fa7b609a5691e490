// What the bilateral-grid kernels share. splatlab/ops/bilagrid/reference.py defines the maths.
#pragma once
#include "warp.cuh"

constexpr float GREY_R = 0.299f, GREY_G = 0.587f, GREY_B = 0.114f;

// What a pixel with a wrong grid index, or of a patch outside its photo, comes out as.
__device__ inline float not_a_number() { return __int_as_float(0x7fffffff); }

// In this form a neutral colour's grey is exact, so white lies on the last level.
__device__ inline float grey(float3 c) { return c.y + GREY_R * (c.x - c.y) + GREY_B * (c.z - c.y); }

// A coordinate on one axis of the grid.
struct Place {
    float position;  // in nodes
    int cell;
    float fraction;
    float rate;  // d position / d coordinate: zero outside the grid and on a cell boundary
};

__device__ inline Place locate(float coordinate, int nodes) {
    const float last = nodes - 1;
    const float position = __saturatef(coordinate) * last;  // NaN becomes 0: never a stray read
    const float below = floorf(position), cell = fminf(below, last - 1);
    return {position, (int)cell, position - cell, position == below ? 0.f : last};
}

__device__ inline float4 mix(float4 a, float4 b, float t) {
    const float s = 1 - t;
    return make_float4(s * a.x + t * b.x, s * a.y + t * b.y, s * a.z + t * b.z, s * a.w + t * b.w);
}

// One row of an affine map, applied to a colour.
__device__ inline float apply(float4 row, float3 c) {
    return row.w + row.x * c.x + row.y * c.y + row.z * c.z;
}

__device__ inline void add_scaled(float4& sum, float scale, float3 c) {
    sum.x += scale * c.x;
    sum.y += scale * c.y;
    sum.z += scale * c.z;
    sum.w += scale;
}

// Add what one row of the map gives the colour's gradient: directly, and through its grey.
// `low` and `high` are that row at the levels on either side, and `d` is its output's gradient.
__device__ inline void pull_row(float4 low, float4 high, float3 c, const Place& z, float d,
                                float3& d_rgb, float& d_position) {
    const float4 rise = make_float4(high.x - low.x, high.y - low.y, high.z - low.z, high.w - low.w);
    d_rgb.x += d * (low.x + z.fraction * rise.x);
    d_rgb.y += d * (low.y + z.fraction * rise.y);
    d_rgb.z += d * (low.z + z.fraction * rise.z);
    d_position += d * apply(rise, c);
}

__device__ inline float3 add_grey(float3 d_rgb, float d_grey) {
    return make_float3(d_rgb.x + GREY_R * d_grey, d_rgb.y + GREY_G * d_grey,
                       d_rgb.z + GREY_B * d_grey);
}

__device__ inline float3 load3(const float* p) { return make_float3(p[0], p[1], p[2]); }
