// Front-to-back alpha blending, forward and backward. Reference: ops/blend.py.
//
// A block takes a bin, and each of its warps a patch of it, on its own. The backward pass runs front
// to back too: what lies behind a splat is the finished pixel minus what has been blended so far, so
// the forward pass saves for it only which splats reach each patch.
#include "blend_sums.cuh"
#include "staged.cuh"

// The grid is the tile's bins, in layers; (x0, y0) is the tile's corner in the splats' coordinates.
extern "C" __global__ void __launch_bounds__(32 * WARPS) blend_forward(
    const float4* splats, const int* starts, const int* order, int* reached, Staged<int> overlaps,
    int x0, int y0, int width, int height, float* rgb, float* alpha, float* depth) {
    const Bin bin(starts, overlaps.get());
    if (!bin.is_due) return;
    Pixels<1> pixels(x0, y0, width, height);
    float sums[PIXELS][CHANNELS] = {}, coverage[PIXELS] = {};
    for_batches<true>(splats, order, reached, bin, x0, y0, pixels, [&](const Prepared* batch, auto opaque) {
#pragma unroll
        for (int slot = 0; slot < BATCH; ++slot) {
            const Prepared s = batch[slot];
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
        const long long pixel = pixels.index(i, width, height);
        if (pixel < 0) continue;
#pragma unroll
        for (int c = 0; c < 3; ++c) rgb[3 * pixel + c] = sums[i][c];
        alpha[pixel] = coverage[i];
        if (WITH_DEPTH) depth[pixel] = sums[i][CHANNELS - 1];
    }
}

// Adds to the screen gradients `into`. d_depth may be null. With WEIGHS, also to `weighed`.
extern "C" __global__ void __launch_bounds__(32 * WARPS, TENSOR_CORES ? 7 - ABSGRAD : 0) blend_backward(
    const float4* splats, const int* starts, const int* order, int* reached, Staged<int> overlaps,
    int x0, int y0, int width, int height, const float* rgb, const float* alpha, const float* depth,
    const float* d_rgb, const float* d_alpha, const float* d_depth, float2* into,
    const float* maps, float2* weighed) {
    const Bin bin(starts, overlaps.get());
    if (!bin.is_due || bin.start == bin.end) return;
    Pixels<Sums::LIGHT> pixels(x0, y0, width, height);
    Upstream upstream[PIXELS] = {};
    float finished[PIXELS][CHANNELS + 1] = {};  // the pixels' colours and coverage
#pragma unroll
    for (int i = 0; i < PIXELS; ++i) {
        const long long pixel = pixels.index(i, width, height);
        if (pixel < 0) continue;
        Upstream& own = upstream[i];
        own.d_coverage = d_alpha[pixel], finished[i][CHANNELS] = alpha[pixel];
#pragma unroll
        for (int map = 0; map < WEIGHS; ++map) own.maps[map] = maps[WEIGHS * pixel + map];
        bool matters = own.d_coverage != 0.f || own.maps[0] != 0.f || own.maps[1] != 0.f;
#pragma unroll
        for (int c = 0; c < CHANNELS; ++c) {
            own.d_color[c] = c < 3 ? d_rgb[3 * pixel + c] : d_depth ? d_depth[pixel] : 0.f;
            finished[i][c] = c < 3 ? rgb[3 * pixel + c] : depth[pixel];
            matters |= own.d_color[c] != 0.f;
        }
        if (!matters) pixels.light[i] = 0.f;  // halo and masked pixels
    }
    const Sums sums(pixels, upstream, (float*)into, (float*)weighed);

    const auto gain_of = [&](int i, const float* color, float coverage) {
        float gain = upstream[i].d_coverage * coverage;
#pragma unroll
        for (int c = 0; c < CHANNELS; ++c) gain += upstream[i].d_color[c] * color[c];
        return gain;
    };
    float behind[PIXELS];  // the loss's share, to first order, of the splats not yet blended
    float per_light[PIXELS] = {};  // stays finite, as the light of a finished pixel may not
#pragma unroll
    for (int i = 0; i < PIXELS; ++i) behind[i] = Sums::LIGHT * gain_of(i, finished[i], finished[i][CHANNELS]);

    for_batches<false>(splats, order, reached, bin, x0, y0, pixels, [&](const Prepared* batch, auto opaque) {
        sums.add(batch, [&](int i, const Prepared& s) {
            const Hit hit = pixels.blend(i, s, opaque);
            const float gain = gain_of(i, s.color, 1.f), weight = hit.is_blended ? hit.weight : 0.f;
            behind[i] -= weight * gain;
            if (hit.is_blended) per_light[i] = fast_reciprocal(pixels.light[i]);
            return Share{hit.dx, hit.dy, weight, hit.is_clamped ? 0.f : weight * (gain - behind[i] * per_light[i])};
        });
    });
}
