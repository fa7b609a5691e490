// Between screen splats and the separate, packed arrays that gsplat's blending takes for a tile.
#include "screen.cuh"

// Gathers the marked splats (see binning.cu), moving the origin to the tile's corner.
extern "C" __global__ void pack_tile(
    const float4* splats, int words, const int* marks, const int* mark_ends, int mark_base, int x0,
    int y0, int channels, int* rows, float2* means, float* conics, float* colors, float* opacities) {
    const long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x, word = row / 32;
    const unsigned from_here = word < words ? (unsigned)marks[word] >> row % 32 : 0;
    if (!(from_here & 1)) return;
    const long long place = mark_ends[word] - mark_base - __popc(from_here);
    const ScreenSplat s = load_splat(splats, row);
    rows[place] = row;
    means[place] = make_float2(s.x - x0, s.y - y0);
    conics[3 * place] = s.xx, conics[3 * place + 1] = s.xy, conics[3 * place + 2] = s.yy;
    float* color = colors + channels * place;
    color[0] = s.r, color[1] = s.g, color[2] = s.b;
    if (channels == 4) color[3] = s.depth;
    opacities[place] = s.opacity;
}

// Adds the packed gradients to their rows of `into`. abs_means may be null.
extern "C" __global__ void add_packed(
    const int* rows, long long count, int channels, const float2* abs_means, const float2* means,
    const float* conics, const float* colors, const float* opacities, float4* into) {
    const long long place = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (place >= count) return;
    ScreenSplat d = load_splat(into, rows[place]);
    d.x += means[place].x, d.y += means[place].y;
    d.xx += conics[3 * place], d.xy += conics[3 * place + 1], d.yy += conics[3 * place + 2];
    const float* color = colors + channels * place;
    d.r += color[0], d.g += color[1], d.b += color[2];
    if (channels == 4) d.depth += color[3];
    d.opacity += opacities[place];
    if (abs_means) d.radius_x += abs_means[place].x, d.radius_y += abs_means[place].y;
    store_splat(into, rows[place], d);
}
