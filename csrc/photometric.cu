// L1 + SSIM of a rendering against a uint8 photo, with the gradient. Reference: ops/photometric.py.
//
// A block takes 32x32 pixels, and a thread four of them in a column. `photometric_windows` finds
// each window's SSIM and its slopes in the window's three sums; `photometric_pixels` blurs the
// slopes back onto the pixels. Indices have 32 bits, since wider ones take more instructions.
#include "staged.cuh"
#include "warp.cuh"

constexpr int SIDE = 32, THREADS = 256, RUN = 4;
constexpr int RADIUS = 5, TAPS = 2 * RADIUS + 1, PADDED = SIDE + 2 * RADIUS;
constexpr float C1 = 0.01f * 0.01f, C2 = 0.03f * 0.03f;

// The odd row lengths keep both passes free of bank conflicts.
using Patch = float[PADDED][PADDED + 1];
using Rows = float[PADDED][SIDE + 1];

struct Images {
    const float *rgb, *alpha;
    const unsigned char *photo, *photo_alpha;
    float3 background;

    __device__ float background_of(int channel) const {
        return channel == 0 ? background.x : channel == 1 ? background.y : background.z;
    }

    // The rendering and the photo, each over the background.
    __device__ float2 at(unsigned pixel, int channel) const {
        const float behind = background_of(channel);
        const float rendered = rgb[3 * pixel + channel] + (1.f - alpha[pixel]) * behind;
        const float wanted = photo[3 * pixel + channel] * (1.f / 255.f);
        const int clear = photo_alpha ? 255 - photo_alpha[pixel] : 0;
        return make_float2(rendered, wanted + (behind - wanted) * (clear * (1.f / 255.f)));
    }
};

// Fills N planes of the block's padded patch by read(pixel, values). Outside the image it repeats the
// border, where no window is whole. Without a branch among them, all the loads overlap.
template <int N, class Read>
__device__ __forceinline__ void fill(Patch* patch, int width, int height, Read read) {
    constexpr int ROWS_AT_ONCE = THREADS / PADDED, ROUNDS = PADDED / ROWS_AT_ONCE;
    static_assert(PADDED % ROWS_AT_ONCE == 0);
    const int column = threadIdx.x % PADDED, row = threadIdx.x / PADDED;
    if (row == ROWS_AT_ONCE) return;
    const int x = min(max((int)blockIdx.x * SIDE - RADIUS + column, 0), width - 1);
    const int top = blockIdx.y * SIDE - RADIUS + row;
    float values[ROUNDS][N];
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round)
        read(min(max(top + round * ROWS_AT_ONCE, 0), height - 1) * width + x, values[round]);
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
#pragma unroll
        for (int n = 0; n < N; ++n) patch[n][row + round * ROWS_AT_ONCE][column] = values[round][n];
    }
}

// RUN neighbouring outputs of the Gaussian filter; read(i, values) gives the N planes' ith input.
template <int N, class Read>
__device__ __forceinline__ void filter(Read read, float (&sums)[RUN][N]) {
    constexpr float weights[TAPS] = {
        0.00102838008f, 0.00759875814f, 0.0360007721f, 0.10936069f,    0.213005538f,  0.266011725f,
        0.213005538f,   0.10936069f,    0.0360007721f, 0.00759875814f, 0.00102838008f};
#pragma unroll
    for (int i = 0; i < RUN + TAPS - 1; ++i) {
        float values[N];
        read(i, values);
#pragma unroll
        for (int out = 0; out < RUN; ++out) {
#pragma unroll
            for (int n = 0; n < N; ++n) {
                if (i == out) sums[out][n] = 0.f;
                if (i >= out && i - out < TAPS) sums[out][n] += weights[i - out] * values[n];
            }
        }
    }
}

// Blurs N planes, which read(row, column, values) takes from the patch, at this thread's pixels.
template <int N, class Read>
__device__ __forceinline__ void blur(Read read, Rows* rows, float (&sums)[RUN][N]) {
    __syncthreads();
    for (int item = threadIdx.x; item < PADDED * (SIDE / RUN); item += THREADS) {
        const int row = item % PADDED, column = item / PADDED * RUN;
        filter<N>([&](int i, float* values) { read(row, column + i, values); }, sums);
#pragma unroll
        for (int i = 0; i < RUN * N; ++i) rows[i % N][row][column + i / N] = sums[i / N][i % N];
    }
    __syncthreads();
    const int column = threadIdx.x % SIDE, row = threadIdx.x / SIDE * RUN;
    filter<N>(
        [&](int i, float* values) {
#pragma unroll
            for (int n = 0; n < N; ++n) values[n] = rows[n][row + i][column];
        },
        sums);
}

__device__ __forceinline__ void add_block_sum(float value, float* total) {
    __shared__ float partial[THREADS / 32];
    value = warp_sum(value);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    value = warp_sum(threadIdx.x < THREADS / 32 ? partial[threadIdx.x] : 0.f);
    if (threadIdx.x == 0) atomicAdd(total, value);
}

// The grid has a layer for each channel. slopes: [channel, 3, height, width]
extern "C" __global__ void __launch_bounds__(THREADS, 4) photometric_windows(
    const float* rgb, const float* alpha, const unsigned char* photo,
    const unsigned char* photo_alpha, const bool* mask, Staged<float3> background, int width,
    int height, int own_x0, int own_y0, int own_x1, int own_y1, Staged<float> staged_weight,
    float* slopes, float* totals) {
    __shared__ Patch patch[2];
    __shared__ Rows rows[4];
    const float weight = staged_weight.get();
    const Images images = {rgb, alpha, photo, photo_alpha, background.get()};
    const int x = blockIdx.x * SIDE + threadIdx.x % SIDE;
    const int top = blockIdx.y * SIDE + threadIdx.x / SIDE * RUN;
    const unsigned plane = width * height;

    float masked[RUN][1] = {};
    if (mask) {
        fill<1>(patch, width, height, [&](unsigned pixel, float* v) { v[0] = !mask[pixel]; });
        blur<1>([&](int row, int column, float* v) { v[0] = patch[0][row][column]; }, rows, masked);
    }

    const int channel = blockIdx.z;
    float loss = 0.f;
    fill<2>(patch, width, height, [&](unsigned pixel, float* v) {
        const float2 pair = images.at(pixel, channel);
        v[0] = pair.x, v[1] = pair.y;
    });
    float sums[RUN][4];
    blur<4>(
        [&](int row, int column, float* v) {
            const float a = patch[0][row][column], b = patch[1][row][column];
            v[0] = a, v[1] = b, v[2] = a * a + b * b, v[3] = a * b;
        },
        rows, sums);
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
        const int y = top + i;
        if (x >= width || y >= height) continue;
        const bool whole = x >= RADIUS && x < width - RADIUS && y >= RADIUS &&
                           y < height - RADIUS && masked[i][0] == 0.f;
        const float a = sums[i][0], b = sums[i][1], squares = a * a + b * b;
        const float luminance = 2.f * a * b + C1, structure = 2.f * (sums[i][3] - a * b) + C2;
        const float per_luminance = fast_reciprocal(squares + C1);
        const float per_structure = fast_reciprocal(sums[i][2] - squares + C2);
        const float scale = per_luminance * per_structure, ssim = luminance * structure * scale;
        const float by_mean = 2.f * (b * (structure - luminance) * scale -
                                     a * ssim * (per_luminance - per_structure));
        const unsigned at = 3 * channel * plane + y * width + x;
        slopes[at] = whole ? -weight * by_mean : 0.f;
        slopes[at + plane] = whole ? weight * ssim * per_structure : 0.f;
        slopes[at + 2 * plane] = whole ? -weight * 2.f * luminance * scale : 0.f;
        if (whole && x >= own_x0 && x < own_x1 && y >= own_y0 && y < own_y1) loss += 1.f - ssim;
    }
    add_block_sum(weight * loss, totals + 1);
}

extern "C" __global__ void __launch_bounds__(THREADS, 4) photometric_pixels(
    const float* rgb, const float* alpha, const unsigned char* photo,
    const unsigned char* photo_alpha, const bool* mask, Staged<float3> background, int width,
    int height, int own_x0, int own_y0, int own_x1, int own_y1, Staged<float> staged_weight,
    const float* slopes, float* totals, float* d_rgb, float* d_alpha) {
    __shared__ Patch patch[3];
    __shared__ Rows rows[3];
    const float weight = staged_weight.get();
    const Images images = {rgb, alpha, photo, photo_alpha, background.get()};
    const int x = blockIdx.x * SIDE + threadIdx.x % SIDE;
    const int top = blockIdx.y * SIDE + threadIdx.x / SIDE * RUN;
    const unsigned plane = width * height;

    float loss = 0.f, d_coverage[RUN] = {};
#pragma unroll 1
    for (int channel = 0; channel < 3; ++channel) {
        fill<3>(patch, width, height, [&](unsigned pixel, float* v) {
#pragma unroll
            for (int n = 0; n < 3; ++n) v[n] = slopes[(3 * channel + n) * plane + pixel];
        });
        float2 pairs[RUN];  // asked for early, to arrive during the blur
#pragma unroll
        for (int i = 0; i < RUN; ++i)
            pairs[i] = images.at(min(top + i, height - 1) * width + min(x, width - 1), channel);
        float sums[RUN][3];
        blur<3>(
            [&](int row, int column, float* v) {
#pragma unroll
                for (int n = 0; n < 3; ++n) v[n] = patch[n][row][column];
            },
            rows, sums);
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            const int y = top + i;
            if (x >= width || y >= height) continue;
            const unsigned pixel = y * width + x;
            const float2 pair = pairs[i];
            const float error = pair.x - pair.y, sign = (error > 0.f) - (error < 0.f);
            float grad = 0.f;
            if (x >= own_x0 && x < own_x1 && y >= own_y0 && y < own_y1 && (!mask || mask[pixel])) {
                loss += fabsf(error);
                grad = weight * sign + sums[i][0] + 2.f * pair.x * sums[i][1] + pair.y * sums[i][2];
            }
            d_rgb[3 * pixel + channel] = grad;
            d_coverage[i] -= grad * images.background_of(channel);
            if (channel == 2) d_alpha[pixel] = d_coverage[i];
        }
    }
    add_block_sum(weight * loss, totals);
}
