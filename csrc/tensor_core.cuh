// A warp's product of float16 matrices, summed in float32.
#pragma once
#include <cuda_fp16.h>

#include "screen.cuh"

// Of a 16×16 matrix. Lane 4 g + t holds the columns 2 t and 2 t + 1 of the rows g and g + 8, and
// then the same 8 columns further on.
struct alignas(16) LeftFactor {
    __half2 upper, lower, further_upper, further_lower;
};

// Of a 16×8 matrix. Lane 4 g + t holds the rows 2 t and 2 t + 1 of column g, and those 8 further on.
struct alignas(8) RightFactor {
    __half2 first, further;
};

// Of a 16×8 matrix. Lane 4 g + t holds the columns 2 t and 2 t + 1 of the rows g and g + 8.
struct Product {
    float2 upper, lower;

    __device__ __forceinline__ void add(const LeftFactor& a, const RightFactor& b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+f"(upper.x), "+f"(upper.y), "+f"(lower.x), "+f"(lower.y)
            : "r"(bits(a.upper)), "r"(bits(a.lower)), "r"(bits(a.further_upper)), "r"(bits(a.further_lower)),
              "r"(bits(b.first)), "r"(bits(b.further)));
#else
        add_half(a.upper, a.lower, b.first);
        add_half(a.further_upper, a.further_lower, b.further);
#endif
    }

    __device__ __forceinline__ void add_half(__half2 a_upper, __half2 a_lower, __half2 b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 750
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(upper.x), "+f"(upper.y), "+f"(lower.x), "+f"(lower.y)
            : "r"(bits(a_upper)), "r"(bits(a_lower)), "r"(bits(b)));
#else
        const auto of_lane = [](__half2 own, int lane) { return __half22float2(__shfl_sync(ALL_LANES, own, lane)); };
        const auto dot = [](float2 u, float2 v) { return u.x * v.x + u.y * v.y; };
        const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
        for (int k = 0; k < 4; ++k) {
            const float2 above = of_lane(a_upper, 4 * g + k), below = of_lane(a_lower, 4 * g + k);
            const float2 left = of_lane(b, 8 * t + k), right = of_lane(b, 8 * t + 4 + k);
            upper.x += dot(above, left), upper.y += dot(above, right);
            lower.x += dot(below, left), lower.y += dot(below, right);
        }
#endif
    }

    __device__ __forceinline__ static unsigned bits(const __half2& pair) { return *(const unsigned*)&pair; }
};
