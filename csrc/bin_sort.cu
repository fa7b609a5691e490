// Orders the (depth, row) keys of each bin, of which no two are equal. See binning.cu.
#include "warp.cuh"

constexpr int THREADS = 256, CHUNK = 2048, KEYS = CHUNK / THREADS;  // of a thread
constexpr int MOST_BUCKETS = 128;

__device__ __forceinline__ int count_below(const Key* keys, int length, Key key) {
    int below = 0;
#pragma unroll 4
    for (int i = 0; i < length; ++i) below += keys[i] < key;
    return below;
}

// The same for SIZE sorted keys, of which the last is not below.
template <int SIZE>
__device__ __forceinline__ int rank_among(const Key* sorted, Key key) {
    int below = 0;
#pragma unroll
    for (int step = SIZE / 2; step > 0; step /= 2)
        if (sorted[below + step - 1] < key) below += step;
    return below;
}

// Calls emit(place, key) for each of up to CHUNK keys, once all are read.
//
// Depths crowd at surfaces, so a sample of the keys themselves bounds the buckets. Those are then
// small enough for each key to count the ones below it.
template <class Emit>
__device__ __forceinline__ void sort_chunk(const Key* keys, int length, Key* bucketed, Emit emit) {
    __shared__ Key bounds[MOST_BUCKETS];
    __shared__ int starts[MOST_BUCKETS + 1];
    __shared__ unsigned char bucket_at[CHUNK];
    const int mean_bucket = (length > CHUNK / 2 ? CHUNK : CHUNK / 2) / MOST_BUCKETS;
    const int thread = threadIdx.x, samples = (length - 1) >> (__ffs(mean_bucket) - 1);
    Key own[KEYS];
#pragma unroll
    for (int i = 0; i < KEYS; ++i)
        if (i * THREADS + thread < length) own[i] = keys[i * THREADS + thread];
    if (thread < samples) bucketed[thread] = keys[mean_bucket * thread + mean_bucket / 2];
    if (thread < MOST_BUCKETS) bounds[thread] = ~0ull, starts[thread + 1] = 0;
    __syncthreads();
    if (thread < samples) bounds[count_below(bucketed, samples, bucketed[thread])] = bucketed[thread];
    __syncthreads();

    int buckets[KEYS], slots[KEYS];
#pragma unroll
    for (int i = 0; i < KEYS; ++i) {
        if (i * THREADS + thread >= length) break;
        buckets[i] = rank_among<MOST_BUCKETS>(bounds, own[i]);
        slots[i] = atomicAdd(starts + buckets[i] + 1, 1);
    }
    __syncthreads();
    if (thread < 32) {
        constexpr int RUN = MOST_BUCKETS / 32;
        int* const sizes = starts + 1 + RUN * thread;
        int ends[RUN];
#pragma unroll
        for (int i = 0; i < RUN; ++i) ends[i] = sizes[i] + (i ? ends[i - 1] : 0);
        const int before = warp_prefix_sum(ends[RUN - 1], thread) - ends[RUN - 1];
#pragma unroll
        for (int i = 0; i < RUN; ++i) sizes[i] = before + ends[i];
        starts[0] = 0;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < KEYS; ++i) {
        if (i * THREADS + thread >= length) break;
        const int place = starts[buckets[i]] + slots[i];
        bucketed[place] = own[i], bucket_at[place] = buckets[i];
    }
    __syncthreads();
    for (int place = thread; place < length; place += THREADS) {
        const int start = starts[bucket_at[place]], end = starts[bucket_at[place] + 1];
        emit(start + count_below(bucketed + start, end - start, bucketed[place]), bucketed[place]);
    }
}

// A block for each bin. `order` gets the splats' rows or, if `marks` is given, their places among
// the marked splats; `mark_ends` is the prefix sum of the marks, which starts from `mark_base`.
extern "C" __global__ void __launch_bounds__(THREADS, 4) bin_sort(
    unsigned long long* keys, const int* ends, int base, const int* marks, const int* mark_ends,
    int mark_base, int* starts, int* order) {
    __shared__ Key chunk[CHUNK];
    const int start = blockIdx.x ? ends[blockIdx.x - 1] - base : 0;
    const int length = ends[blockIdx.x] - base - start;
    if (threadIdx.x == 0) starts[blockIdx.x] = start;
    keys += start;
    const auto emit = [&](int place, Key key) {
        const unsigned row = (unsigned)key, word = row / 32;
        order[start + place] =
            marks ? mark_ends[word] - mark_base - __popc((unsigned)marks[word] >> row % 32) : row;
    };

    for (int first = 0; first < length; first += CHUNK) {
        sort_chunk(keys + first, min(CHUNK, length - first), chunk, [&](int place, Key key) {
            if (length <= CHUNK) emit(place, key);
            else keys[first + place] = key;
        });
        __syncthreads();
    }
    if (length <= CHUNK) return;
    // A crowded bin: a key's place is the sum of its ranks in all the sorted chunks.
    const auto key_at = [&](int first, int i) {
        const int place = first + i * THREADS + threadIdx.x;
        return place < length ? keys[place] : ~0ull;
    };
    for (int first = 0; first < length; first += CHUNK) {
        Key own[KEYS];
        int places[KEYS];
#pragma unroll
        for (int i = 0; i < KEYS; ++i) own[i] = key_at(first, i), places[i] = i * THREADS + threadIdx.x;
        for (int other = 0; other < length; other += CHUNK) {
            if (other == first) continue;
#pragma unroll
            for (int i = 0; i < KEYS; ++i) chunk[i * THREADS + threadIdx.x] = key_at(other, i);
            __syncthreads();
#pragma unroll
            for (int i = 0; i < KEYS; ++i) places[i] += rank_among<CHUNK>(chunk, own[i]) + (chunk[CHUNK - 1] < own[i]);
            __syncthreads();
        }
#pragma unroll
        for (int i = 0; i < KEYS; ++i)
            if (own[i] != ~0ull) emit(places[i], own[i]);
    }
}
