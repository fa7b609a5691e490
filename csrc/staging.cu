// What a step needs so that the host does not wait for it.

// Writes its own argument to device memory. The driver copies a launch's arguments at once, so the
// host needs no pinned buffer that must outlive a transfer.
constexpr int WORDS = 128;

struct Words {
    int at[WORDS];
};

extern "C" __global__ void __launch_bounds__(WORDS) store_words(
    const __grid_constant__ Words words, int first, int count, int* out) {
    if (first + (int)threadIdx.x < count) out[first + threadIdx.x] = words.at[threadIdx.x];
}

// One thread. `needed` has the most overlaps of a tile, and the most splats that a view saw, which
// this raises to the last column of `ends` [views, words]. A step is void once either has exceeded its
// capacity. It skips its update if it is void, or if its loss is not finite.
extern "C" __global__ void judge_step(const float* losses, int terms, const int* ends, int views, int words,
                                      int overlaps, int rows, int* needed, int* is_void, float* skip) {
    for (int view = 1; words && view <= views; ++view)
        needed[1] = max(needed[1], ends[(long long)view * words - 1]);
    float loss = 0.f;
    for (int term = 0; term < terms; ++term) loss += losses[term];
    *is_void = needed[0] > overlaps || needed[1] > rows;
    *skip = *is_void || !isfinite(loss);
}
