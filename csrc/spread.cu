// What each sample takes from its ray: its position, and the harmonics of its direction.

struct Harmonics {
    uint4 halves[2];  // 16 of them
};

extern "C" __global__ void spread(
    long long count, const long long* __restrict__ ray_ids, const float* __restrict__ distances,  // [count]
    const float3* __restrict__ origins, const float3* __restrict__ directions,  // [R]
    const Harmonics* __restrict__ views,  // [R]
    float3* __restrict__ positions, Harmonics* __restrict__ sample_views) {  // [count]
    const long long sample = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (sample >= count) return;
    const long long ray = ray_ids[sample];
    const float3 from = origins[ray], along = directions[ray];
    const float distance = distances[sample];
    positions[sample] = {from.x + distance * along.x, from.y + distance * along.y, from.z + distance * along.z};
    sample_views[sample] = views[ray];
}
