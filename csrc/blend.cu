// Front-to-back alpha blending, forward and backward. Reference: ops/blend.py.
//
// A block is one warp, and takes a part of a bin. The backward pass runs front to back too: what lies
// behind a splat is the finished pixel minus what has been blended so far, so the forward pass saves for
// it only which splats reach each patch.
#include "blend_sums.cuh"
#include "staged.cuh"

// The grid covers the tile's bins, in layers.
extern "C" __global__ void __launch_bounds__(32, 32) blend_forward(
    const float4* splats, const int* starts, const int* order, int* reached, Staged<int> overlaps,
    int x0, int y0, int width, int height, float* rgb, float* alpha, float* depth) {
    constexpr int BATCH = 8;
    const Bin bin(starts, overlaps.get());
    if (!bin.is_due) return;
    const Frame frame = {x0, y0, width, height};
    Pixels<false> pixels(frame);
    float sums[PIXELS][CHANNELS] = {}, coverage[PIXELS] = {};
    for (Walk<true> walk(splats, order, reached, bin); walk.advance(pixels);)
        walk.for_batches<BATCH>(pixels, [&](int first, auto opaque) {
#pragma unroll
            for (int slot = 0; slot < BATCH; ++slot) {
                const Prepared s = walk.shared.round.at(pixels.patch * LANES + first, slot);
#pragma unroll
                for (int i = 0; i < PIXELS; ++i) {
                    const Hit hit = pixels.blend(i, s, opaque);
                    if (!hit.is_blended) continue;
                    coverage[i] += hit.weight;
#pragma unroll
                    for (int c = 0; c < CHANNELS; ++c) sums[i][c] += hit.weight * s.color[c];
                }
            }
        });
#pragma unroll
    for (int i = 0; i < PIXELS; ++i) {
        const long long pixel = pixels.index(i, frame);
        if (pixel < 0) continue;
#pragma unroll
        for (int c = 0; c < 3; ++c) rgb[3 * pixel + c] = WEIGHT_UNIT * sums[i][c];
        alpha[pixel] = WEIGHT_UNIT * coverage[i];
        if (WITH_DEPTH) depth[pixel] = WEIGHT_UNIT * sums[i][CHANNELS - 1];
    }
}

// From the sums of the lane's own splat, whose x and y count from the middle of the patch.
__device__ __forceinline__ void add_gradient(const ScreenSplat& s, Round& round, const Units& units,
                                             float4* into, float2* weighed) {
    const auto sum = [&](int index) { return round.sum(index, threadIdx.x); };
    const auto color = [&](int c) { return c < CHANNELS ? units.color * sum(BY_FACTOR + c) : 0.f; };
    const auto map = [&](int i) { return i < WEIGHS ? units.map * sum(BY_FACTOR + CHANNELS + i) : 0.f; };
    const auto absolute = [&](int axis) { return ABSGRAD ? units.slope * (1.f / LOG2_E) * sum(ABSOLUTE + axis) : 0.f; };
    const float by_dx = sum(TOTAL) * s.x - sum(BY_X), by_dy = sum(TOTAL) * s.y - sum(BY_Y), unit = -units.slope;
    atomic_add(into, {unit * (s.xx * by_dx + s.xy * by_dy), unit * (s.yy * by_dy + s.xy * by_dx),
                      0.5f * unit * ((by_dx - sum(BY_X)) * s.x + sum(BY_XX)),
                      unit * (by_dx * s.y - sum(BY_Y) * s.x + sum(BY_XY))});
    atomic_add(into + 1, {0.5f * unit * ((by_dy - sum(BY_Y)) * s.y + sum(BY_YY)),
                          units.slope * sum(TOTAL) * fast_reciprocal(s.opacity), color(0), color(1)});
    if (ABSGRAD) atomic_add(into + 2, {color(2), color(3), absolute(0), absolute(1)});
    else if (WITH_DEPTH) atomic_add((float2*)(into + 2), {color(2), color(3)});
    else atomicAdd(&into[2].x, color(2));
    if (WEIGHS == 2) atomic_add(weighed, {map(0), map(1)});
    else if (WEIGHS) atomicAdd(&weighed->x, map(0));
}

// Adds to the screen gradients `into`. d_depth may be null. With WEIGHS, also to `weighed`.
extern "C" __global__ void __launch_bounds__(32, 20) blend_backward(
    const float4* splats, const int* starts, const int* order, int* reached, Staged<int> overlaps,
    int x0, int y0, int width, int height, const float* rgb, const float* alpha, const float* depth,
    const float* d_rgb, const float* d_alpha, const float* d_depth, float4* into,
    const float* maps, float2* weighed) {
    const Bin bin(starts, overlaps.get());
    if (!bin.is_due || bin.start == bin.end) return;
    const Frame frame = {x0, y0, width, height};
    Pixels<SKIP_HIDDEN> pixels(frame);
    Walk<false, SUMS> walk(splats, order, reached, bin);
    Upstream upstream[PIXELS] = {};
    float finished[PIXELS][CHANNELS + 1] = {};  // the pixels' colours and coverage
#pragma unroll
    for (int i = 0; i < PIXELS; ++i) {
        const long long pixel = pixels.index(i, frame);
        if (pixel < 0) continue;
        Upstream& own = upstream[i];
        own.d_coverage = d_alpha[pixel], finished[i][CHANNELS] = alpha[pixel];
#pragma unroll
        for (int c = 0; c < CHANNELS; ++c) {
            own.factors[c] = c < 3 ? d_rgb[3 * pixel + c] : d_depth ? d_depth[pixel] : 0.f;
            finished[i][c] = c < 3 ? rgb[3 * pixel + c] : depth[pixel];
        }
#pragma unroll
        for (int map = 0; map < WEIGHS; ++map) own.factors[CHANNELS + map] = maps[WEIGHS * pixel + map];
    }
#pragma unroll
    for (int i = 0; i < PIXELS; ++i) {
        bool matters = upstream[i].d_coverage != 0.f;
#pragma unroll
        for (const float factor : upstream[i].factors) matters |= factor != 0.f;
        if (!matters) pixels.light[i] = 0.f;  // halo and masked pixels
    }
    const Sums sums(pixels, walk.shared.round, upstream);

    const auto gain_of = [&](int i, const float* color, float coverage) {
        float gain = upstream[i].d_coverage * coverage;
#pragma unroll
        for (int c = 0; c < CHANNELS; ++c) gain += upstream[i].factors[c] * color[c];
        return gain;
    };
    float behind[PIXELS];  // the loss's share, to first order, of the splats not yet blended
    float per_light[PIXELS] = {};  // stays finite, as the light of a finished pixel may not
#pragma unroll
    for (int i = 0; i < PIXELS; ++i) behind[i] = 1.f / WEIGHT_UNIT * gain_of(i, finished[i], finished[i][CHANNELS]);

    while (walk.advance(pixels)) {
        walk.for_batches<Sums::BATCH>(pixels, [&](int first, auto opaque) {
            sums.add(walk.shared.round, first, [&](int i, const Prepared& s) {
                const Hit hit = pixels.blend(i, s, opaque);
                const float gain = gain_of(i, s.color, 1.f), weight = hit.is_blended ? hit.weight : 0.f;
                behind[i] -= weight * gain;
                if (hit.is_blended) per_light[i] = ALPHA_UNIT * fast_reciprocal(pixels.light[i]);
                return Share{weight, hit.is_clamped ? 0.f : weight * (gain - behind[i] * per_light[i])};
            });
        });
        __syncwarp();
        if (walk.row >= 0)
            add_gradient(walk.own, walk.shared.round, sums.units, into + 3ll * walk.row, weighed + walk.row);
        __syncwarp();
    }
}
