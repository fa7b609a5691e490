// Two ways for a warp to sum the gradient of a cell's nodes along each of its rows of pixels.
//
// For 32 columns at a time, each lane calls `begin` with its pixels' gradients and `stage` for each
// pixel. `add` then sums them all. At last `store` calls put(row, level, i, sums from the ith on).
// A row and level has 12 for the left node, and 12 for the right.
#pragma once
#include "bilagrid.cuh"

#ifndef LEVELS
#define LEVELS 8
#endif
#ifndef TENSOR_CORES
#define TENSOR_CORES 0
#endif

// splatlab/ops/bilagrid/launch.py sizes the launch and its shared memory from the same numbers.
constexpr int ROWS = 4;              // of a warp
constexpr int STAGE_SIZE = ROWS * 72;  // of a warp, in float4

__device__ inline float level_weight(float position, int level) { return __saturatef(1 - fabsf(position - level)); }

#if TENSOR_CORES
#include "tensor_core.cuh"

// A row's sums are a product in float16: each level's weights, and those times the fractions in x, by
// each pixel's gradient times its colour.
struct NodeSums {
    static constexpr int OWN_LEVELS = (LEVELS + 7) / 8;
    // A power of two, so that a term rounds the same way in any tile. A brighter colour would overflow.
    static constexpr float GRADIENT = 1 << 5, BRIGHTEST = 1000;
    enum { COLOUR, ONE = 3, SLOPE, PLANES = 7 };

    struct alignas(16) Staged {
        __half planes[PLANES][32];
        float positions[32];
    };

    Staged* staged;  // for each row
    const int lane = threadIdx.x % 32, first = 4 * tile_column();  // the lane takes 8 columns from there
    float unit, per_unit;
    float2 sums[ROWS][OWN_LEVELS][2][2] = {};  // two products of each, for both sides and for the right

    __device__ explicit NodeSums(float4* stage) : staged((Staged*)stage) {
#pragma unroll
        for (int row = 0; row < ROWS; row++) staged[row].planes[ONE][lane] = __float2half(1.f);
    }

    __device__ void begin(const float3 (&gradients)[ROWS]) {
        float most = 0;
#pragma unroll
        for (const float3 d : gradients) most = fmaxf(fmaxf(most, fabsf(d.x)), fmaxf(fabsf(d.y), fabsf(d.z)));
        unit = magnitude<32>(most) / GRADIENT, per_unit = fast_reciprocal(unit);
    }

    __device__ void stage(int row, float3 c, float position, float3 d, float) {
        const auto bounded = [](float colour) { return clamped(colour, -BRIGHTEST, BRIGHTEST); };
        c = make_float3(bounded(c.x), bounded(c.y), bounded(c.z));
        const float values[PLANES] = {c.x, c.y, c.z, 1, per_unit * d.x, per_unit * d.y, per_unit * d.z};
        staged[row].positions[lane] = position;
#pragma unroll
        for (int plane = 0; plane < PLANES; plane++)
            if (plane != ONE) staged[row].planes[plane][lane] = __float2half(values[plane]);
    }

    template <class Fraction>
    __device__ void add(int, Fraction fraction) {
        Tile fractions[4];
#pragma unroll
        for (int i = 0; i < 4; i++) fractions[i] = packed({fraction(first + 2 * i), fraction(first + 2 * i + 1)});
        const auto times = [](Tile a, Tile b) { return tile_of(__hmul2(halves_of(a), halves_of(b))); };
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            float2 products[OWN_LEVELS][2][2] = {};
            const auto read = [&](int plane) { return *(const uint4*)&staged[row].planes[plane][first]; };
            const uint4 c = read(COLOUR + tile_row() % 4), slopes[2] = {read(SLOPE + tile_row() / 4), read(SLOPE + 2)};
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const float4 z = *(const float4*)&staged[row].positions[first + 4 * half];
                const auto terms = [&](uint4 d) {
                    return half ? make_uint2(times(d.z, c.z), times(d.w, c.w))
                                : make_uint2(times(d.x, c.x), times(d.y, c.y));
                };
#pragma unroll
                for (int k = 0; k < OWN_LEVELS; k++) {
                    const int level = tile_row() + 8 * k;
                    const Tile a = packed({level_weight(z.x, level), level_weight(z.y, level)});
                    const Tile b = packed({level_weight(z.z, level), level_weight(z.w, level)});
                    const uint4 weights = {a, times(a, fractions[2 * half]), b, times(b, fractions[2 * half + 1])};
#pragma unroll
                    for (int i = 0; i < 2; i++) multiply_add(products[k][i], weights, terms(slopes[i]));
                }
            }
#pragma unroll
            for (int i = 0; i < 4 * OWN_LEVELS; i++) {
                float2& sum = sums[row][i / 4][i / 2 % 2][i % 2];
                const float2 product = products[i / 4][i / 2 % 2][i % 2];
                sum.x += unit * product.x, sum.y += unit * product.y;
            }
        }
    }

    template <class Put>
    __device__ void store(Put put) const {
#pragma unroll
        for (int i = 0; i < 2 * OWN_LEVELS; i++) {
            const int level = tile_row() + i / 2 * 8, column = tile_column() + i % 2 * 8;
            if (level >= LEVELS || column >= 12) continue;
#pragma unroll
            for (int row = 0; row < ROWS; row++) {
                const float2 both = sums[row][i / 2][i % 2][0], right = sums[row][i / 2][i % 2][1];
                put(row, level, column, make_float2(both.x - right.x, both.y - right.y));
                put(row, level, 12 + column, right);
            }
        }
    }
};

#else

// A lane owns one row and level, and keeps its sums in registers while it walks that row's pixels.
struct NodeSums {
    // A row's eight lanes share out the levels. With few levels they form teams that split the pixels.
    static constexpr int TEAM = LEVELS > 4 ? 8 : LEVELS > 2 ? 4 : 2, TEAMS = 8 / TEAM;
    static constexpr int OWN_LEVELS = (LEVELS + TEAM - 1) / TEAM;
    static constexpr int STRIDE = 32 + TEAMS;  // so that the rows' teams read different banks

    // (colour, position among the levels) and (gradient, fraction in x)
    float4 *colours, *gradients;
    const int lane = threadIdx.x % 32, own_row = lane / 8, team = lane % 8 / TEAM, own_level = lane % TEAM;
    float4 sums[OWN_LEVELS][6] = {};

    __device__ explicit NodeSums(float4* stage) : colours(stage), gradients(stage + ROWS * STRIDE) {}

    __device__ void begin(const float3 (&)[ROWS]) {}

    __device__ void stage(int row, float3 c, float position, float3 d, float fx) {
        colours[row * STRIDE + lane] = make_float4(c.x, c.y, c.z, position);
        gradients[row * STRIDE + lane] = make_float4(d.x, d.y, d.z, fx);
    }

    template <class Fraction>
    __device__ void add(int columns, Fraction) {
        for (int group = 0; group < columns; group += 8) {
#pragma unroll
            for (int i = 0; i < 8; i += TEAMS) {
                const int pixel = own_row * STRIDE + group + i + team;
                const float4 colour = colours[pixel], d = gradients[pixel];
#pragma unroll
                for (int k = 0; k < OWN_LEVELS; k++) accumulate(sums[k], own_level + k * TEAM, colour, d);
            }
        }
    }

    __device__ static void accumulate(float4 (&sums)[6], int level, float4 colour, float4 d) {
        const float3 c = make_float3(colour.x, colour.y, colour.z);
        const float weight = level_weight(colour.w, level);
        const float right = weight * d.w, left = weight - right;
        add_scaled(sums[0], left * d.x, c);
        add_scaled(sums[1], left * d.y, c);
        add_scaled(sums[2], left * d.z, c);
        add_scaled(sums[3], right * d.x, c);
        add_scaled(sums[4], right * d.y, c);
        add_scaled(sums[5], right * d.z, c);
    }

    __device__ static float sum_over_teams(float value) {
#pragma unroll
        for (int gap = TEAM; gap < 8; gap *= 2) value += __shfl_xor_sync(ALL_LANES, value, gap);
        return value;
    }

    template <class Put>
    __device__ void store(Put put) const {
#pragma unroll
        for (int k = 0; k < OWN_LEVELS; k++) {
            const int level = own_level + k * TEAM;
#pragma unroll
            for (int i = 0; i < 6; i++) {
                const float4 s = sums[k][i];
                const float4 sum = make_float4(sum_over_teams(s.x), sum_over_teams(s.y),
                                               sum_over_teams(s.z), sum_over_teams(s.w));
                if (team == 0 && level < LEVELS) put(own_row, level, 4 * i, sum);
            }
        }
    }
};

#endif
