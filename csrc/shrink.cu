// Shrinks a photo's layers by averaging over areas. Reference: `resized` in splatlab/data/coarse.py.
constexpr int THREADS = 256;

// The source pixels under one new pixel, along one axis. In units of which a source pixel has `to`
// and a new one `from`, all edges are whole numbers.
struct Footprint {
    long long start, end;
    int to, first, last, nearest;

    __device__ Footprint(int index, int from, int to)
        : start((long long)index * from), end(start + from), to(to), first(start / to),
          last((end - 1) / to), nearest((start + end) / (2 * to)) {}

    // Like OpenCV, this leaves out slivers.
    __device__ float share(int source) const {
        const long long edge = (long long)source * to;
        const float covered = min(edge + to, end) - max(edge, start);
        return covered > 1e-3f * to ? covered / (end - start) : 0.f;
    }
};

// A thread for each new pixel. All layers but rgb may be null.
extern "C" __global__ void __launch_bounds__(THREADS) shrink(
    const unsigned char* rgb, const unsigned char* alpha, const bool* mask, const float* depth,
    int width, int height, int new_width, int new_height, unsigned char* new_rgb,
    unsigned char* new_alpha, bool* new_mask, float* new_depth) {
    const long long pixel = (long long)blockIdx.x * THREADS + threadIdx.x;
    if (pixel >= (long long)new_width * new_height) return;
    const Footprint columns(pixel % new_width, width, new_width);
    const Footprint rows(pixel / new_width, height, new_height);
    float sums[3] = {}, total = 0.f;
    bool unmasked = true;
    for (int y = rows.first; y <= rows.last; ++y) {
        const float of_row = rows.share(y);
        for (int x = columns.first; x <= columns.last; ++x) {
            const long long source = (long long)y * width + x;
            const float share = of_row * columns.share(x);
            const float weight = alpha ? share * alpha[source] : share;
#pragma unroll
            for (int c = 0; c < 3; ++c) sums[c] += weight * rgb[3 * source + c];
            total += weight;
            if (mask && share > 0.f) unmasked &= mask[source];
        }
    }
#pragma unroll
    for (int c = 0; c < 3; ++c) new_rgb[3 * pixel + c] = __float2int_rn(sums[c] / fmaxf(total, 1e-3f));
    if (alpha) new_alpha[pixel] = __float2int_rn(total);
    if (mask) new_mask[pixel] = unmasked;
    if (depth) new_depth[pixel] = depth[(long long)rows.nearest * width + columns.nearest];
}
