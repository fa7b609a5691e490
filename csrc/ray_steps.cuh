// The steps of occupancy marching, and the light that passes them.
#pragma once
#include "warp.cuh"

// A step is `cone_angle` times the distance to its start, and at least `least`.
struct Stepping {
    float least, cone_angle;

    __device__ float length(float middle) const { return fmaxf(middle * (cone_angle / (1.f + cone_angle / 2)), least); }
};

__device__ __forceinline__ int ray_of_warp() { return blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32; }

// Sums a ray's values in order, while a warp takes 32 of them at a time.
struct RunningSum {
    float total = 0.f;

    // The sum before this lane's. It subtracts nothing, since a large value would swallow the others.
    __device__ float add(float value, int lane) {
        const float through = total + warp_prefix_sum(value, lane);
        const float previous = __shfl_up_sync(ALL_LANES, through, 1), before = lane ? previous : total;
        total = __shfl_sync(ALL_LANES, through, 31);
        return before;
    }
};
