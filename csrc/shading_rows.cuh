// Moving the higher SH, or one of their moments, between global and shared memory.
#pragma once
#include "shading.cuh"

constexpr int ROWS = 64;  // splats and threads of a block

// The rows of a warp's 32 splats are one run of memory, which moves in 16-byte pieces. A thread
// then finds its own splat's row in shared memory. Rows are chosen by a mask with a bit for each.
template <class T>
struct RestRun {
    static constexpr int WIDTH = 16 / sizeof(T), PIECES = 32 * REST / WIDTH;
    static constexpr int ROUNDS = PIECES > 0 ? (PIECES + 31) / 32 : 1;
    using Shared = float4[ROWS / 32][PIECES > 0 ? PIECES : 1];

    float4* staged;
    long long start;  // in elements, which outnumber 2^31 from 48 million splats on
    int length, lane;

    __device__ __forceinline__ RestRun(Shared& shared, long long count)
        : staged(shared[threadIdx.x / 32]), lane(threadIdx.x % 32) {
        const long long first_row = (long long)blockIdx.x * ROWS + threadIdx.x / 32 * 32;
        start = first_row * REST;
        length = (int)max(min(count - first_row, 32ll), 0ll) * REST;
    }

    __device__ __forceinline__ static int row_of(int element) { return element / (REST > 0 ? REST : 1); }
    __device__ __forceinline__ T* elements() const { return (T*)staged; }
    __device__ __forceinline__ T* own_row() const { return elements() + lane * REST; }
    __device__ __forceinline__ int piece(int round) const { return 32 * round + lane; }

    // Whether this thread's piece of a round is whole, and holds part of one of `rows`.
    __device__ __forceinline__ bool moves(int round, unsigned rows) const {
        const int element = WIDTH * piece(round);
        if (element + WIDTH > length) return false;
        const int first = row_of(element), last = row_of(element + WIDTH - 1);
        return rows >> first & ((2u << (last - first)) - 1);
    }

    // The last run may end in part of a piece. Returns this thread's element of it, or -1.
    __device__ __forceinline__ int leftover() const {
        const int element = length / WIDTH * WIDTH + lane;
        return element < length ? element : -1;
    }

    struct Held {
        float4 pieces[ROUNDS];
        T leftover;
    };

    // Apart from `stage`, so that every load starts before the first store and they overlap.
    __device__ __forceinline__ Held load(const void* values, unsigned rows) const {
        const T* run = (const T*)values + start;
        Held held = {};
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round)
            if (moves(round, rows)) held.pieces[round] = ((const float4*)run)[piece(round)];
        if (rows && leftover() >= 0) held.leftover = run[leftover()];
        return held;
    }

    __device__ __forceinline__ void stage(const Held& held) const {
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round)
            if (piece(round) < length / WIDTH) staged[piece(round)] = held.pieces[round];
        if (leftover() >= 0) elements()[leftover()] = held.leftover;
        __syncwarp();
    }

    // Of the same `rows` that were staged, which must not be none.
    __device__ __forceinline__ void write_back(void* values, unsigned rows) const {
        T* run = (T*)values + start;
        __syncwarp();
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round)
            if (moves(round, rows)) ((float4*)run)[piece(round)] = staged[piece(round)];
        if (leftover() >= 0) run[leftover()] = elements()[leftover()];
    }
};
