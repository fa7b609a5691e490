// View-dependent colour from spherical harmonics, forward and backward. Reference: geometry/sh.py.
#pragma once
#include "splat.cuh"

#ifndef SH_DEGREE
#define SH_DEGREE 3  // of the stored coefficients
#endif

#ifndef COMPACT
#define COMPACT 0  // the state is stored as splats/compact.py describes
#endif

#if COMPACT
#include <cuda_fp16.h>
using Coefficient = __half;  // of sh_rest
#else
using Coefficient = float;
#endif

constexpr int HIGHER = (SH_DEGREE + 1) * (SH_DEGREE + 1) - 1;
constexpr int REST = 3 * HIGHER;  // coefficients a splat in sh_rest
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

    __device__ __forceinline__ Shading(const Base& p, const Coefficient* rest, const float* eye,
                                       int degree) {
#pragma unroll
        for (int i = 0; i < 3; ++i) unit[i] = p[MEAN + i] - eye[i], color[i] = SH_DC * p[DC + i] + 0.5f;
        per_distance = fast_rsqrt(fmaxf(dot3(unit, unit), 1e-24f));
#pragma unroll
        for (int i = 0; i < 3; ++i) unit[i] *= per_distance;
        for_basis(degree, unit, [&](int k, float value, float, float, float) {
#pragma unroll
            for (int c = 0; c < 3; ++c) color[c] += value * (float)rest[3 * k + c];
        });
    }

    // Adds to `grad` and `d_rest`, and writes the gradient of the camera's position to `d_eye`.
    __device__ __forceinline__ void backward(const Coefficient* rest, int degree, const ScreenSplat& d,
                                             Base& grad, float* d_rest, float* d_eye) const {
        const float d_color[3] = {color[0] >= 0 ? d.r : 0.f, color[1] >= 0 ? d.g : 0.f,
                                  color[2] >= 0 ? d.b : 0.f};
        float d_unit[3] = {};
        for_basis(degree, unit, [&](int k, float value, float dx, float dy, float dz) {
            const float rgb[3] = {rest[3 * k], rest[3 * k + 1], rest[3 * k + 2]};
            const float d_value = dot3(rgb, d_color);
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
