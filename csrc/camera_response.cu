// A photo's exposure and its lens's vignetting, applied to a rendering in one pass each way, and
// their update.
#include "camera_response.cuh"

constexpr int THREADS = 256;

struct Rates {
    float exposure, exposure_pull, lens, lens_pull;
};

extern "C" __global__ void __launch_bounds__(THREADS) response_forward(
    const float3* rgb, const __grid_constant__ ResponseInputs inputs, int columns, int pixels, float3* out) {
    const Response response(inputs);
    for (int pixel = blockIdx.x * THREADS + threadIdx.x; pixel < pixels; pixel += gridDim.x * THREADS)
        out[pixel] = response.at(pixel, columns, rgb).corrected();
}

extern "C" __global__ void __launch_bounds__(THREADS) response_backward(
    const float3* rgb, const __grid_constant__ ResponseInputs inputs, int columns, int pixels, const float3* d_out,
    float3* d_rgb) {
    Response response(inputs);
    for (int pixel = blockIdx.x * THREADS + threadIdx.x; pixel < pixels; pixel += gridDim.x * THREADS)
        d_rgb[pixel] = response.pull(response.at(pixel, columns, rgb), d_out[pixel]);
    __shared__ Response::WarpSums partial[THREADS / 32];
    response.flush(partial);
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
