// View-dependent colour from spherical harmonics, forward and backward. Reference: geometry/sh.py.
#pragma once
#include "splat.cuh"

#ifndef SH_DEGREE
#define SH_DEGREE 3  // of the stored coefficients
#endif

constexpr int HIGHER = (SH_DEGREE + 1) * (SH_DEGREE + 1) - 1;
constexpr int REST = 3 * HIGHER;  // floats a splat in sh_rest
constexpr float SH_DC = 0.28209479177387814f;

// Calls visit(k, value, d/dx, d/dy, d/dz) for the basis functions of degrees 1 to `degree`.
template <class Visit>
__device__ __forceinline__ void for_basis(int degree, const float* unit, Visit visit) {
    const float x = unit[0], y = unit[1], z = unit[2], xx = x * x, yy = y * y, zz = z * z;
    const auto term = [&](int k, float c, float value, float dx, float dy, float dz) {
        visit(k, c * value, c * dx, c * dy, c * dz);
    };
    if (SH_DEGREE < 1 || degree < 1) return;
    term(0, -0.4886025119029199f, y, 0, 1, 0);
    term(1, 0.4886025119029199f, z, 0, 0, 1);
    term(2, -0.4886025119029199f, x, 1, 0, 0);
    if (SH_DEGREE < 2 || degree < 2) return;
    term(3, 1.0925484305920792f, x * y, y, x, 0);
    term(4, -1.0925484305920792f, y * z, 0, z, y);
    term(5, 0.31539156525252005f, 3 * zz - 1, 0, 0, 6 * z);
    term(6, -1.0925484305920792f, x * z, z, 0, x);
    term(7, 0.5462742152960396f, xx - yy, 2 * x, -2 * y, 0);
    if (SH_DEGREE < 3 || degree < 3) return;
    term(8, -0.5900435899266435f, y * (3 * xx - yy), 6 * x * y, 3 * (xx - yy), 0);
    term(9, 2.890611442640554f, x * y * z, y * z, x * z, x * y);
    term(10, -0.4570457994644658f, y * (5 * zz - 1), 0, 5 * zz - 1, 10 * y * z);
    term(11, 0.3731763325901154f, z * (5 * zz - 3), 0, 0, 15 * zz - 3);
    term(12, -0.4570457994644658f, x * (5 * zz - 1), 5 * zz - 1, 0, 10 * x * z);
    term(13, 1.445305721320277f, z * (xx - yy), 2 * x * z, -2 * y * z, xx - yy);
    term(14, -0.5900435899266435f, x * (xx - 3 * yy), 3 * (xx - yy), -6 * x * y, 0);
}

struct Shading {
    float unit[3], per_distance, color[3];  // the colour before it is clamped at zero

    __device__ __forceinline__ Shading(const Base& p, const float* rest, const float* eye, int degree) {
#pragma unroll
        for (int i = 0; i < 3; ++i) unit[i] = p[MEAN + i] - eye[i], color[i] = SH_DC * p[DC + i] + 0.5f;
        per_distance = rsqrtf(fmaxf(dot3(unit, unit), 1e-24f));
#pragma unroll
        for (int i = 0; i < 3; ++i) unit[i] *= per_distance;
        for_basis(degree, unit, [&](int k, float value, float, float, float) {
#pragma unroll
            for (int c = 0; c < 3; ++c) color[c] += value * rest[3 * k + c];
        });
    }

    // Adds to `grad` and `d_rest`, and writes the gradient of the camera's position to `d_eye`.
    __device__ __forceinline__ void backward(const float* rest, int degree, const ScreenSplat& d,
                                             Base& grad, float* d_rest, float* d_eye) const {
        const float d_color[3] = {color[0] >= 0 ? d.r : 0.f, color[1] >= 0 ? d.g : 0.f,
                                  color[2] >= 0 ? d.b : 0.f};
        float d_unit[3] = {};
        for_basis(degree, unit, [&](int k, float value, float dx, float dy, float dz) {
            const float d_value = dot3(rest + 3 * k, d_color);
            d_unit[0] += d_value * dx, d_unit[1] += d_value * dy, d_unit[2] += d_value * dz;
#pragma unroll
            for (int c = 0; c < 3; ++c) d_rest[3 * k + c] += value * d_color[c];
        });
        const float radial = dot3(unit, d_unit);
#pragma unroll
        for (int i = 0; i < 3; ++i) {
            d_eye[i] = (radial * unit[i] - d_unit[i]) * per_distance;
            grad[MEAN + i] -= d_eye[i];
            grad[DC + i] += SH_DC * d_color[i];
        }
    }
};

// A block's share of sh_rest is one run of memory, which moves in 16-byte pieces; a thread then
// finds its splat's coefficients in shared memory. The last piece of the last block may be short.
template <int ROWS>
struct RestRun {
    static constexpr int PIECES = ROWS * REST / 4;
    static constexpr int STORED = PIECES > 0 ? PIECES : 1;
    long long start;
    int length;

    __device__ RestRun(long long first_row, long long count)
        : start(first_row * REST), length((int)min(count - first_row, (long long)ROWS) * REST) {}

    // Whether a piece holds part of a row that `flags` marks.
    __device__ __forceinline__ static bool marked(int piece, const bool* flags) {
        constexpr int WIDTH = REST > 0 ? REST : 1;
        return flags[4 * piece / WIDTH] || flags[(4 * piece + 3) / WIDTH];
    }

    __device__ __forceinline__ float4 load(const float* values, int piece) const {
        const float* at = values + start + 4 * piece;
        const int left = length - 4 * piece;
        if (left >= 4) return *reinterpret_cast<const float4*>(at);
        return make_float4(left > 0 ? at[0] : 0.f, left > 1 ? at[1] : 0.f, left > 2 ? at[2] : 0.f, 0.f);
    }

    __device__ __forceinline__ void store(float* values, int piece, float4 value) const {
        float* at = values + start + 4 * piece;
        const int left = length - 4 * piece;
        if (left >= 4) {
            *reinterpret_cast<float4*>(at) = value;
            return;
        }
        if (left > 0) at[0] = value.x;
        if (left > 1) at[1] = value.y;
        if (left > 2) at[2] = value.z;
    }

    // Copies the rows that `wanted` marks, or all if it is null. Every load starts before the
    // first store, so that they overlap.
    __device__ __forceinline__ void stage(const float* values, const bool* wanted, float4* staged) const {
        constexpr int ROUNDS = (STORED + ROWS - 1) / ROWS;
        float4 held[ROUNDS];
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round) {
            const int piece = round * ROWS + threadIdx.x;
            const bool needed = piece < PIECES && (!wanted || marked(piece, wanted));
            held[round] = needed ? load(values, piece) : make_float4(0.f, 0.f, 0.f, 0.f);
        }
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round) {
            const int piece = round * ROWS + threadIdx.x;
            if (piece < PIECES) staged[piece] = held[round];
        }
    }
};
