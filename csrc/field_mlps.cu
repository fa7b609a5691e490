// The radiance field's two MLPs on tensor cores, as one kernel each way. A warp takes 16 samples at a
// time, and their activations never leave its registers: the backward pass computes them again.
#include "density.cuh"
#include "fast_math.cuh"
#include "layer.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS, BLOCK_ROWS = WARPS * SLAB_ROWS;
constexpr int HARMONICS = 16, GEOMETRY = 16, JOINED = HARMONICS + GEOMETRY, COLORS = 3;

struct Activations {
    Slab<FEATURES> features;
    Slab<WIDTH> hidden;
    Slab<GEOMETRY> geometry;
    Slab<JOINED> joined;
    Slab<WIDTH> first, second;
    Slab<COLORS> logits;
};

struct Network {
    Layer<WIDTH, FEATURES> hidden;
    Layer<GEOMETRY, WIDTH> geometry;
    Layer<WIDTH, JOINED> first;
    Layer<WIDTH, WIDTH> second;
    Layer<COLORS, WIDTH> logits;

    __device__ void load(const float* weights) {
        logits.load(second.load(first.load(geometry.load(hidden.load(weights)))));
        __syncthreads();
    }

    // Of the samples from `start` on. Those beyond `count` are zero throughout.
    __device__ __forceinline__ Activations forward(const __half* features, const Tile* views, long long start,
                                                   long long count) const {
        Activations a = {};
        Slab<HARMONICS> harmonics = {};
        a.features.each([&](Tile& tile, int row, int column) {
            const __half* at = features + column * count + start + row;
            if (start + row < count) tile = packed({float(at[0]), float(at[count])});
        });
        harmonics.each([&](Tile& tile, int row, int column) {
            if (start + row < count) tile = views[((start + row) * HARMONICS + column) / 2];
        });
        a.hidden = hidden.forward(a.features).rectified();
        a.geometry = geometry.forward(a.hidden);
        a.joined.copy<HARMONICS>(0, harmonics, 0);
        a.joined.copy<GEOMETRY>(tiles_of(HARMONICS), a.geometry, 0);
        a.first = first.forward(a.joined).rectified();
        a.second = second.forward(a.first).rectified();
        a.logits = logits.forward(a.second);
        return a;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) field_mlps(
    long long count,
    const __half* __restrict__ features,  // [FEATURES, count]
    const Tile* __restrict__ views,       // float16 [count, HARMONICS]
    const float* __restrict__ weights,    // of each layer in turn
    float* __restrict__ colors,           // [count, COLORS]
    float* __restrict__ densities) {      // [count]
    __shared__ Network network;
    network.load(weights);
    for (long long block = blockIdx.x; block * BLOCK_ROWS < count; block += gridDim.x) {
        const long long start = block * BLOCK_ROWS + threadIdx.x / 32 * SLAB_ROWS;
        Activations a = network.forward(features, views, start, count);
        a.logits.each([&](Tile tile, int row, int column) {
            if (start + row >= count) return;
            float* color = colors + COLORS * (start + row) + column;
            color[0] = sigmoid(unpacked(tile).x);
            if (column + 1 < COLORS) color[1] = sigmoid(unpacked(tile).y);
        });
        a.geometry.each([&](Tile tile, int row, int column) {
            if (start + row < count && column == 0) densities[start + row] = density_of(unpacked(tile).x);
        });
    }
}

// Each gradient has its value's shape. It adds to `d_weights`, and `d_views` may be null.
extern "C" __global__ void __launch_bounds__(THREADS, 2) field_mlps_backward(
    long long count, const __half* __restrict__ features, const Tile* __restrict__ views,
    const float* __restrict__ weights, const float* __restrict__ d_colors, const float* __restrict__ d_densities,
    __half* __restrict__ d_features, Tile* __restrict__ d_views, float* d_weights) {
    __shared__ Network network;
    __shared__ Tile stage[WARPS][16][32];
    network.load(weights);
    LayerGradient<WIDTH, FEATURES, WARPS> hidden;
    LayerGradient<GEOMETRY, WIDTH, WARPS> geometry;
    LayerGradient<WIDTH, JOINED, WARPS> first;
    LayerGradient<WIDTH, WIDTH, WARPS> second;
    LayerGradient<COLORS, WIDTH, WARPS> logits;

    for (long long block = blockIdx.x; block * BLOCK_ROWS < count; block += gridDim.x) {
        const long long start = block * BLOCK_ROWS + threadIdx.x / 32 * SLAB_ROWS;
        const Activations a = network.forward(features, views, start, count);
        Activations d;

        d.logits = a.logits;
        d.logits.each([&](Tile& tile, int row, int column) {
            const auto pull = [&](float logit, int channel) {
                if (start + row >= count || channel >= COLORS) return 0.f;
                return d_colors[COLORS * (start + row) + channel] * (1.f - sigmoid(logit)) * sigmoid(logit);
            };
            tile = packed({pull(unpacked(tile).x, column), pull(unpacked(tile).y, column + 1)});
        });
        logits.add(a.second, d.logits, stage);
        d.second = network.logits.backward(d.logits).where_positive(a.second);
        second.add(a.first, d.second, stage);
        d.first = network.second.backward(d.second).where_positive(a.first);
        first.add(a.joined, d.first, stage);
        d.joined = network.first.backward(d.first);
        d.joined.each([&](Tile tile, int row, int column) {
            if (d_views && start + row < count && column < HARMONICS)
                d_views[((start + row) * HARMONICS + column) / 2] = tile;
        });

        d.geometry.copy<GEOMETRY>(0, d.joined, tiles_of(HARMONICS));
        d.geometry.each([&](Tile& tile, int row, int column) {
            const float output = unpacked(row < 8 ? a.geometry.tiles[0][0] : a.geometry.tiles[0][1]).x;
            if (start + row >= count || column > 0 || is_capped(output)) return;
            tile = packed({unpacked(tile).x + d_densities[start + row] * density_of(output), unpacked(tile).y});
        });
        geometry.add(a.hidden, d.geometry, stage);
        d.hidden = network.geometry.backward(d.geometry).where_positive(a.hidden);
        hidden.add(a.features, d.hidden, stage);
        network.hidden.backward(d.hidden).each([&](Tile tile, int row, int column) {
            __half* at = d_features + column * count + start + row;
            if (start + row < count) at[0] = halves_of(tile).x, at[count] = halves_of(tile).y;
        });
    }
    logits.store(second.store(first.store(geometry.store(hidden.store(d_weights)))));
}
