// Volume rendering of packed samples, with a warp for each ray.
#include "ray_steps.cuh"

constexpr int THREADS = 128;

extern "C" __global__ void __launch_bounds__(THREADS) composite(
    int rays, Stepping stepping,
    const float3* __restrict__ colors, const float* __restrict__ densities, const float* __restrict__ distances,  // [N]
    const long long* __restrict__ starts, const long long* __restrict__ counts,  // [rays]
    float* __restrict__ reaching,  // [N]: the transmittance up to each sample
    float3* __restrict__ rgb, float* __restrict__ opacity, float* __restrict__ depth) {  // [rays]
    const int ray = ray_of_warp(), lane = threadIdx.x % 32;
    if (ray >= rays) return;
    const int count = counts[ray];
    RunningSum log_light;
    float sums[5] = {};
    for (int first = 0; first < count; first += 32) {
        const long long i = starts[ray] + first + lane;
        const bool exists = first + lane < count;
        const float log_passing = exists ? -densities[i] * stepping.length(distances[i]) : 0.f;
        const float light = expf(log_light.add(log_passing, lane));
        if (!exists) continue;
        reaching[i] = light;
        const float weight = light * (1.f - expf(log_passing));
        const float values[5] = {colors[i].x, colors[i].y, colors[i].z, 1.f, distances[i]};
#pragma unroll
        for (int v = 0; v < 5; ++v) sums[v] += weight * values[v];
    }
#pragma unroll
    for (float& sum : sums) sum = warp_sum(sum);
    if (lane == 0) rgb[ray] = {sums[0], sums[1], sums[2]}, opacity[ray] = sums[3], depth[ray] = sums[4];
}

// It goes from back to front, since a sample's density dims all that lie behind it.
extern "C" __global__ void __launch_bounds__(THREADS) composite_backward(
    int rays, Stepping stepping,
    const float3* __restrict__ colors, const float* __restrict__ densities, const float* __restrict__ distances,
    const long long* __restrict__ starts, const long long* __restrict__ counts, const float* __restrict__ reaching,
    const float3* __restrict__ d_rgb, const float* __restrict__ d_opacity, const float* __restrict__ d_depth,
    float3* __restrict__ d_colors, float* __restrict__ d_densities) {
    const int ray = ray_of_warp(), lane = threadIdx.x % 32;
    if (ray >= rays) return;
    const float3 pull = d_rgb[ray];
    RunningSum behind;
    for (int left = counts[ray]; left > 0; left -= 32) {
        const bool exists = lane < left;
        const long long i = starts[ray] + (exists ? left - 1 - lane : 0);
        const float length = stepping.length(distances[i]), passing = expf(-densities[i] * length);
        const float weight = reaching[i] * (1.f - passing);
        const float d_weight = pull.x * colors[i].x + pull.y * colors[i].y + pull.z * colors[i].z + d_opacity[ray] +
                               d_depth[ray] * distances[i];
        const float dimmed = behind.add(exists ? weight * d_weight : 0.f, lane);
        if (!exists) continue;
        d_colors[i] = {weight * pull.x, weight * pull.y, weight * pull.z};
        d_densities[i] = length * (reaching[i] * passing * d_weight - dimmed);
    }
}
