// Each point's distance from the surface of the nearest ball. Reference: ops/ball_distance.py.

extern "C" __global__ void __launch_bounds__(256) ball_distance(
    const float* points, long long count, const float4* balls, int ball_count, float* distances) {
    const long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= count) return;
    const float x = points[3 * row], y = points[3 * row + 1], z = points[3 * row + 2];
    float least = 3e38f;
    for (int i = 0; i < ball_count; ++i) {
        const float4 ball = balls[i];  // the same for the whole warp, so one cached read
        const float dx = x - ball.x, dy = y - ball.y, dz = z - ball.z;
        least = fminf(least, sqrtf(dx * dx + dy * dy + dz * dz) - ball.w);
    }
    distances[row] = least;
}
