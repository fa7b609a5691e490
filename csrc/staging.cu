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
