// Small float16 matrices that a warp holds in its registers, in the layout of the tensor cores.
#pragma once
#include "tensor_core.cuh"

constexpr int tiles_of(int size) { return (size + 7) / 8; }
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
