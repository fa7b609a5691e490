// A photo's exposure and its lens's vignetting, applied to a rendering in one pass each way, and
// their update. splatlab/ops/camera_response.py has the reference implementation and the formulas.
#include "staged.cuh"
#include "warp.cuh"

constexpr int THREADS = 256;
constexpr int WIDTH = 4, SUMS = 4;  // of a row of parameters; for each parameter
constexpr int SATURATED = 253;

struct Window {
    int width, height, x0, y0;  // the photo's size, and the tile's corner in it
};

// How many rows on from its pointers a launch finds the photo's exposure, and its lens.
struct Rows {
    int exposure, lens;
};

struct Rates {
    float exposure, exposure_pull, lens, lens_pull;
};

struct Response {
    float log_gain[3], tone, falloff[2];

    // Either row may be null.
    __device__ Response(const float* exposure, const float* lens, Rows rows) {
        if (exposure) exposure += WIDTH * rows.exposure;
        if (lens) lens += WIDTH * rows.lens;
#pragma unroll
        for (int c = 0; c < 3; ++c) log_gain[c] = exposure ? exposure[c] : 0.f;
        tone = exposure ? exposure[3] : 0.f;
        falloff[0] = lens ? lens[0] : 0.f, falloff[1] = lens ? lens[1] : 0.f;
    }

    __device__ float gain(int channel, float2 radial) const {
        return fast_exp2(LOG2_E * (falloff[0] * radial.x + falloff[1] * radial.y + log_gain[channel]));
    }
};

__device__ __forceinline__ float2 radial_basis(const Window& window, int column, int row) {
    const float w = window.width, h = window.height;
    const float x = 2 * (window.x0 + column) + 1 - w, y = 2 * (window.y0 + row) + 1 - h;
    const float u = (x * x + y * y) * fast_reciprocal(w * w + h * h);
    return make_float2(u - 1.f / 3.f, 4.f * (u * (u - 0.8f) + 0.107f));
}

__device__ __forceinline__ float below_middle(float color) { return 0.5f - fminf(color, 1.f); }

extern "C" __global__ void __launch_bounds__(THREADS) response_forward(
    const float* rgb, const unsigned char* photo, const float* exposure, const float* lens,
    Staged<Rows> rows, Window window, int columns, int pixels, float* out) {
    const Response response(exposure, lens, rows.get());
    for (int pixel = blockIdx.x * THREADS + threadIdx.x; pixel < pixels; pixel += gridDim.x * THREADS) {
        const float2 radial = radial_basis(window, pixel % columns, pixel / columns);
#pragma unroll
        for (int c = 0; c < 3; ++c) {
            const long long at = 3ll * pixel + c;
            const float color = rgb[at];
            const float value = response.gain(c, radial) * color * (1.f + response.tone * below_middle(color));
            out[at] = photo[at] >= SATURATED && value > 1.f ? 1.f : value;
        }
    }
}

// Adds to the rows' sums, each [WIDTH, SUMS], unless null.
extern "C" __global__ void __launch_bounds__(THREADS) response_backward(
    const float* rgb, const unsigned char* photo, const float* exposure, const float* lens,
    Staged<Rows> staged_rows, Window window, int columns, int pixels, const float* d_out,
    float* d_rgb, float* exposure_sums, float* lens_sums) {
    constexpr int ALL = 6 * SUMS;
    __shared__ float partial[THREADS / 32][ALL];
    const Rows rows = staged_rows.get();
    const Response response(exposure, lens, rows);
    float sums[ALL] = {};
    for (int pixel = blockIdx.x * THREADS + threadIdx.x; pixel < pixels; pixel += gridDim.x * THREADS) {
        const float2 radial = radial_basis(window, pixel % columns, pixel / columns);
#pragma unroll
        for (int c = 0; c < 3; ++c) {
            const long long at = 3ll * pixel + c;
            const float color = rgb[at], gain = response.gain(c, radial);
            const float toned = 1.f + response.tone * below_middle(color), value = gain * color * toned;
            const float grad = photo[at] >= SATURATED && value > 1.f ? 0.f : d_out[at];
            d_rgb[at] = grad * gain * (toned - (color <= 1.f ? response.tone * color : 0.f));
            const float error = fabsf(value - photo[at] * (1.f / 255.f));
            const auto add = [&](int parameter, float slope) {
                const float size = fabsf(grad * slope);
                float* own = sums + SUMS * parameter;
                own[0] += grad * slope, own[1] += size, own[2] += size * error, own[3] += size * fabsf(slope);
            };
            add(c, value);
            add(3, gain * color * below_middle(color));
            add(4, value * radial.x);
            add(5, value * radial.y);
        }
    }
    const int lane = threadIdx.x % 32, held = folded_index<ALL>(lane);
    const float of_warp = warp_fold(sums, lane);
    if (held >= 0) partial[threadIdx.x / 32][held] = of_warp;
    __syncthreads();
    if (threadIdx.x >= ALL) return;
    float total = 0.f;
    for (int warp = 0; warp < THREADS / 32; ++warp) total += partial[warp][threadIdx.x];
    float* into = threadIdx.x < WIDTH * SUMS ? exposure_sums : lens_sums;
    const int row = threadIdx.x < WIDTH * SUMS ? rows.exposure : rows.lens;
    if (into) atomicAdd(into + WIDTH * SUMS * row + threadIdx.x % (WIDTH * SUMS), total);
}

// One block. The first `photos` rows are exposures, and the rest lenses. It clears the sums.
extern "C" __global__ void __launch_bounds__(THREADS) response_update(
    float* values, float4* sums, int photos, int rows, const float* skip,
    Staged<Rates> staged_rates, float limit) {
    const Rates rates = staged_rates.get();
    __shared__ float partial[THREADS];
    const bool skips = *skip != 0.f;
    float total = 0.f;  // a thread keeps to one column
    for (int at = threadIdx.x; at < WIDTH * rows; at += THREADS) {
        const float4 sum = sums[at];
        const bool is_exposure = at < WIDTH * photos;
        const float rate = is_exposure ? rates.exposure : rates.lens;
        const float miss = sum.x / sum.y * (sum.z / sum.w);
        float value = values[at];
        if (!skips && fabsf(miss) < 1e18f) {  // not a number for a row that the step did not use
            value -= rate * clamped(miss, -limit, limit);
            const float pull = rate * (is_exposure ? rates.exposure_pull : rates.lens_pull * fabsf(value));
            values[at] = value -= clamped(value, -pull, pull);
        }
        if (is_exposure) total += value;
        sums[at] = make_float4(0.f, 0.f, 0.f, 0.f);
    }
    partial[threadIdx.x] = total;
    __syncthreads();
    if (skips || photos == 0) return;
    total = 0.f;
    for (int i = threadIdx.x % WIDTH; i < THREADS; i += WIDTH) total += partial[i];
    for (int at = threadIdx.x; at < WIDTH * photos; at += THREADS) values[at] -= total / photos;
}
