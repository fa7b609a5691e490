// Two ways for the backward pass of blending to sum over a patch what each splat's gradient follows from.
//
// Both are made from the pixels' gradients, which they may rescale. `add` then takes a batch of the
// round, and calls share(i, splat) for that splat's `Share` in the lane's ith pixel. It leaves the
// sums in the round.
#pragma once
#include "blend_walk.cuh"

#ifndef ABSGRAD
#define ABSGRAD 0
#endif
#ifndef WEIGHS
#define WEIGHS 0  // also sums each splat's weight times so many maps: 1 or 2
#endif
#ifndef TENSOR_CORES
#define TENSOR_CORES 0  // tensor cores sum a whole batch at a time
#endif
#ifndef SKIP_HIDDEN
#define SKIP_HIDDEN 0  // see `Pixels`
#endif

constexpr int FACTORS = CHANNELS + WEIGHS;

// What a weight is multiplied with in one pixel: the loss's gradient in each channel, and then the maps.
struct Upstream {
    float factors[FACTORS], d_coverage;
};

// The slope is the loss's gradient in the logarithm of the splat's alpha.
struct Share {
    float weight, slope;
};

// A splat's sums: of its slope times 1, x, y, x², xy and y², of that times the absolute slopes of
// log2(alpha) in x and in y, and of its weight times each factor.
enum { TOTAL, BY_X, BY_Y, BY_XX, BY_XY, BY_YY, ABSOLUTE };
constexpr int BY_FACTOR = ABSOLUTE + 2 * ABSGRAD, SUMS = BY_FACTOR + FACTORS;

using Round = RoundWith<SUMS>;

// What a sum of 1 stands for.
struct Units {
    float slope, color, map;
};

#if TENSOR_CORES
#include "tensor_core.cuh"

// For a batch, the sums are matrix products. The lanes leave their shares in shared memory, as float16,
// and take them up again with 4 lanes for each splat.
struct Sums {
    // With these powers of two, float16 holds every weight in full precision, and slopes from 2^-18 to
    // 2^11 times the patch's largest gradient. So a share rounds the same way in any tile.
    static constexpr float GRADIENT = 1.f / (1 << 4), FACTOR = 1 << 8;
    static constexpr int BATCH = 8 / PATCHES;
    static constexpr int STEPS = 4;                  // of a product, each over two columns of pixels
    static constexpr int QUADS = (FACTORS + 3) / 4;  // a product's columns are four factors of each patch

    // For each splat and pair of pixels, the weights and the slopes. Padded against bank conflicts.
    static constexpr int ROW = 32 + 8;
    struct alignas(16) Shares {
        uint2 at[8][ROW];
    };

    uint2 (&shared)[8][ROW] = in_shared_memory<Shares>().at;
    Units units;
    const int lane = threadIdx.x, slot = tile_row(), part = lane % 4;
    uint2 factors[QUADS][STEPS], monomials[STEPS];
    uint2 *written, *read;  // of the shares
    float *slope_sums, *factor_sums;  // in the first batch

    __device__ __forceinline__ Sums(const Pixels<SKIP_HIDDEN>&, Round& round, Upstream (&upstream)[PIXELS]) {
        // As `kept`, but the compiler must still see the alignment.
        const int place = lane / LANES * BATCH * ROW / PAIRS + lane % LANES;
        written = shared[0] + PAIRS * __shfl_sync(ALL_LANES, place, lane), read = kept(&shared[slot][2 * part]);
        slope_sums = kept(&round.sum(2 * part, splat_of_slot()));
        factor_sums = kept(&round.sum(BY_FACTOR + part % 2 * 2, splat_of_slot()));
        float gradient = 0.f, map = 0.f;
#pragma unroll
        for (const Upstream& pixel : upstream) {
            gradient = fmaxf(gradient, fabsf(pixel.d_coverage));
#pragma unroll
            for (int i = 0; i < FACTORS; ++i) {
                float& most = i < CHANNELS ? gradient : map;
                most = fmaxf(most, fabsf(pixel.factors[i]));
            }
        }
        gradient = magnitude<LANES>(gradient), map = WEIGHS ? magnitude<LANES>(map) : 1.f;
        units = {WEIGHT_UNIT / GRADIENT * gradient, WEIGHT_UNIT / FACTOR * gradient, WEIGHT_UNIT / FACTOR * map};
        const float per_gradient = fast_reciprocal(gradient), per_map = fast_reciprocal(map);
        lay_out_factors(upstream, FACTOR * per_gradient, FACTOR * per_map);
        lay_out_monomials();
#pragma unroll
        for (Upstream& pixel : upstream) {
            pixel.d_coverage *= GRADIENT * per_gradient;
#pragma unroll
            for (int c = 0; c < CHANNELS; ++c) pixel.factors[c] *= GRADIENT * per_gradient;
        }
    }

    __device__ __forceinline__ int splat_of_slot() const { return slot / BATCH * LANES + slot % BATCH; }

    __device__ __forceinline__ void lay_out_factors(const Upstream (&upstream)[PIXELS], float color_scale,
                                                    float map_scale) {
        const auto factor = [&](const Upstream& pixel, int i) {
            return i < FACTORS ? (i < CHANNELS ? color_scale : map_scale) * pixel.factors[i % FACTORS] : 0.f;
        };
#pragma unroll
        for (int quad = 0; quad < QUADS; ++quad) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                Tile* own = (Tile*)shared[lane / LANES * 4 + i] + lane % LANES * PAIRS;
#pragma unroll
                for (int pair = 0; pair < PAIRS; ++pair)
                    own[pair] = packed({factor(upstream[2 * pair], 4 * quad + i),
                                        factor(upstream[2 * pair + 1], 4 * quad + i)});
            }
            __syncwarp();
#pragma unroll
            for (int step = 0; step < STEPS; ++step) factors[quad][step] = shared[slot][4 * step + part];
            __syncwarp();
        }
    }

    __device__ __forceinline__ void lay_out_monomials() {
        const auto monomial = [&](float x, float y) {
            const float first = slot == BY_Y || slot == BY_YY ? y : slot == TOTAL ? 1.f : x;
            return first * (slot == BY_XX ? x : slot >= BY_XY ? y : 1.f);
        };
        const auto of_pair = [&](int pair) {
            const float2 place = place_of_pair(pair);
            return packed({monomial(place.x, -place.y), monomial(place.x, place.y)});
        };
#pragma unroll
        for (int step = 0; step < STEPS; ++step)
            monomials[step] = {of_pair(8 * step + 2 * part), of_pair(8 * step + 2 * part + 1)};
    }

    template <class ShareOf>
    __device__ __forceinline__ void add(Round& round, int first, ShareOf share) const {
        constexpr int HELD = 4;  // the compiler moves no load past a store that might alias it
#pragma unroll
        for (int start = 0; start < BATCH; start += HELD) {
            uint2 held[HELD][PAIRS];
#pragma unroll
            for (int i = 0; i < HELD; ++i) {
                const Prepared s = round.at(lane / LANES * LANES + first, start + i);
#pragma unroll
                for (int pair = 0; pair < PAIRS; ++pair) {
                    const Share upper = share(2 * pair, s), lower = share(2 * pair + 1, s);
                    held[i][pair] = {packed({upper.weight, lower.weight}), packed({upper.slope, lower.slope})};
                }
            }
#pragma unroll
            for (int i = 0; i < HELD; ++i) {
                const uint2 a = held[i][0], b = held[i][PAIRS - 1];
                if (PIXELS == 2) written[(start + i) * ROW] = a;
                else ((uint4*)written)[(start + i) * ROW / 2] = make_uint4(a.x, a.y, b.x, b.y);
            }
        }
        __syncwarp();
        uint4 shares[STEPS];  // weights above slopes
        float2 by_factors[QUADS][2] = {}, by_monomials[2] = {};
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            shares[step] = ((const uint4*)read)[4 * step];
            multiply_add(by_monomials, shares[step], monomials[step]);
#pragma unroll
            for (int quad = 0; quad < QUADS; ++quad) multiply_add(by_factors[quad], shares[step], factors[quad][step]);
        }
        __syncwarp();

        float2 by_slopes = by_monomials[1];
        if (ABSGRAD) {
            const float2 absolute = absolute_sums(round.at(0, first + splat_of_slot()), shares);
            if (part == ABSOLUTE / 2) by_slopes = absolute;
        }
        if (part < BY_FACTOR / 2) (float2&)slope_sums[4 * first] = by_slopes;
#pragma unroll
        for (int quad = 0; quad < QUADS; ++quad) {
            const int sum = BY_FACTOR + 4 * quad + part % 2 * 2;
            if (part / 2 == slot / BATCH && sum < SUMS)
                (float2&)factor_sums[4 * (32 * quad + first)] = by_factors[quad][0];
        }
    }

    // Absolute values are not linear in the slopes, so they are formed in float16, two at a time.
    __device__ __forceinline__ float2 absolute_sums(const Prepared& s, const uint4 (&shares)[STEPS]) const {
        const float curvature = -s.xx - s.yy, scale = fast_rsqrt(curvature);  // brings them near 1
        const float xx = 2.f * scale * s.xx, xy = scale * s.xy, yy = 2.f * scale * s.yy;
        const auto pair_sum = [&](float at_middle, float by_x, float by_y, int pair) {
            const float2 place = place_of_pair(2 * part + pair);
            const float level = at_middle + by_x * (place.x + (STEPS - 1));  // amid the steps
            const __half2 amid = __floats2half2_rn(level - by_y * place.y, level + by_y * place.y);
            __half2 sum = __float2half2_rn(0.f);
#pragma unroll
            for (int step = 0; step < STEPS; ++step) {
                const __half2 along = __hfma2(__float2half2_rn(by_x), __float2half2_rn(2 * step - (STEPS - 1)), amid);
                sum = __hfma2(__habs2(halves_of(pair ? shares[step].w : shares[step].y)), __habs2(along), sum);
            }
            return tile_of(sum);
        };
        const float x = scale * s.x, y = scale * s.y;
        const uint4 pairs = {pair_sum(x, xx, xy, 0), pair_sum(y, xy, yy, 0),
                             pair_sum(x, xx, xy, 1), pair_sum(y, xy, yy, 1)};
        float2 sums[2] = {};
        multiply_add(sums, pairs, {packed({1.f, 1.f}), packed({1.f, 1.f})});  // over the splat's 4 lanes
        return make_float2(curvature * scale * sums[0].x, curvature * scale * sums[1].x);
    }
};

#else

// Splat by splat, in float32. Each of a patch's lanes ends up with one sum.
struct Sums {
    static constexpr int BATCH = 4;

    const Pixels<SKIP_HIDDEN>& pixels;
    const Upstream (&upstream)[PIXELS];
    const Units units = {WEIGHT_UNIT, WEIGHT_UNIT, WEIGHT_UNIT};
    const int held = folded_index<SUMS, LANES / 2>(threadIdx.x);

    __device__ __forceinline__ Sums(const Pixels<SKIP_HIDDEN>& pixels, Round&, Upstream (&upstream)[PIXELS])
        : pixels(pixels), upstream(upstream) {}

    template <class ShareOf>
    __device__ __forceinline__ void add(Round& round, int first, ShareOf share) const {
        first += pixels.patch * LANES;
#pragma unroll 2
        for (int slot = 0; slot < BATCH; ++slot) {
            const Prepared s = round.at(first, slot);
            const float x = pixels.x;
            float sums[SUMS] = {};
#pragma unroll
            for (int i = 0; i < PIXELS; ++i) {
                const Share own = share(i, s);
                const float y = pixels.place(i).y;
                sums[TOTAL] += own.slope, sums[BY_Y] += own.slope * y, sums[BY_YY] += own.slope * (y * y);
#pragma unroll
                for (int factor = 0; factor < FACTORS; ++factor)
                    sums[BY_FACTOR + factor] += own.weight * upstream[i].factors[factor];
                if (ABSGRAD) {
                    sums[ABSOLUTE] += fabsf(own.slope) * fabsf(s.x + s.xx * (2.f * x) + s.xy * y);
                    sums[ABSOLUTE + 1] += fabsf(own.slope) * fabsf(s.y + s.xy * x + s.yy * (2.f * y));
                }
            }
            sums[BY_X] = sums[TOTAL] * x, sums[BY_XX] = sums[BY_X] * x, sums[BY_XY] = sums[BY_Y] * x;
            const float sum = warp_fold<SUMS, LANES / 2>(sums, pixels.lane);
            if (held >= 0) round.sum(held, first + slot) = sum;
        }
    }
};

#endif
