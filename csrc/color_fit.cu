// Fitting and applying quadratic colour warps, in float64. Reference: bilagrid/color.py.
//
// warps: [rounds, 3, TERMS]. Each adds a quadratic to a colour and clips it. Redoing the earlier
// rounds in registers costs less than keeping their result in memory.
#include "screen.cuh"

constexpr int THREADS = 256, TERMS = 10;

__device__ __forceinline__ void monomials(const float (&color)[3], double (&terms)[TERMS]) {
#pragma unroll
    for (int c = 0; c < 3; ++c) terms[6 + c] = fabsf(color[c]) <= 3.4e38f ? color[c] : 0.f;
    const double r = terms[6], g = terms[7], b = terms[8];
    terms[0] = r * r, terms[1] = r * g, terms[2] = r * b;
    terms[3] = g * g, terms[4] = g * b, terms[5] = b * b, terms[9] = 1.;
}

__device__ __forceinline__ void warp_color(float (&color)[3], const double* warps, int rounds) {
    for (int done = 0; done < rounds; ++done, warps += 3 * TERMS) {
        double terms[TERMS];
        monomials(color, terms);
#pragma unroll
        for (int c = 0; c < 3; ++c) {
            double change = 0.;
#pragma unroll
            for (int k = 0; k < TERMS; ++k) change += warps[c * TERMS + k] * terms[k];
            const float moved = (float)(color[c] + change);
            color[c] = moved < 0.f ? 0.f : moved > 1.f ? 1.f : moved;  // NaN stays
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) color_warp(
    const float* image, long long pixels, const double* warps, int rounds, float* warped) {
    const long long i = (long long)blockIdx.x * THREADS + threadIdx.x;
    if (i >= pixels) return;
    float color[3] = {image[3 * i], image[3 * i + 1], image[3 * i + 2]};
    warp_color(color, warps, rounds);
#pragma unroll
    for (int c = 0; c < 3; ++c) warped[3 * i + c] = color[c];
}

// equations: [3, TERMS, TERMS + 1]: for the channel blockIdx.y, the Gram matrix's lower triangle,
// and the right-hand side as the last column.
extern "C" __global__ void __launch_bounds__(THREADS) color_normal_equations(
    const float* image, const float* reference, long long pixels, const double* warps, int rounds,
    float low, float high, double* equations) {
    const int channel = blockIdx.y;
    double sums[TERMS][TERMS + 1] = {};
    const long long stride = (long long)gridDim.x * THREADS;
    for (long long i = (long long)blockIdx.x * THREADS + threadIdx.x; i < pixels; i += stride) {
        float color[3] = {image[3 * i], image[3 * i + 1], image[3 * i + 2]};
        const float original = image[3 * i + channel], target = reference[3 * i + channel];
        warp_color(color, warps, rounds);
        const float current = channel == 0 ? color[0] : channel == 1 ? color[1] : color[2];
        if (!(original >= low && original <= high && target >= low && target <= high &&
              current >= low && current <= high))
            continue;
        double terms[TERMS];
        monomials(color, terms);
#pragma unroll
        for (int j = 0; j < TERMS; ++j) {
#pragma unroll
            for (int k = 0; k < TERMS; ++k)
                if (k <= j) sums[j][k] += terms[j] * terms[k];
            sums[j][TERMS] += terms[j] * ((double)target - current);
        }
    }
#pragma unroll
    for (int j = 0; j < TERMS; ++j) {
#pragma unroll
        for (int k = 0; k <= TERMS; ++k) {
            if (k > j && k < TERMS) continue;
            double sum = sums[j][k];
#pragma unroll
            for (int offset = 16; offset > 0; offset /= 2)
                sum += __shfl_xor_sync(ALL_LANES, sum, offset);
            if (threadIdx.x % 32 == 0)
                atomicAdd(equations + (channel * TERMS + j) * (TERMS + 1) + k, sum);
        }
    }
}
