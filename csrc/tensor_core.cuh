// Products of float16 matrices that a warp holds in its registers, summed in float32. They need sm_75.
#pragma once
#include <cuda_fp16.h>

// A lane's share of an 8 × 8 matrix: two neighbours in one row, from (`tile_row`, `tile_column`) on.
using Tile = unsigned;

__device__ __forceinline__ int tile_row() { return threadIdx.x % 32 / 4; }
__device__ __forceinline__ int tile_column() { return threadIdx.x % 4 * 2; }

__device__ __forceinline__ Tile tile_of(__half2 halves) { return reinterpret_cast<const Tile&>(halves); }
__device__ __forceinline__ __half2 halves_of(Tile tile) { return reinterpret_cast<const __half2&>(tile); }
__device__ __forceinline__ Tile packed(float2 pair) { return tile_of(__float22half2_rn(pair)); }
__device__ __forceinline__ float2 unpacked(Tile tile) { return __half22float2(halves_of(tile)); }

// The power of two at or below the largest value of each LANES lanes: a unit that suits float16.
template <int LANES>
__device__ __forceinline__ float magnitude(float value) {
#pragma unroll
    for (int offset = LANES / 2; offset > 0; offset /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, offset));
    return __uint_as_float(__float_as_uint(fminf(fmaxf(value, 1e-30f), 1e30f)) & 0x7f800000u);
}

#ifdef __CUDA_ARCH__  // the tests' emulator has its own
// Adds `upper` · `right`ᵀ to `sums[0]`, and `lower` · `right`ᵀ to `sums[1]`.
__device__ __forceinline__ void multiply_add(float2 (&sums)[2], Tile upper, Tile lower, Tile right) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(sums[0].x), "+f"(sums[0].y), "+f"(sums[1].x), "+f"(sums[1].y)
                 : "r"(upper), "r"(lower), "r"(right));
}

__device__ __forceinline__ Tile transposed(Tile tile) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(tile));
    return tile;
}
#endif

// Twice that: `left` has an upper and a lower tile for each tile of `right`.
__device__ __forceinline__ void multiply_add(float2 (&sums)[2], uint4 left, uint2 right) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0].x), "+f"(sums[0].y), "+f"(sums[1].x), "+f"(sums[1].y)
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right.x), "r"(right.y));
#else
    multiply_add(sums, left.x, left.y, right.x);
    multiply_add(sums, left.z, left.w, right.y);
#endif
}
