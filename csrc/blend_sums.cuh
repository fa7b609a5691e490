// Two ways for the backward pass of blending to sum each splat's gradient over a patch.
//
// Both are made from the pixels' gradients, which they may rescale. `add` then takes a batch, and
// calls share(i, splat) for that splat's `Share` in the lane's ith pixel.
#pragma once
#include "blend_patch.cuh"

#ifndef ABSGRAD
#define ABSGRAD 0
#endif
#ifndef WEIGHS
#define WEIGHS 0  // also sums each splat's weight times so many maps: 1 or 2
#endif
#ifndef TENSOR_CORES
#define TENSOR_CORES 0  // tensor cores sum a whole batch at a time
#endif

// The loss's gradient in one pixel, and the maps there.
struct Upstream {
    float d_color[4], d_coverage, maps[2];
};

// The slope is the loss's gradient in the logarithm of the splat's alpha.
struct Share {
    float dx, dy, weight, slope;
};

#if TENSOR_CORES
#include "tensor_core.cuh"

// A splat's gradient follows from sums over the patch of its weight times the pixels' gradients, and
// of its slope times 1, x, y, x², xy and y². For a batch those are matrix products. The lanes leave
// their shares in shared memory, as float16, and take them up again with 4 lanes for each splat.
struct Sums {
    // With these powers of two, float16 holds every weight in full precision, and slopes from 2^-18 to
    // 2^11 times the patch's largest gradient. So a share rounds the same way in any patch.
    static constexpr int LIGHT = 1 << 12;
    static constexpr float GRADIENT = 1.f / (1 << 8), FACTOR = 1 << 8;
    static constexpr int STEPS = PATCH / PIXELS;  // of a product, each over two rows of pixels
    static constexpr float MIDDLE = (PATCH - 1) / 2.f;

    using Shared = uint2[BATCH][32 + 8];  // a lane's weights and its slopes; padded against bank conflicts

    float *into, *weighed;
    Shared& shared;
    const int lane = threadIdx.x % 32, slot = lane / 4, part = lane % 4;
    float middle_x, middle_y, slope_unit, weight_unit;
    uint2 gradients[STEPS], monomials[STEPS];

    __device__ static Shared& of_warp(int warp) {
        __shared__ __align__(16) Shared all[WARPS];
        return all[warp];
    }

    // The power of two at or below the largest of the warp's values.
    __device__ static float magnitude(float value) {
#pragma unroll
        for (int offset = 16; offset > 0; offset /= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, offset));
        return __uint_as_float(__float_as_uint(clamped(value, 1e-30f, 1e30f)) & 0x7f800000u);
    }

    __device__ __forceinline__ Sums(const Pixels<LIGHT>& pixels, Upstream (&upstream)[PIXELS], float* into,
                                    float* weighed)
        : into(into), weighed(weighed), shared(of_warp(pixels.warp)) {
        middle_x = pixels.center_x - lane % PATCH + MIDDLE, middle_y = pixels.center_y[0] - lane / PATCH + MIDDLE;
        float gradient = 0.f, map = 0.f;
#pragma unroll
        for (const Upstream& pixel : upstream) {
            gradient = fmaxf(gradient, fabsf(pixel.d_coverage));
#pragma unroll
            for (int c = 0; c < CHANNELS; ++c) gradient = fmaxf(gradient, fabsf(pixel.d_color[c]));
            map = fmaxf(map, fmaxf(fabsf(pixel.maps[0]), fabsf(pixel.maps[1])));
        }
        gradient = magnitude(gradient), map = WEIGHS ? magnitude(map) : 1.f;
        slope_unit = gradient / (GRADIENT * LIGHT);
        weight_unit = (part == 3 ? map : gradient) / (FACTOR * LIGHT);
        const float per_gradient = fast_reciprocal(gradient), per_map = fast_reciprocal(map);
        lay_out_factors(upstream, FACTOR * per_gradient, FACTOR * per_map);
#pragma unroll
        for (Upstream& pixel : upstream) {
            pixel.d_coverage *= GRADIENT * per_gradient;
#pragma unroll
            for (int c = 0; c < CHANNELS; ++c) pixel.d_color[c] *= GRADIENT * per_gradient;
        }
    }

    // The products' columns are (r, g, b, depth, 0, 0, map, map) and (x, y, x², xy, y², 1, 0, 0).
    __device__ __forceinline__ void lay_out_factors(const Upstream (&upstream)[PIXELS], float color_scale,
                                                    float map_scale) {
        const auto column_of = [&](const Upstream& pixel, int column) {
            return column < CHANNELS ? color_scale * pixel.d_color[column % 4]
                   : column >= 6     ? map_scale * pixel.maps[column % 2]
                                     : 0.f;
        };
#pragma unroll
        for (int column = 0; column < 8; ++column)
            ((Tile*)shared[column])[lane] = packed({column_of(upstream[0], column), column_of(upstream[1], column)});
        __syncwarp();
        const auto monomial = [&](float x, float y) {
            const float first = slot == 1 || slot == 4 ? y : slot < 4 ? x : slot == 5;
            return first * (slot == 2 ? x : slot == 3 || slot == 4 ? y : 1.f);
        };
#pragma unroll
        for (int row = 0; row < STEPS; ++row) {
            gradients[row] = shared[slot][4 * row + part];
            const float x = 2 * part - MIDDLE, y = row - MIDDLE;
            monomials[row] = {packed({monomial(x, y), monomial(x, y + ROW_STEP)}),
                              packed({monomial(x + 1, y), monomial(x + 1, y + ROW_STEP)})};
        }
        __syncwarp();
    }

    template <class ShareOf>
    __device__ __forceinline__ void add(const Prepared* batch, ShareOf share) const {
        constexpr int AHEAD = 4;  // the compiler moves no load past a store that might alias it
#pragma unroll
        for (int first = 0; first < BATCH; first += AHEAD) {
            uint2 held[AHEAD];
#pragma unroll
            for (int i = 0; i < AHEAD; ++i) {
                const Prepared s = batch[first + i];
                const Share upper = share(0, s), lower = share(1, s);
                held[i] = {packed({upper.weight, lower.weight}), packed({upper.slope, lower.slope})};
            }
#pragma unroll
            for (int i = 0; i < AHEAD; ++i) shared[first + i][lane] = held[i];
        }
        __syncwarp();
        const Prepared own = batch[slot];
        uint4 shares[STEPS];  // weights above slopes
        float2 by_gradients[2] = {}, by_monomials[2] = {};
#pragma unroll
        for (int row = 0; row < STEPS; ++row) {
            shares[row] = ((const uint4*)shared[slot])[4 * row + part];
            multiply_add(by_gradients, shares[row], gradients[row]);
            multiply_add(by_monomials, shares[row], monomials[row]);
        }
        __syncwarp();

        const float dx = own.x - middle_x, dy = own.y - middle_y;
        const float2 shape = shape_gradient(own, dx, dy, by_monomials[1]);
        float2 rest = make_float2(weight_unit * by_gradients[0].x, weight_unit * by_gradients[0].y);
        if (ABSGRAD) {
            const float2 absolute = absolute_gradient(own, dx, dy, shares);
            if (part == 2) rest = absolute;
        }
        if (own.row < 0) return;
        float2* const gradient = (float2*)into + 6ll * own.row + part;
        if (part < 3 && (shape.x != 0.f || shape.y != 0.f)) atomic_add(gradient, shape);
        if (rest.x != 0.f || rest.y != 0.f)
            atomic_add(WEIGHS && part == 3 ? (float2*)weighed + own.row : gradient + 3, rest);
    }

    // The lane's pair of the first 6 columns of a screen gradient, from its pair of the sums.
    __device__ __forceinline__ float2 shape_gradient(const Prepared& s, float dx, float dy, float2 sums) const {
        const float by_x = __shfl_sync(ALL_LANES, sums.x, 0, 4), by_y = __shfl_sync(ALL_LANES, sums.y, 0, 4);
        const float total = __shfl_sync(ALL_LANES, sums.y, 2, 4);
        const float by_dx = total * dx - by_x, by_dy = total * dy - by_y;
        const float2 mean = {(2.f * s.xx * by_dx + s.xy * by_dy) * (1.f / LOG2_E),
                             (2.f * s.yy * by_dy + s.xy * by_dx) * (1.f / LOG2_E)};
        const float square = -0.5f * ((part == 1 ? (by_dx - by_x) * dx : (by_dy - by_y) * dy) + sums.x);
        const float cross = by_y * dx - by_dx * dy - sums.y;
        return make_float2(slope_unit * (part == 0 ? mean.x : square),
                           slope_unit * (part == 0 ? mean.y : part == 1 ? cross : total * s.per_opacity));
    }

    // Absolute values are not linear in the slopes, so they are formed in float16, two at a time.
    __device__ __forceinline__ float2 absolute_gradient(const Prepared& s, float dx, float dy,
                                                        const uint4 (&shares)[STEPS]) const {
        const float curvature = -s.xx - s.yy, scale = fast_rsqrt(curvature);  // brings them near 1
        const float xx = 2.f * scale * s.xx, xy = scale * s.xy, yy = 2.f * scale * s.yy;
        dx -= 2 * part - MIDDLE, dy += ROW_STEP / 2;  // from the lane's first column, amid the upper rows
        const auto column_sum = [&](float by_dx, float by_dy, int column) {
            const float upper = by_dx * (dx - column) + by_dy * dy;
            const __half2 middle = __floats2half2_rn(upper, upper - ROW_STEP * by_dy), down = __float2half2_rn(by_dy);
            __half2 sum = __float2half2_rn(0.f);
#pragma unroll
            for (int row = 0; row < STEPS; ++row) {
                const __half2 along = __hfma2(down, __float2half2_rn((STEPS - 1) / 2.f - row), middle);
                sum = __hfma2(__habs2(halves_of(column ? shares[row].w : shares[row].y)), __habs2(along), sum);
            }
            return tile_of(sum);
        };
        const uint4 columns = {column_sum(xx, xy, 0), column_sum(xy, yy, 0), column_sum(xx, xy, 1), column_sum(xy, yy, 1)};
        float2 sums[2] = {};
        multiply_add(sums, columns, {packed({1.f, 1.f}), packed({1.f, 1.f})});  // over the splat's 4 lanes
        const float unit = curvature * scale * (slope_unit * (1.f / LOG2_E));
        return make_float2(unit * sums[0].x, unit * sums[1].x);
    }
};

#else

// Splat by splat, in float32. Each lane ends up with one column of the gradient.
struct Sums {
    static constexpr int LIGHT = 1;
    static constexpr int GRADS = 6 + CHANNELS + 2 * ABSGRAD, SUMS = GRADS + WEIGHS;

    const Upstream (&upstream)[PIXELS];
    const int lane = threadIdx.x % 32, held = folded_index<SUMS>(lane);
    float* first_row;
    long long row_length;
    float factor;

    __device__ __forceinline__ Sums(const Pixels<LIGHT>&, Upstream (&upstream)[PIXELS], float* into, float* weighed)
        : upstream(upstream) {
        const int column = held < 6 + CHANNELS ? held : held + 4 - CHANNELS;
        const bool holds_weight = WEIGHS && held >= GRADS;
        first_row = holds_weight ? weighed + held - GRADS : into + column;
        row_length = holds_weight ? 2 : 12;
        factor = holds_weight                 ? 1.f
                 : column < 2 || column >= 10 ? 1.f / LOG2_E
                 : column == 3                ? -1.f
                 : column < 5                 ? -0.5f
                                              : 1.f;
    }

    template <class ShareOf>
    __device__ __forceinline__ void add(const Prepared* batch, ShareOf share) const {
#pragma unroll 2
        for (int slot = 0; slot < BATCH; ++slot) {
            const Prepared s = batch[slot];
            float sums[SUMS] = {}, total = 0.f, by_dy = 0.f, dx = 0.f;
#pragma unroll
            for (int i = 0; i < PIXELS; ++i) {
                const Share own = share(i, s);
#pragma unroll
                for (int c = 0; c < CHANNELS; ++c) sums[6 + c] += upstream[i].d_color[c] * own.weight;
                dx = own.dx;
                total += own.slope;
                by_dy += own.slope * own.dy;
                sums[4] += own.slope * own.dy * own.dy;
                if (ABSGRAD) {
                    sums[GRADS - 2] += fabsf(own.slope * (2.f * s.xx * dx + s.xy * own.dy));
                    sums[GRADS - 1] += fabsf(own.slope * (2.f * s.yy * own.dy + s.xy * dx));
                }
#pragma unroll
                for (int map = 0; map < WEIGHS; ++map) sums[GRADS + map] += own.weight * upstream[i].maps[map];
            }
            const float by_dx = total * dx;
            sums[0] = 2.f * s.xx * by_dx + s.xy * by_dy;
            sums[1] = 2.f * s.yy * by_dy + s.xy * by_dx;
            sums[2] = by_dx * dx;
            sums[3] = by_dy * dx;
            sums[5] = total * s.per_opacity;
            const float sum = warp_fold(sums, lane);
            if (held >= 0 && s.row >= 0 && sum != 0.f) atomicAdd(first_row + row_length * s.row, factor * sum);
        }
    }
};

#endif
