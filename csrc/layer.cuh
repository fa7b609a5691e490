// A linear layer without a bias, for slabs whose rows are samples. As in torch's float16 products,
// sums are float32 and results are rounded.
#pragma once
#include "slab.cuh"

// The weights, for a block's shared memory.
template <int OUT, int IN>
struct Layer {
    static constexpr int DOWN = tiles_of(OUT), ACROSS = tiles_of(IN);
    Tile tiles[DOWN * ACROSS][32];

    // From `weights [OUT, IN]`, by the whole block, which must then synchronise. Returns their end.
    __device__ const float* load(const float* weights) {
#pragma unroll 1
        for (int t = threadIdx.x / 32; t < DOWN * ACROSS; t += blockDim.x / 32) {
            const int row = t / ACROSS * 8 + tile_row(), column = t % ACROSS * 8 + tile_column();
            const auto at = [&](int c) { return row < OUT && c < IN ? weights[row * IN + c] : 0.f; };
            tiles[t][threadIdx.x % 32] = packed({at(column), at(column + 1)});
        }
        return weights + OUT * IN;
    }

    __device__ __forceinline__ Slab<OUT> forward(const Slab<IN>& x) const {
        return product<OUT>(x, [&](int out, int in) { return tile(out, in); });
    }

    __device__ __forceinline__ Slab<IN> backward(const Slab<OUT>& d_y) const {
        return product<IN>(d_y, [&](int in, int out) { return transposed(tile(out, in)); });
    }

private:
    __device__ __forceinline__ Tile tile(int out, int in) const { return tiles[out * ACROSS + in][threadIdx.x % 32]; }

    // `left` · Rᵀ, where `right(i, j)` is a tile of R.
    template <int COLUMNS, int INNER, class Right>
    __device__ __forceinline__ static Slab<COLUMNS> product(const Slab<INNER>& left, Right right) {
        Slab<COLUMNS> result;
#pragma unroll
        for (int i = 0; i < tiles_of(COLUMNS); ++i) {
            float2 sums[2] = {};
#pragma unroll
            for (int j = 0; j < tiles_of(INNER); ++j)
                multiply_add(sums, left.tiles[j][0], left.tiles[j][1], right(i, j));
            result.tiles[i][0] = packed(sums[0]), result.tiles[i][1] = packed(sums[1]);
        }
        return result;
    }
};

// The gradient of a layer's weights, d_yᵀ · x. No warp has the registers for all of it, so each sums
// some patches of 16 × 8 over the samples of the whole block, which pass through shared memory.
template <int OUT, int IN, int WARPS>
struct LayerGradient {
    static constexpr int DOWN = (OUT + 15) / 16, PATCHES = DOWN * tiles_of(IN), OWN = (PATCHES + WARPS - 1) / WARPS;
    float2 sums[OWN][2] = {};

    // By the whole block. `stage` is shared.
    template <int TILES>
    __device__ __forceinline__ void add(const Slab<IN>& x, const Slab<OUT>& d_y, Tile (&stage)[WARPS][TILES][32]) {
        static_assert(2 * DOWN + tiles_of(IN) <= TILES);
        const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
        for (int half = 0; half < 2; ++half) {  // both at once would pass 48 KiB
            __syncthreads();
#pragma unroll
            for (int t = 0; t < 2 * DOWN; ++t)
                stage[warp][t][lane] = t < tiles_of(OUT) ? transposed(d_y.tiles[t][half]) : 0;
#pragma unroll
            for (int t = 0; t < tiles_of(IN); ++t) stage[warp][2 * DOWN + t][lane] = transposed(x.tiles[t][half]);
            __syncthreads();
#pragma unroll 2
            for (const auto& tiles : stage)
                each([&](float2 (&patch)[2], int down, int across) {
                    const Tile upper = tiles[2 * down][lane], lower = tiles[2 * down + 1][lane];
                    multiply_add(patch, upper, lower, tiles[2 * DOWN + across][lane]);
                });
        }
    }

    // Adds to `d_weights [OUT, IN]`, and returns their end.
    __device__ __forceinline__ float* store(float* d_weights) {
        each([&](float2 (&patch)[2], int down, int across) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const int row = 16 * down + 8 * (i / 2) + tile_row(), column = 8 * across + tile_column() + i % 2;
                const float sum = i % 2 ? patch[i / 2].y : patch[i / 2].x;
                if (row < OUT && column < IN) atomicAdd(d_weights + row * IN + column, sum);
            }
        });
        return d_weights + OUT * IN;
    }

private:
    // Calls `visit(sums, down, across)` for each of this warp's patches.
    template <class Visit>
    __device__ __forceinline__ void each(Visit visit) {
#pragma unroll
        for (int own = 0; own < OWN; ++own) {
            const unsigned patch = threadIdx.x / 32 + own * WARPS;
            if (PATCHES % WARPS == 0 || patch < PATCHES) visit(sums[own], patch % DOWN, patch / DOWN);
        }
    }
};
