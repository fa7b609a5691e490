// How well a photo matches another that is warped onto it. Reference: ops/plane_sweep.py.
//
// A block takes a patch of cells on one plane, with a rim as wide as a window reaches. Each thread
// finds the moments of one cell, and those inside the rim then sum them over their windows.
constexpr int CELL = 3, NARROW_RADIUS = 1, WIDE_RADIUS = 3;
constexpr int COLUMNS = 32, ROWS = 16, THREADS = COLUMNS * ROWS;
constexpr float NOISE_VARIANCE = 1e-5f;
enum Moment { WARPED, WARPED_SQUARE, OWN, OWN_SQUARE, PRODUCT, MOMENTS };

// The point (x, y) at inverse depth q is at `(x, y, 1, q) @ rows` in the source.
struct Warp {
    float rows[4][3];

    // From -1 to 1 over the source.
    __device__ float2 operator()(float x, float y, float q) const {
        float place[3];
#pragma unroll
        for (int i = 0; i < 3; ++i)
            place[i] = rows[0][i] * x + rows[1][i] * y + rows[2][i] + rows[3][i] * q;
        const float scale = 1.f / fmaxf(place[2], 1e-6f);
        return make_float2(place[0] * scale, place[1] * scale);
    }
};

// Bilinear, and beyond the border as on it.
__device__ float sample(const float* image, int width, int height, float2 at) {
    const float x = fminf(fmaxf(((at.x + 1.f) * width - 1.f) / 2.f, 0.f), width - 1.f);
    const float y = fminf(fmaxf(((at.y + 1.f) * height - 1.f) / 2.f, 0.f), height - 1.f);
    const int x0 = x, y0 = y, x1 = min(x0 + 1, width - 1), y1 = min(y0 + 1, height - 1);
    const float *upper = image + y0 * width, *lower = image + y1 * width;
    const float above = upper[x0] + (x - x0) * (upper[x1] - upper[x0]);
    const float below = lower[x0] + (x - x0) * (lower[x1] - lower[x0]);
    return above + (y - y0) * (below - above);
}

// The cells within `radius` of `index`, among `size`.
__device__ int cells_within(int radius, int index, int size) {
    return min(index + radius, size - 1) - max(index - radius, 0) + 1;
}

// Over the window around this thread's cell, of which `cells` lie in the photo.
template <int RADIUS>
__device__ float window_correlation(const float (&patch)[MOMENTS][ROWS][COLUMNS], int cells) {
    const int left = threadIdx.x - RADIUS, top = threadIdx.y - RADIUS;
    float means[MOMENTS];
#pragma unroll
    for (int m = 0; m < MOMENTS; ++m) {
        float sum = 0.f;
        for (int r = 0; r <= 2 * RADIUS; ++r)
            for (int c = 0; c <= 2 * RADIUS; ++c) sum += patch[m][top + r][left + c];
        means[m] = sum / (cells * CELL * CELL);
    }
    const float variance = fmaxf(means[WARPED_SQUARE] - means[WARPED] * means[WARPED], 0.f);
    const float own_variance = fmaxf(means[OWN_SQUARE] - means[OWN] * means[OWN], 0.f);
    return (means[PRODUCT] - means[WARPED] * means[OWN]) *
           rsqrtf((variance + NOISE_VARIANCE) * (own_variance + NOISE_VARIANCE));
}

// grey: [CELL rows, CELL columns]; source: [height, width]; scores: [gridDim.z, rows, columns].
extern "C" __global__ void __launch_bounds__(THREADS) plane_correlation(
    const float* grey, int columns, int rows, const float* source, int width, int height, Warp warp,
    const float* inverse_depths, float* scores) {
    __shared__ float patch[MOMENTS][ROWS][COLUMNS];
    const int c = threadIdx.x, r = threadIdx.y, plane = blockIdx.z;
    const int column = (int)blockIdx.x * (COLUMNS - 2 * WIDE_RADIUS) - WIDE_RADIUS + c;
    const int row = (int)blockIdx.y * (ROWS - 2 * WIDE_RADIUS) - WIDE_RADIUS + r;
    const bool in_photo = column >= 0 && column < columns && row >= 0 && row < rows;
    const float q = inverse_depths[plane];

    float sums[MOMENTS] = {};
    if (in_photo) {
#pragma unroll
        for (int i = 0; i < CELL * CELL; ++i) {
            const int x = CELL * column + i % CELL, y = CELL * row + i / CELL;
            const float warped = sample(source, width, height, warp(x + 0.5f, y + 0.5f, q));
            const float own = grey[y * CELL * columns + x];
            sums[WARPED] += warped;
            sums[WARPED_SQUARE] += warped * warped;
            sums[OWN] += own;
            sums[OWN_SQUARE] += own * own;
            sums[PRODUCT] += warped * own;
        }
    }
#pragma unroll
    for (int m = 0; m < MOMENTS; ++m) patch[m][r][c] = sums[m];
    __syncthreads();

    if (!in_photo || min(min(c, COLUMNS - 1 - c), min(r, ROWS - 1 - r)) < WIDE_RADIUS) return;
    const auto cells = [&](int radius) {
        return cells_within(radius, column, columns) * cells_within(radius, row, rows);
    };
    const float narrow = window_correlation<NARROW_RADIUS>(patch, cells(NARROW_RADIUS));
    const float wide = window_correlation<WIDE_RADIUS>(patch, cells(WIDE_RADIUS));
    const float2 center = warp(CELL * (column + 0.5f), CELL * (row + 0.5f), q);
    const bool in_source = fmaxf(fabsf(center.x), fabsf(center.y)) < 1.f;
    const long long cell = ((long long)plane * rows + row) * columns + column;
    scores[cell] = in_source ? (narrow + wide) / 2.f : 0.f;
}
