// Which splats a view sees, and where their rows are among its screen splats.
#pragma once

// A word stands for 32 splats. `ends` is the inclusive prefix sum of the set bits of `masks`.
struct Seen {
    const int *masks, *ends;

    // For the warp that has that word's splats: the lane's place, or -1.
    __device__ __forceinline__ int place(long long word) const {
        const unsigned onwards = (unsigned)masks[word] >> threadIdx.x % 32;
        const int end = ends[word];
        return onwards & 1 ? end - __popc(onwards) : -1;
    }
};
