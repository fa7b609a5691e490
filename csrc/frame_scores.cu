// Sums of squared error and SSIM over part of a frame. Reference: metrics.py.
//
// A block takes 16x16 pixels, one a thread, and blurs their windows along rows and then columns.
#include "warp.cuh"

constexpr int SIDE = 16, THREADS = SIDE * SIDE;
constexpr int RADIUS = 5, TAPS = 2 * RADIUS + 1, PADDED = SIDE + 2 * RADIUS;
constexpr float C1 = 0.01f * 0.01f, C2 = 0.03f * 0.03f;

// Mirrors about the edge pixel. The clamp is for the part of a block that overhangs the image.
__device__ __forceinline__ int mirrored(int i, int size) {
    return max(0, i < 0 ? min(-i, size - 1) : i < size ? i : 2 * size - 2 - i);
}

// rendered, photo: [height, width, 3]; taps: [TAPS]; sums: pixels, squared error, SSIM.
extern "C" __global__ void __launch_bounds__(THREADS) frame_scores(
    const float* rendered, const float* photo, const bool* mask, const float* taps, int width,
    int height, int own_x0, int own_y0, int own_x1, int own_y1, double* sums) {
    __shared__ float patch[2][PADDED][PADDED], rows[4][PADDED][SIDE], partial[3][THREADS / 32];
    const int left = own_x0 + blockIdx.x * SIDE, top = own_y0 + blockIdx.y * SIDE;
    const int column = threadIdx.x % SIDE, row = threadIdx.x / SIDE;
    const int x = left + column, y = top + row;
    const bool scored = x < own_x1 && y < own_y1 && (!mask || mask[(long long)y * width + x]);

    float squared_error = 0.f, similarity = 0.f;
    for (int channel = 0; channel < 3; ++channel) {
        for (int i = threadIdx.x; i < PADDED * PADDED; i += THREADS) {
            const int r = i / PADDED, c = i % PADDED;
            const long long pixel = (long long)mirrored(top - RADIUS + r, height) * width +
                                    mirrored(left - RADIUS + c, width);
            const bool shown = !mask || mask[pixel];
            patch[0][r][c] = shown ? rendered[3 * pixel + channel] : 0.f;
            patch[1][r][c] = shown ? photo[3 * pixel + channel] : 0.f;
        }
        __syncthreads();
        const float error =
            patch[0][row + RADIUS][column + RADIUS] - patch[1][row + RADIUS][column + RADIUS];
        squared_error += error * error;
        for (int r = row; r < PADDED; r += SIDE) {
            float moments[4] = {};
#pragma unroll
            for (int tap = 0; tap < TAPS; ++tap) {
                const float a = patch[0][r][column + tap], b = patch[1][r][column + tap];
                moments[0] += taps[tap] * a, moments[1] += taps[tap] * b;
                moments[2] += taps[tap] * (a * a + b * b), moments[3] += taps[tap] * (a * b);
            }
#pragma unroll
            for (int n = 0; n < 4; ++n) rows[n][r][column] = moments[n];
        }
        __syncthreads();
        float moments[4] = {};
#pragma unroll
        for (int i = 0; i < 4 * TAPS; ++i)
            moments[i % 4] += taps[i / 4] * rows[i % 4][row + i / 4][column];
        const float product = moments[0] * moments[1];
        const float squares = moments[0] * moments[0] + moments[1] * moments[1];
        similarity += (2.f * product + C1) * (2.f * (moments[3] - product) + C2) /
                      ((squares + C1) * (moments[2] - squares + C2));
    }

    const float terms[3] = {1.f, squared_error / 3.f, similarity / 3.f};
#pragma unroll
    for (int n = 0; n < 3; ++n) {
        const float sum = warp_sum(scored ? terms[n] : 0.f);
        if (threadIdx.x % 32 == 0) partial[n][threadIdx.x / 32] = sum;
    }
    __syncthreads();
    if (threadIdx.x >= 3) return;
    double sum = 0.;
    for (int warp = 0; warp < THREADS / 32; ++warp) sum += partial[threadIdx.x][warp];
    atomicAdd(sums + threadIdx.x, sum);
}
