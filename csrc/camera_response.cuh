// A photo's exposure and its lens's vignetting, at one pixel. splatlab/ops/camera_response.py has the
// reference implementation and the formulas.
#pragma once
#include "staged.cuh"
#include "warp.cuh"

constexpr int WIDTH = 4, SUMS = 4;  // of a row of parameters; for each parameter

// How many rows on from its pointers a launch finds the photo's exposure, and its lens.
struct Rows {
    int exposure, lens;
};

struct ResponseInputs {
    const uchar3* photo;
    const float *exposure, *lens;      // either may be null
    float *exposure_sums, *lens_sums;  // rows of [WIDTH, SUMS], or null
    Staged<Rows> rows;
    int width, height, x0, y0;  // the photo's size, and the tile's corner in it
};

__device__ __forceinline__ int3 widened(uchar3 levels) { return make_int3(levels.x, levels.y, levels.z); }

struct Response {
    static constexpr int SATURATED = 253, ALL_SUMS = 6 * SUMS;

    const ResponseInputs& inputs;
    const Rows rows;
    float log_gain[3], tone, falloff[2], sums[ALL_SUMS] = {};

    __device__ __forceinline__ explicit Response(const ResponseInputs& inputs)
        : inputs(inputs), rows(inputs.rows.get()) {
        const auto value = [](const float* first, int row, int i) { return first ? first[WIDTH * row + i] : 0.f; };
#pragma unroll
        for (int c = 0; c < 3; ++c) log_gain[c] = value(inputs.exposure, rows.exposure, c);
        tone = value(inputs.exposure, rows.exposure, 3);
        falloff[0] = value(inputs.lens, rows.lens, 0), falloff[1] = value(inputs.lens, rows.lens, 1);
    }

    // One channel of a pixel.
    struct Channel {
        float color, below_middle, gain, toned, value, photo;
        bool is_clipped;

        __device__ __forceinline__ float corrected() const { return is_clipped ? 1.f : value; }
    };

    struct Pixel {
        float2 radial;
        Channel channels[3];

        __device__ __forceinline__ float3 corrected() const {
            return make_float3(channels[0].corrected(), channels[1].corrected(), channels[2].corrected());
        }
    };

    // The column and the row are the tile's.
    __device__ __forceinline__ Pixel at(int column, int row, float3 rgb, int3 photo) const {
        const float w = inputs.width, h = inputs.height;
        const float x = 2 * (inputs.x0 + column) + 1 - w, y = 2 * (inputs.y0 + row) + 1 - h;
        const float u = (x * x + y * y) * fast_reciprocal(w * w + h * h);
        const float2 radial = make_float2(u - 1.f / 3.f, 4.f * (u * (u - 0.8f) + 0.107f));
        const auto channel = [&](float color, int level, float log_gain) {
            const float gain = fast_exp2(LOG2_E * (falloff[0] * radial.x + falloff[1] * radial.y + log_gain));
            const float below_middle = 0.5f - fminf(color, 1.f), toned = 1.f + tone * below_middle;
            const float value = gain * color * toned;
            const bool is_clipped = level >= SATURATED && value > 1.f;
            return Channel{color, below_middle, gain, toned, value, level * (1.f / 255.f), is_clipped};
        };
        return {radial, {channel(rgb.x, photo.x, log_gain[0]), channel(rgb.y, photo.y, log_gain[1]),
                         channel(rgb.z, photo.z, log_gain[2])}};
    }

    __device__ __forceinline__ Pixel at(int pixel, int columns, const float3* rgb) const {
        return at(pixel % columns, pixel / columns, rgb[pixel], widened(inputs.photo[pixel]));
    }

    // The gradient of the pixel's colour, from that of the corrected one. It adds to the thread's sums.
    __device__ __forceinline__ float3 pull(const Pixel& pixel, float3 d_out) {
        const auto of_channel = [&](int c, float d_corrected) {
            const Channel& own = pixel.channels[c];
            const float grad = own.is_clipped ? 0.f : d_corrected, error = fabsf(own.value - own.photo);
            const auto add = [&](int parameter, float slope) {
                const float size = fabsf(grad * slope);
                float* sum = sums + SUMS * parameter;
                sum[0] += grad * slope, sum[1] += size, sum[2] += size * error, sum[3] += size * fabsf(slope);
            };
            add(c, own.value);
            add(3, own.gain * own.color * own.below_middle);
            add(4, own.value * pixel.radial.x);
            add(5, own.value * pixel.radial.y);
            return grad * own.gain * (own.toned - (own.color <= 1.f ? tone * own.color : 0.f));
        };
        return {of_channel(0, d_out.x), of_channel(1, d_out.y), of_channel(2, d_out.z)};
    }

    using WarpSums = float[ALL_SUMS];

    // With the whole block: add the threads' sums to the rows'. `partial` is shared, with one for each warp.
    __device__ __forceinline__ void flush(WarpSums* partial) const {
        const int lane = threadIdx.x % 32, held = folded_index<ALL_SUMS>(lane);
        const float of_warp = warp_fold(sums, lane);
        if (held >= 0) partial[threadIdx.x / 32][held] = of_warp;
        __syncthreads();
        if (threadIdx.x >= ALL_SUMS) return;
        float total = 0.f;
        for (int warp = 0; warp < blockDim.x / 32; ++warp) total += partial[warp][threadIdx.x];
        float* into = threadIdx.x < WIDTH * SUMS ? inputs.exposure_sums : inputs.lens_sums;
        const int row = threadIdx.x < WIDTH * SUMS ? rows.exposure : rows.lens;
        if (into) atomicAdd(into + WIDTH * SUMS * row + threadIdx.x % (WIDTH * SUMS), total);
    }
};
