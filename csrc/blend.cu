// Front-to-back alpha blending, forward and backward. Reference: ops/blend.py.
//
// A block takes a bin, and each of its warps a patch of it, on its own: the warp tests 32 of the
// bin's splats at a time against its patch, and blends those that reach it in batches of 8. A lane
// holds two pixels of one column. The backward pass runs front to back too: what lies behind a splat
// is the finished pixel minus what has been blended so far, so the forward pass saves nothing for it.
#include "staged.cuh"
#include "warp.cuh"

#ifndef WITH_DEPTH
#define WITH_DEPTH 0
#endif
#ifndef ABSGRAD
#define ABSGRAD 0
#endif
#ifndef WEIGHS
#define WEIGHS 0  // the backward pass also sums each splat's weight times the first 1 or 2 maps
#endif
#ifndef BATCHED
#define BATCHED 0  // the backward pass sums a whole batch at a time, through shared memory
#endif

constexpr int PATCH = 8, PIXELS = 2, ROW_STEP = PATCH / PIXELS, WARPS = BIN * BIN / (PATCH * PATCH);
constexpr int BATCH = 8, CHANNELS = 3 + WITH_DEPTH;
constexpr float LOG2_E = 1.4426950408889634f;

// A splat made ready for the inner loop: log2(alpha) = xx dx² + xy dx dy + yy dy² + log_opacity.
struct alignas(16) Prepared {
    float x, y, xx, xy;
    float yy, log_opacity, color[4], per_opacity;
    int row;
};

__device__ __forceinline__ float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return exp2f(x);
#endif
}

// A quotient would spend instructions on denormals.
__device__ __forceinline__ float fast_reciprocal(float x) {
#ifdef __CUDA_ARCH__
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return 1.f / x;
#endif
}

// The block's part of `order`.
struct Bin {
    int start, end;
    bool is_due;

    // The grid has a layer for each class of bins. The crowded ones go first, so that the launch
    // does not end with a few of them at work on an idle GPU.
    __device__ __forceinline__ Bin(const int* starts, int overlaps) {
        const int bin = blockIdx.y * gridDim.x + blockIdx.x, bins = gridDim.x * gridDim.y;
        start = starts[bin], end = bin + 1 < bins ? starts[bin + 1] : overlaps;
        const int by_mean = __fdividef((float)(end - start) * bins, overlaps + 1.f);
        is_due = min(by_mean, (int)gridDim.z - 1) == gridDim.z - 1 - blockIdx.z;
    }
};

// What a splat does to one pixel. Both passes must take the same decisions, hence the intrinsics.
struct Hit {
    float dx, dy, raw_alpha, weight;
    bool is_blended;
};

// A lane's pixels, and how much light still reaches each. A pixel is finished once that is down to
// MIN_TRANSMITTANCE, and the splat that took it there is not blended.
struct Pixels {
    int left, top, x, y;  // the patch's corner and this lane's first pixel, within the tile
    float center_x, center_y[PIXELS], transmittance[PIXELS];

    __device__ __forceinline__ Pixels(int x0, int y0, int width, int height) {
        const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
        left = blockIdx.x * BIN + warp % (BIN / PATCH) * PATCH;
        top = blockIdx.y * BIN + warp / (BIN / PATCH) * PATCH;
        x = left + lane % PATCH, y = top + lane / PATCH;
        center_x = x0 + x + 0.5f;
#pragma unroll
        for (int i = 0; i < PIXELS; ++i) {
            center_y[i] = y0 + y + i * ROW_STEP + 0.5f;
            transmittance[i] = index(i, width, height) >= 0;
        }
    }

    __device__ __forceinline__ long long index(int i, int width, int height) const {
        const int row = y + i * ROW_STEP;
        return x < width && row < height ? (long long)row * width + x : -1;
    }

    __device__ __forceinline__ bool warp_finished() const {
        return __all_sync(ALL_LANES, fmaxf(transmittance[0], transmittance[1]) <= MIN_TRANSMITTANCE);
    }

    __device__ __forceinline__ Hit blend(int i, const Prepared& s) {
        const float dx = s.x - center_x, dy = s.y - center_y[i];
        const float column = __fmaf_rn(__fmul_rn(s.xx, dx), dx, s.log_opacity);
        const float raw = fast_exp2(__fmaf_rn(__fmaf_rn(s.yy, dy, __fmul_rn(s.xy, dx)), dy, column));
        const float weight = __fmul_rn(raw >= MIN_ALPHA ? fminf(raw, MAX_ALPHA) : 0.f, transmittance[i]);
        transmittance[i] = __fsub_rn(transmittance[i], weight);
        return {dx, dy, raw, weight, transmittance[i] > MIN_TRANSMITTANCE};
    }
};

// Calls visit(BATCH splats), with the whole warp, for the bin's splats that reach the warp's patch.
// Transparent ones of row -1 fill up the last batch.
template <class Visit>
__device__ __forceinline__ void for_batches(const float4* splats, const int* order, const Bin& bin,
                                            int x0, int y0, const Pixels& pixels, Visit visit) {
    constexpr int RING = 32 + BATCH;
    __shared__ Prepared rings[WARPS][RING];
    Prepared* ring = rings[threadIdx.x / 32];
    const auto wrapped = [](int place) { return place < RING ? place : place - RING; };
    const int lane = threadIdx.x % 32;
    int next = bin.start + lane, first = 0, waiting = 0;
    int row = next < bin.end ? order[next] : -1;
    for (; next - lane < bin.end && !pixels.warp_finished(); next += 32) {
        const ScreenSplat s = load_splat(splats, max(row, 0));
        const int following = next + 32 < bin.end ? order[next + 32] : -1;
        const bool reaches =
            row >= 0 && Ellipse::of(s).meets(x0 + pixels.left, y0 + pixels.top, PATCH, PATCH);
        const unsigned reaching = __ballot_sync(ALL_LANES, reaches);
        if (reaches)
            ring[wrapped(first + waiting + lanes_before(reaching, lane))] = {
                s.x, s.y, -0.5f * LOG2_E * s.xx, -LOG2_E * s.xy, -0.5f * LOG2_E * s.yy,
                __log2f(s.opacity), {s.r, s.g, s.b, s.depth}, fast_reciprocal(s.opacity), row};
        waiting += __popc(reaching);
        if (next - lane + 32 >= bin.end) {
            const int missing = -waiting & (BATCH - 1);
            if (lane < missing)
                ring[wrapped(first + waiting + lane)] = {0.f, 0.f, 0.f, 0.f, 0.f, -99.f, {}, 0.f, -1};
            waiting += missing;
        }
        __syncwarp();
#pragma unroll 1
        for (; waiting >= BATCH; waiting -= BATCH, first = wrapped(first + BATCH)) visit(ring + first);
        __syncwarp();
        row = following;
    }
}

// The grid is the tile's bins, in layers; (x0, y0) is the tile's corner in the splats' coordinates.
extern "C" __global__ void __launch_bounds__(32 * WARPS) blend_forward(
    const float4* splats, const int* starts, const int* order, Staged<int> overlaps, int x0, int y0,
    int width, int height, float* rgb, float* alpha, float* depth) {
    const Bin bin(starts, overlaps.get());
    if (!bin.is_due) return;
    Pixels pixels(x0, y0, width, height);
    float sums[PIXELS][CHANNELS] = {}, coverage[PIXELS] = {};
    for_batches(splats, order, bin, x0, y0, pixels, [&](const Prepared* batch) {
#pragma unroll
        for (int slot = 0; slot < BATCH; ++slot) {
            const Prepared s = batch[slot];
#pragma unroll
            for (int i = 0; i < PIXELS; ++i) {
                const Hit hit = pixels.blend(i, s);
                if (!hit.is_blended) continue;
                coverage[i] += hit.weight;
#pragma unroll
                for (int c = 0; c < CHANNELS; ++c) sums[i][c] += hit.weight * s.color[c];
            }
        }
    });
#pragma unroll
    for (int i = 0; i < PIXELS; ++i) {
        const long long pixel = pixels.index(i, width, height);
        if (pixel < 0) continue;
#pragma unroll
        for (int c = 0; c < 3; ++c) rgb[3 * pixel + c] = sums[i][c];
        alpha[pixel] = coverage[i];
        if (WITH_DEPTH) depth[pixel] = sums[i][CHANNELS - 1];
    }
}

#if BATCHED
// Summing a splat's gradient over the warp costs nearly as much as finding it. So the lanes leave
// each pixel's weight and slope in shared memory, and after a batch they change roles: a lane takes
// one splat and two rows of the patch, and only 4 lanes have to add up.
struct BatchSums {
    // The padding keeps both roles free of bank conflicts.
    struct Shared {
        float4 hits[BATCH][32 + 1];  // by lane: the weight and the slope of each of its pixels
        float4 factors[PIXELS][ROW_STEP][PATCH + 1];  // d_rgb and the first map
        float2 second_maps[ROW_STEP][WEIGHS > 1 ? PATCH + 1 : 1], d_depths[ROW_STEP][WITH_DEPTH ? PATCH + 1 : 1];
    };
    static constexpr float MIDDLE = (PATCH - 1) / 2.f;

    Shared& shared;
    const int lane = threadIdx.x % 32, slot = lane % BATCH, row = lane / BATCH;

    __device__ static Shared& of_warp() {
        __shared__ Shared all[WARPS];
        return all[threadIdx.x / 32];
    }

    __device__ __forceinline__ BatchSums(const float (&d_color)[PIXELS][CHANNELS], const float2 (&map)[PIXELS])
        : shared(of_warp()) {
#pragma unroll
        for (int i = 0; i < PIXELS; ++i)
            shared.factors[i][row][slot] = make_float4(d_color[i][0], d_color[i][1], d_color[i][2], map[i].x);
        if (WEIGHS > 1) shared.second_maps[row][slot] = make_float2(map[0].y, map[1].y);
        if (WITH_DEPTH)
            shared.d_depths[row][slot] = make_float2(d_color[0][CHANNELS - 1], d_color[1][CHANNELS - 1]);
    }

    __device__ __forceinline__ void add_to(float* into, float* weighed, const Prepared* batch,
                                           const Pixels& pixels) const {
        __syncwarp();
        const Prepared own = batch[slot];
        // Offsets from the middle of the rows, whose columns are then constants.
        const float dx = own.x - (pixels.center_x - slot + MIDDLE);
        const float dys[PIXELS] = {own.y - pixels.center_y[0], own.y - pixels.center_y[1]};
        float sums[16] = {};  // a screen gradient, and the two weighed maps
        float totals[PIXELS] = {}, by_x[PIXELS] = {}, by_xx = 0.f;
#pragma unroll
        for (int column = 0; column < PATCH; ++column) {
            const float x = column - MIDDLE;
            const float4 hits = shared.hits[slot][PATCH * row + column];
            const float2 second_maps = shared.second_maps[row][WEIGHS > 1 ? column : 0];
            const float2 d_depths = shared.d_depths[row][WITH_DEPTH ? column : 0];
            by_xx += (hits.y + hits.w) * (x * x);
#pragma unroll
            for (int i = 0; i < PIXELS; ++i) {
                const float weight = i ? hits.z : hits.x, slope = i ? hits.w : hits.y;
                const float4 factors = shared.factors[i][row][column];
                totals[i] += slope, by_x[i] += slope * x;
                sums[6] += weight * factors.x, sums[7] += weight * factors.y, sums[8] += weight * factors.z;
                if (WITH_DEPTH) sums[9] += weight * (i ? d_depths.y : d_depths.x);
                if (ABSGRAD) {
                    const float along_x = 2.f * own.xx * dx + own.xy * dys[i];
                    const float along_y = own.xy * dx + 2.f * own.yy * dys[i];
                    sums[10] += fabsf(slope) * fabsf(__fmaf_rn(own.xx, -2.f * x, along_x));
                    sums[11] += fabsf(slope) * fabsf(__fmaf_rn(own.xy, -x, along_y));
                }
                if (WEIGHS) sums[12] += weight * factors.w;
                if (WEIGHS > 1) sums[13] += weight * (i ? second_maps.y : second_maps.x);
            }
        }
        const float by_dx[PIXELS] = {totals[0] * dx - by_x[0], totals[1] * dx - by_x[1]};
        const float along_x = by_dx[0] + by_dx[1], along_y = totals[0] * dys[0] + totals[1] * dys[1];
        sums[0] = (2.f * own.xx * along_x + own.xy * along_y) * (1.f / LOG2_E);
        sums[1] = (2.f * own.yy * along_y + own.xy * along_x) * (1.f / LOG2_E);
        sums[2] = -0.5f * ((along_x - by_x[0] - by_x[1]) * dx + by_xx);
        sums[3] = -(by_dx[0] * dys[0] + by_dx[1] * dys[1]);
        sums[4] = -0.5f * (totals[0] * dys[0] * dys[0] + totals[1] * dys[1] * dys[1]);
        sums[5] = (totals[0] + totals[1]) * own.per_opacity;
        sums[10] *= 1.f / LOG2_E, sums[11] *= 1.f / LOG2_E;

        // A splat's 4 lanes add to neighbouring columns, which is one transaction.
        const bool upper = lane & 16, odd = lane & 8;
        constexpr int PARTS = WEIGHS ? 4 : 3;
        float folded[PARTS];
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            const float* four = sums + 4 * part;
            const auto fold = [](bool second, float a, float b, int offset) {
                return (second ? b : a) + __shfl_xor_sync(ALL_LANES, second ? a : b, offset);
            };
            folded[part] = fold(odd, fold(upper, four[0], four[2], 16), fold(upper, four[1], four[3], 16), 8);
        }
        float* const gradient = into + 12ll * own.row + row;
#pragma unroll
        for (int part = 0; part < PARTS; ++part)
            if (own.row >= 0 && folded[part] != 0.f)
                atomicAdd(part < 3 ? gradient + 4 * part : weighed + 2ll * own.row + row, folded[part]);
        __syncwarp();
    }
};
#endif

// Adds to the screen gradients `into`. d_depth may be null. With WEIGHS, also to `weighed`.
extern "C" __global__ void __launch_bounds__(32 * WARPS, BATCHED ? 7 : 0) blend_backward(
    const float4* splats, const int* starts, const int* order, Staged<int> overlaps, int x0, int y0,
    int width, int height, const float* rgb, const float* alpha, const float* depth,
    const float* d_rgb, const float* d_alpha, const float* d_depth, float* into,
    const float2* maps, float* weighed) {
    const Bin bin(starts, overlaps.get());
    if (!bin.is_due) return;
    Pixels pixels(x0, y0, width, height);
    // `behind` is the loss's share, to first order, of the splats not yet blended.
    float d_color[PIXELS][CHANNELS] = {}, d_coverage[PIXELS] = {}, behind[PIXELS] = {};
    float2 map[PIXELS] = {};
#pragma unroll
    for (int i = 0; i < PIXELS; ++i) {
        const long long pixel = pixels.index(i, width, height);
        if (pixel < 0) continue;
        d_coverage[i] = d_alpha[pixel];
        behind[i] = d_coverage[i] * alpha[pixel];
        if (WEIGHS) map[i] = maps[pixel];
        bool matters = d_coverage[i] != 0.f || map[i].x != 0.f || map[i].y != 0.f;
#pragma unroll
        for (int c = 0; c < CHANNELS; ++c) {
            d_color[i][c] = c < 3 ? d_rgb[3 * pixel + c] : d_depth ? d_depth[pixel] : 0.f;
            behind[i] += d_color[i][c] * (c < 3 ? rgb[3 * pixel + c] : depth[pixel]);
            matters |= d_color[i][c] != 0.f;
        }
        if (!matters) pixels.transmittance[i] = 0.f;  // halo and masked pixels
    }

    // A splat's weight at one pixel, and the loss's gradient in the logarithm of its alpha there.
    const auto weight_and_slope = [&](int i, const Prepared& s, const Hit& hit) {
        float gain = d_coverage[i];
#pragma unroll
        for (int c = 0; c < CHANNELS; ++c) gain += d_color[i][c] * s.color[c];
        const float weight = hit.is_blended ? hit.weight : 0.f;
        behind[i] -= weight * gain;
        const float slope = weight * (gain - behind[i] * fast_reciprocal(pixels.transmittance[i]));
        return make_float2(weight, hit.is_blended && hit.raw_alpha <= MAX_ALPHA ? slope : 0.f);
    };

#if BATCHED
    const BatchSums sums(d_color, map);
    for_batches(splats, order, bin, x0, y0, pixels, [&](const Prepared* batch) {
#pragma unroll
        for (int slot = 0; slot < BATCH; ++slot) {
            const Prepared s = batch[slot];
            const float2 upper = weight_and_slope(0, s, pixels.blend(0, s));
            const float2 lower = weight_and_slope(1, s, pixels.blend(1, s));
            sums.shared.hits[slot][sums.lane] = make_float4(upper.x, upper.y, lower.x, lower.y);
        }
        sums.add_to(into, weighed, batch, pixels);
    });
#else
    constexpr int GRADS = 6 + CHANNELS + 2 * ABSGRAD, SUMS = GRADS + WEIGHS;
    // Each lane ends up with one column of the gradient, and applies that column's constant.
    const int lane = threadIdx.x % 32, held = folded_index<SUMS>(lane);
    const int column = held < 6 + CHANNELS ? held : held + 4 - CHANNELS;
    const bool holds_weight = WEIGHS && held >= GRADS;
    float* const first_row = holds_weight ? weighed + held - GRADS : into + column;
    const long long row_length = holds_weight ? 2 : 12;
    const float factor = holds_weight               ? 1.f
                         : column < 2 || column >= 10 ? 1.f / LOG2_E
                         : column == 3              ? -1.f
                         : column < 5               ? -0.5f
                                                    : 1.f;
    const auto add = [&](const Prepared& s) {
        float sums[SUMS] = {}, total = 0.f, by_dy = 0.f, dx = 0.f;
#pragma unroll
        for (int i = 0; i < PIXELS; ++i) {
            const Hit hit = pixels.blend(i, s);
            const auto [weight, d_log_alpha] = weight_and_slope(i, s, hit);
#pragma unroll
            for (int c = 0; c < CHANNELS; ++c) sums[6 + c] += d_color[i][c] * weight;
            dx = hit.dx;
            total += d_log_alpha;
            by_dy += d_log_alpha * hit.dy;
            sums[4] += d_log_alpha * hit.dy * hit.dy;
            if (ABSGRAD) {
                sums[GRADS - 2] += fabsf(d_log_alpha * (2.f * s.xx * dx + s.xy * hit.dy));
                sums[GRADS - 1] += fabsf(d_log_alpha * (2.f * s.yy * hit.dy + s.xy * dx));
            }
            if (WEIGHS) sums[WEIGHS ? GRADS : 0] += weight * map[i].x;
            if (WEIGHS > 1) sums[SUMS - 1] += weight * map[i].y;
        }
        const float by_dx = total * dx;
        sums[0] = 2.f * s.xx * by_dx + s.xy * by_dy;
        sums[1] = 2.f * s.yy * by_dy + s.xy * by_dx;
        sums[2] = by_dx * dx;
        sums[3] = by_dy * dx;
        sums[5] = total * s.per_opacity;
        const float sum = warp_fold(sums, lane);
        if (held >= 0 && s.row >= 0 && sum != 0.f) atomicAdd(first_row + row_length * s.row, factor * sum);
    };
    for_batches(splats, order, bin, x0, y0, pixels, [&](const Prepared* batch) {
#pragma unroll 2
        for (int slot = 0; slot < BATCH; ++slot) add(Prepared(batch[slot]));
    });
#endif
}
