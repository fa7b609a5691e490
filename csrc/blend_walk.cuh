// A warp's walk through the splats of its bin, in both passes of blending.
//
// It tests 32 splats at a time, and queues for each patch those that reach it. In a round, each lane
// then prepares one splat from its patch's queue, and the patch's lanes blend them all.
#pragma once
#include "blend_patch.cuh"

// The block's one T.
template <class T>
__device__ __forceinline__ T& in_shared_memory() {
    __shared__ T value;
    return value;
}

// The same address in shared memory. Through a shuffle, or the compiler would work it out again and again.
template <class T>
__device__ __forceinline__ T* kept(T* address) {
#ifdef __CUDA_ARCH__
    const unsigned offset = __cvta_generic_to_shared(address);
    return (T*)__cvta_shared_to_generic(__shfl_sync(ALL_LANES, offset, threadIdx.x));
#else
    return address;
#endif
}

// The block's part of `order`.
struct Bin {
    int index, start, end;
    bool is_due;

    // The grid has a layer for each class of bins. The crowded ones go first, so that the launch
    // does not end with a few of them at work on an idle GPU.
    __device__ __forceinline__ Bin(const int* starts, int overlaps) {
        const int columns = gridDim.x / BIN_COLUMNS, bins = gridDim.y / BIN_ROWS * columns;
        index = blockIdx.y / BIN_ROWS * columns + blockIdx.x / BIN_COLUMNS;
        start = starts[index], end = index + 1 < bins ? starts[index + 1] : overlaps;
        const int by_mean = __fdividef((float)(end - start) * bins, overlaps + 1.f);
        is_due = min(by_mean, (int)gridDim.z - 1) == gridDim.z - 1 - blockIdx.z;
    }
};

// The splats of a round in shared memory, by the lanes that prepared them. Once one is blended, up to
// SUMS numbers may take its place.
template <int SUMS>
struct RoundWith {
    float4 quads[SUMS > 8 ? (SUMS + 3) / 4 : 2][32], blues[32 / 4], depths[WITH_DEPTH ? 32 / 4 : 1];

    __device__ __forceinline__ void put(int lane, const Prepared& s) {
        quads[0][lane] = make_float4(s.one, s.x, s.y, s.xx);
        quads[1][lane] = make_float4(s.xy, s.yy, s.color[0], s.color[1]);
        ((float*)blues)[lane] = s.color[2];
        if (WITH_DEPTH) ((float*)depths)[lane] = s.color[3];
    }

    // `first` is a multiple of 4, so that one load serves four splats' blues.
    __device__ __forceinline__ Prepared at(int first, int i) const {
        const float4 head = quads[0][first + i], tail = quads[1][first + i];
        const auto of = [&](const float4* values) { return ((const float*)(values + (unsigned)first / 4))[i]; };
        return {head.x, head.y, head.z, head.w, tail.x, tail.y,
                {tail.z, tail.w, of(blues), WITH_DEPTH ? of(depths) : 0.f}};
    }

    __device__ __forceinline__ float& sum(int index, int splat) { return (&quads[index / 4][splat].x)[index % 4]; }
};

// The FORWARD pass tests which splats reach a patch, and notes that for the backward pass. `reached`
// has a word for each patch and 32 splats, and a spare one for each patch and bin.
template <bool FORWARD, int SUMS = 0>
struct Walk {
    static constexpr int QUEUE = 128, BIN_PATCHES = BIN * BIN / (PATCH * PATCH);

    struct Shared {
        RoundWith<SUMS> round;
        int queues[PATCHES][QUEUE + 1];  // with a place for what does not reach, to spare a branch
    };

    const float4* splats;
    const int* order;
    int* reached;
    Shared& shared = in_shared_memory<Shared>();
    const int lane = threadIdx.x;
    int next, end, candidate, first[PATCHES] = {}, waiting[PATCHES] = {};
    unsigned noted[PATCHES];

    // Of the round: the most splats that a patch has, and the lane's own. Its x and y count from the
    // middle of the patch. A lane without one has the row -1, and prepares a transparent one.
    int length, row;
    ScreenSplat own;
    bool has_opaque;

    __device__ __forceinline__ Walk(const float4* splats, const int* order, int* reached, const Bin& bin)
        : splats(splats), order(order), reached(reached), next(bin.start), end(bin.end) {
        const int in_bin = blockIdx.y % BIN_ROWS * BIN_COLUMNS + blockIdx.x % BIN_COLUMNS;
        this->reached += (bin.start / 32 + bin.index) * BIN_PATCHES + in_bin * PATCHES;
        look_ahead();
    }

    // Starts the next round, unless all splats are blended or all pixels finished.
    template <bool SKIPS>
    __device__ __forceinline__ bool advance(const Pixels<SKIPS>& pixels) {
        const unsigned unfinished = pixels.unfinished_lanes();
        bool is_open[PATCHES];
#pragma unroll
        for (int patch = 0; patch < PATCHES; ++patch) {
            is_open[patch] = (unfinished >> patch * LANES) & (ALL_LANES >> (32 - LANES));
            if (!is_open[patch]) waiting[patch] = 0;
        }
        while (next < end && wants_more(is_open)) enqueue(pixels.left, pixels.top, is_open);
        __syncwarp();

        int own_first = 0, own_count = 0;  // by products: a choice would put the arrays in local memory
        length = 0;
#pragma unroll
        for (int patch = 0; patch < PATCHES; ++patch) {
            const int taken = min(waiting[patch], LANES);
            own_first += (patch == pixels.patch) * first[patch], own_count += (patch == pixels.patch) * taken;
            length = max(length, taken), first[patch] += taken, waiting[patch] -= taken;
        }
        row = lane % LANES < own_count ? shared.queues[pixels.patch][(own_first + lane % LANES) & (QUEUE - 1)] : -1;
        if (!length) {
            note_nothing_more();
            return false;
        }
        own = row >= 0 ? load_splat(splats, row) : ScreenSplat{};
        own.x -= pixels.middle().x, own.y -= pixels.middle().y;
        shared.round.put(lane, Prepared::of(own));
        has_opaque = __any_sync(ALL_LANES, own.opacity > SURELY_NOT_OPAQUE);
        __syncwarp();
        return true;
    }

    // Calls visit(first, Opaque) for each BATCH of the round, where `first` is its place in each patch.
    // A lone patch, whose rounds are long, drops the rest once its pixels are finished.
    template <int BATCH, bool SKIPS, class Visit>
    __device__ __forceinline__ void for_batches(const Pixels<SKIPS>& pixels, Visit visit) {
        int first = 0;
        const auto all = [&](auto opaque) {
#pragma unroll 1
            do visit(first, opaque);
            while ((first += BATCH) < length && (PATCHES > 1 || pixels.unfinished_lanes()));
        };
        if (has_opaque) all(Opaque<true>());
        else all(Opaque<false>());
        if (lane % LANES >= first) row = -1;
    }

  private:
    __device__ __forceinline__ bool wants_more(const bool (&is_open)[PATCHES]) const {
        bool is_short = false, has_room = true;
#pragma unroll
        for (int patch = 0; patch < PATCHES; ++patch)
            is_short |= is_open[patch] && waiting[patch] < LANES, has_room &= waiting[patch] <= QUEUE - 32;
        return is_short && has_room;
    }

    __device__ __forceinline__ void look_ahead() {
        if (next >= end) return;
        candidate = order[min(next + lane, end - 1)];
#pragma unroll
        for (int patch = 0; patch < PATCHES; ++patch) noted[patch] = FORWARD ? 0 : reached[patch];
    }

    __device__ __forceinline__ void enqueue(int left, int top, const bool (&is_open)[PATCHES]) {
        const Ellipse ellipse = Ellipse::of(FORWARD ? load_splat(splats, candidate) : ScreenSplat{});
#pragma unroll
        for (int patch = 0; patch < PATCHES; ++patch) {
            unsigned reaching = noted[patch];
            if (FORWARD) {
                const bool meets = ellipse.meets(left + patch * PATCH, top, PATCH, PATCH);
                reaching = __ballot_sync(ALL_LANES, meets & (next + lane < end));
            }
            if (!is_open[patch]) reaching = 0;
            if (FORWARD) reached[patch] = reaching;
            const int place = first[patch] + waiting[patch] + lanes_before(reaching, lane);
            shared.queues[patch][reaching >> lane & 1 ? place & (QUEUE - 1) : QUEUE] = candidate;
            waiting[patch] += __popc(reaching);
        }
        next += 32, reached += BIN_PATCHES;
        look_ahead();
    }

    // The backward pass may look further ahead than the forward pass came.
    __device__ __forceinline__ void note_nothing_more() const {
        for (int word = lane / PATCHES; FORWARD && 32 * word < end - next; word += LANES)
            reached[word * BIN_PATCHES + lane % PATCHES] = 0;
    }
};
