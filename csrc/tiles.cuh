// Small float16 matrices that a warp holds in its registers, in the layout of the tensor cores.
#pragma once
#include <cuda_fp16.h>

// A lane's share of an 8 × 8 matrix: two neighbours in one row, from (`tile_row`, `tile_column`) on.
using Tile = unsigned;

__device__ __forceinline__ int tile_row() { return threadIdx.x % 32 / 4; }
__device__ __forceinline__ int tile_column() { return threadIdx.x % 4 * 2; }
constexpr int tiles_of(int size) { return (size + 7) / 8; }

__device__ __forceinline__ Tile packed(float2 pair) {
    const __half2 halves = __float22half2_rn(pair);
    return reinterpret_cast<const Tile&>(halves);
}

__device__ __forceinline__ __half2 halves_of(Tile tile) { return reinterpret_cast<const __half2&>(tile); }
__device__ __forceinline__ float2 unpacked(Tile tile) { return __half22float2(halves_of(tile)); }

#ifdef __CUDA_ARCH__  // both need sm_75; the tests' emulator has its own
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

constexpr int SLAB_ROWS = 16;

// SLAB_ROWS × COLUMNS, padded with zeros to whole tiles.
template <int COLUMNS>
struct Slab {
    static constexpr int TILES = tiles_of(COLUMNS);
    Tile tiles[TILES][2];  // of the upper and the lower 8 rows

    // Calls `visit(tile, row, column)` for each pair of this lane's that starts within the columns.
    template <class Visit>
    __device__ __forceinline__ void each(Visit visit) {
#pragma unroll
        for (int t = 0; t < TILES; ++t) {
            const int column = 8 * t + tile_column();
            if (COLUMNS % 8 && column >= COLUMNS) continue;
            visit(tiles[t][0], tile_row(), column);
            visit(tiles[t][1], tile_row() + 8, column);
        }
    }

    // Takes `PART` columns of `source`. Both places count in tiles.
    template <int PART, int SOURCE>
    __device__ __forceinline__ void copy(int to, const Slab<SOURCE>& source, int from) {
#pragma unroll
        for (int i = 0; i < 2 * tiles_of(PART); ++i) tiles[to + i / 2][i % 2] = source.tiles[from + i / 2][i % 2];
    }

    // A NaN counts as positive, so that it reaches the loss.
    __device__ __forceinline__ Slab where_positive(const Slab& gate) const {
        Slab kept;
#pragma unroll
        for (int i = 0; i < 2 * TILES; ++i) {
            const unsigned mask = __hgtu2_mask(halves_of(gate.tiles[i / 2][i % 2]), halves_of(0));
            kept.tiles[i / 2][i % 2] = tiles[i / 2][i % 2] & mask;
        }
        return kept;
    }

    __device__ __forceinline__ Slab rectified() const { return where_positive(*this); }
};
