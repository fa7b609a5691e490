// Adam for one element, and rounding its state to fewer bits.
#pragma once
#include "splat.cuh"

struct Adam {
    float rates[6];  // of the fields, divided by the first moment's bias correction
    float means_per_size;  // likewise
    float forget1, forget2, per_root_correction, eps;
    unsigned number;
    float opacity_regularizer, scale_regularizer;  // weights of the means over all splats

    __device__ __forceinline__ float direction(float avg, float avg_sq) const {
        // The exact root and quotient have slow paths for zeros and denormals, which abound here.
        return avg * fast_reciprocal(fast_sqrt(avg_sq) * per_root_correction + eps);
    }

    __device__ __forceinline__ void step(float& param, float& avg, float& avg_sq, float grad,
                                         float rate) const {
        avg += forget1 * (grad - avg);
        avg_sq += forget2 * (grad * grad - avg_sq);
        param -= rate * direction(avg, avg_sq);
    }
};

// What several steps without a gradient amount to. They move a parameter by `travel` times the
// step that its moments gave before them, and leave the shares `keep1` and `keep2` of those.
struct Coasting {
    float travel, keep1, keep2;

    __device__ __forceinline__ static Coasting of(const Adam& adam, int steps) {
        const float beta1 = 1.f - adam.forget1, beta2 = 1.f - adam.forget2;
        const float slowing = fminf(beta1 * fast_rsqrt(beta2), 1.f);
        Coasting total = {0.f, 1.f, 1.f};
#pragma unroll 1
        for (int i = 0; i < steps; ++i)
            total = {slowing * (1.f + total.travel), beta1 * total.keep1, beta2 * total.keep2};
        return total;
    }
};

// Also zero where its square would overflow Adam's second moment.
__device__ __forceinline__ float finite_or_zero(float value) {
    return fabsf(value) < 1e18f ? value : 0.f;
}

// Random bits for rounding, of which the high ones are the best. A step often changes a value by
// less than 16 bits resolve, so rounding to nearest would freeze it.
struct Dither {
    unsigned bits;

    __device__ __forceinline__ Dither(long long place, unsigned number) {
        bits = (unsigned)place * 0x9e3779b1u + number * 0x85ebca6bu;
        bits = (bits ^ bits >> 16) * 0x7feb352du;
        bits = (bits ^ bits >> 15) * 0x846ca68bu;
    }

    __device__ __forceinline__ unsigned next() { return bits = bits * 1664525u + 1013904223u; }
};

struct Bfloat16 {
    unsigned short bits;

    __device__ __forceinline__ operator float() const { return __uint_as_float((unsigned)bits << 16); }

    __device__ __forceinline__ static Bfloat16 rounded(float value, unsigned dither) {
        return {(unsigned short)((__float_as_uint(value) + (dither >> 16)) >> 16)};
    }
};
