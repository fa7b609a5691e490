// Sums over a warp.
#pragma once
#include "screen.cuh"

// One instruction where the GPU has it.
__device__ __forceinline__ void atomic_add(float2* target, float2 value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(target)), "f"(value.x), "f"(value.y));
#else
    atomicAdd(&target->x, value.x), atomicAdd(&target->y, value.y);
#endif
}

__device__ __forceinline__ void atomic_add(float4* target, float4 value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(target)), "f"(value.x),
                 "f"(value.y), "f"(value.z), "f"(value.w));
#else
    atomic_add((float2*)target, {value.x, value.y}), atomic_add((float2*)target + 1, {value.z, value.w});
#endif
}

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
    for (int offset = 16; offset > 0; offset /= 2) value += __shfl_xor_sync(ALL_LANES, value, offset);
    return value;
}

// The sum of `value` over the lanes up to and including this one.
template <class T>
__device__ __forceinline__ T warp_prefix_sum(T value, int lane) {
#pragma unroll
    for (int offset = 1; offset < 32; offset *= 2) {
        const T before = __shfl_up_sync(ALL_LANES, value, offset);
        if (lane >= offset) value += before;
    }
    return value;
}

// How many of `lanes` come before this one.
__device__ __forceinline__ int lanes_before(unsigned lanes, int lane) { return __popc(lanes & ((1u << lane) - 1)); }

// Sums each of N values over the warp in about N shuffles instead of 5 N: at each level the two
// halves of the warp swap halves of their values. A lane returns the sum that `folded_index` names.
template <int N, int OFFSET = 16>
__device__ __forceinline__ float warp_fold(const float (&values)[N], int lane) {
    if constexpr (OFFSET == 0) {
        return values[0];
    } else if constexpr (N == 1) {
        const float sum[1] = {values[0] + __shfl_xor_sync(ALL_LANES, values[0], OFFSET)};
        return warp_fold<1, OFFSET / 2>(sum, lane);
    } else {
        constexpr int HALF = (N + 1) / 2;
        const bool upper = lane & OFFSET;
        float kept[HALF];
#pragma unroll
        for (int i = 0; i < HALF; ++i) {
            const float low = values[i], high = HALF + i < N ? values[(HALF + i) % N] : 0.f;
            kept[i] = (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, OFFSET);
        }
        return warp_fold<HALF, OFFSET / 2>(kept, lane);
    }
}

// Which of the N sums this lane holds after `warp_fold`. Each has one lane; the others get -1.
template <int N, int OFFSET = 16>
__device__ __forceinline__ int folded_index(int lane) {
    if constexpr (OFFSET == 0) {
        return 0;
    } else {
        constexpr int HALF = (N + 1) / 2;
        const int inner = folded_index<HALF, OFFSET / 2>(lane);
        const int index = inner + (lane & OFFSET ? HALF : 0);
        return inner < 0 || index >= N ? -1 : index;
    }
}
