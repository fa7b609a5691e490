// One instruction each. CUDA's own functions spend more on denormals, which are zero to these.
#pragma once

constexpr float LOG2_E = 1.4426950408889634f;

#ifdef __CUDA_ARCH__
#define APPROXIMATE(name, instruction, exact)                      \
    __device__ __forceinline__ float name(float x) {               \
        asm(instruction ".approx.ftz.f32 %0, %0;" : "+f"(x));      \
        return x;                                                  \
    }
#else
#define APPROXIMATE(name, instruction, exact) \
    inline float name(float x) { return exact; }
#endif

APPROXIMATE(fast_exp2, "ex2", x < -126.f ? 0.f : exp2f(x))
APPROXIMATE(fast_log2, "lg2", log2f(x))
APPROXIMATE(fast_reciprocal, "rcp", 1.f / x)
APPROXIMATE(fast_sqrt, "sqrt", sqrtf(x))
APPROXIMATE(fast_rsqrt, "rsqrt", rsqrtf(x))

__device__ __forceinline__ float sigmoid(float x) { return fast_reciprocal(1.f + fast_exp2(-LOG2_E * x)); }
