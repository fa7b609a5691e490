// Slicing a bilateral grid at the pixels of an image.
//
// A block takes a patch of pixels inside one grid cell, and each of its warps four rows of it.
// Interpolation in y is the same along a row, so it is done once a row, into a shared table, and
// the gradient's y weights are applied once a row too. That halves the work for a pixel.
//
// The grid's gradient needs no atomics until a block ends, and costs the same for a photo and for noise.
#include "bilagrid_sums.cuh"
#include "camera_response.cuh"

#ifndef RESPONSE
#define RESPONSE 0  // exposure and vignetting come first; only for one image
#endif

// The table is [row][level][left, right - left][3] in float4. An odd stride avoids bank conflicts.
constexpr int LEVEL_STRIDE = 7, ROW_STRIDE = LEVELS * LEVEL_STRIDE;
constexpr int ITEMS = LEVELS * 12 * 2;  // floats in one of its rows

// The block's pixels along one axis of the image, all in one cell.
struct Span {
    int cell, begin, count;
    float first, step, scale;

    // How far through the cell the i-th pixel is. The numerator is a whole number, so it is exact.
    __device__ float fraction(int i) const { return (first + i * step) * scale; }
    __device__ float pitch() const { return step * scale; }
};

// The image has `size` pixels from `origin` on, of a photo's `photo`. Each cell that it touches is
// cut into `parts` spans of `length` pixels.
__device__ inline Span find_span(unsigned block, unsigned parts, int length, int origin, int size,
                                 int photo, int nodes) {
    const unsigned cells = nodes - 1, last = max(photo - 1, 1);
    const unsigned cell = min(origin * cells / last, cells - 1) + block / parts;
    const int low = (cell * last + cells - 1) / cells;
    const int high = cell + 1 == cells ? photo : ((cell + 1) * last + cells - 1) / cells;
    const int begin = max(low, origin) + block % parts * length;
    const int count = cell < cells ? min(min(high, origin + size) - begin, length) : 0;
    return {(int)cell, begin - origin, count, (float)(begin * cells - cell * last), (float)cells,
            1.f / last};
}

struct Patch {
    Span x, y;
    bool valid;
    int W, H;
    long long corner;  // the cell's first node in the grids
    long long pixel;   // the first pixel of the warp's first row
    int rows;          // the warp's

    __device__ int rows_at(int column) const { return column < x.count ? rows : 0; }

    // Item (level, channel, side): how far its upper node is from the corner, and where it is in a table row.
    __device__ unsigned node(unsigned item) const {
        return (item / 2 % 12 * LEVELS + item / 24) * (H * W) + item % 2;
    }
    __device__ static int slot(unsigned item) {
        return item / 24 * 4 * LEVEL_STRIDE + item % 2 * 12 + item / 2 % 12;
    }
};

__device__ inline Patch find_patch(const long long* index, const long long* offsets, int N, int H,
                                   int W, int h, int w, int photo_h, int photo_w, int y0, int x0,
                                   int parts_y, int parts_x, int columns) {
    const int image = blockIdx.z, warp = threadIdx.x / 32;
    const long long grid = index ? index[image] : image;
    const long long left = offsets ? offsets[2 * image] : x0;
    const long long top = offsets ? offsets[2 * image + 1] : y0;
    Patch p;
    p.valid = grid >= 0 && grid < N && left >= 0 && left <= photo_w - w && top >= 0 &&
              top <= photo_h - h;
    p.x = find_span(blockIdx.x, parts_x, columns, p.valid ? left : 0, w, photo_w, W);
    p.y = find_span(blockIdx.y, parts_y, blockDim.x / 32 * ROWS, p.valid ? top : 0, h, photo_h, H);
    p.W = W;
    p.H = H;
    p.corner = ((p.valid ? grid : 0) * 12 * LEVELS * H + p.y.cell) * W + p.x.cell;
    p.pixel = ((long long)image * h + p.y.begin + warp * ROWS) * w + p.x.begin;
    p.rows = p.y.count - warp * ROWS;
    return p;
}

// From the item's upper and lower node.
__device__ inline void fill_item(float4* table, const Patch& p, int item, float2 nodes) {
    const float upper = nodes.x, rise = nodes.y - upper;
    float value = p.valid ? upper + p.y.fraction(0) * rise : not_a_number();
    float slope = p.y.pitch() * rise;
    const float left_value = __shfl_xor_sync(ALL_LANES, value, 1);
    const float left_slope = __shfl_xor_sync(ALL_LANES, slope, 1);
    if (item % 2) value -= left_value, slope -= left_slope;
    if (item >= ITEMS) return;
    float* entry = (float*)table + Patch::slot(item);
#pragma unroll 1
    for (int top = 0; top < p.y.count; top += ROWS, value += ROWS * slope)
#pragma unroll
        for (int row = 0; row < ROWS; row++)
            entry[(top + row) * 4 * ROW_STRIDE] = value + row * slope;
}

__device__ inline void fill_table(float4* table, const float* grids, const Patch& p) {
    // Whole warps go round, for the shuffle. The grid is seldom in the cache, so they load ahead.
    constexpr int AHEAD = 3;
    for (int first = threadIdx.x / 32 * 32; first < ITEMS; first += AHEAD * blockDim.x) {
        float2 nodes[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; i++) {
            const float* node = grids + p.corner + p.node(min(first + i * blockDim.x + threadIdx.x % 32, ITEMS - 1));
            nodes[i] = make_float2(node[0], node[p.W]);
        }
#pragma unroll
        for (int i = 0; i < AHEAD; i++)
            if (first + i * blockDim.x < ITEMS)
                fill_item(table, p, first + i * blockDim.x + threadIdx.x % 32, nodes[i]);
    }
    __syncthreads();
}

// Row i of the map, a fraction fx through the cell, from one level's entry in the table.
__device__ inline float4 map_row(const float4* entry, int i, float fx) {
    const float4 a = entry[i], b = entry[3 + i];
    return make_float4(a.x + fx * b.x, a.y + fx * b.y, a.z + fx * b.z, a.w + fx * b.w);
}

// The lane's pixel in each of the warp's first `rows` rows, and zeros below them.
__device__ inline void load_column(float3 (&out)[ROWS], const float* pixel, int w, int rows) {
#pragma unroll
    for (int row = 0; row < ROWS; row++, pixel += 3 * w)
        out[row] = row < rows ? load3(pixel) : make_float3(0, 0, 0);
}

// What comes before the grid. `load` reads ahead, as `load_column` does.
#if RESPONSE
struct Before {
    using Pixel = Response::Pixel;

    Response response;
    int column, top;
    const uchar3* photo;
    int3 levels[ROWS];  // packing them would wait for the load

    __device__ Before(const ResponseInputs& inputs, const Patch& p)
        : response(inputs), column(p.x.begin + threadIdx.x % 32), top(p.y.begin + threadIdx.x / 32 * ROWS),
          photo(inputs.photo + p.pixel + threadIdx.x % 32) {}

    __device__ void load(int start, int w, int rows) {
#pragma unroll
        for (int row = 0; row < ROWS; row++) levels[row] = row < rows ? widened(photo[start + row * w]) : int3{};
    }

    __device__ Pixel at(int start, int row, float3 rgb) const {
        return response.at(column + start, top + row, rgb, levels[row]);
    }

    __device__ float3 pull(const Pixel& pixel, float3 d) { return response.pull(pixel, d); }
    __device__ void flush(float4* scratch) const { response.flush((Response::WarpSums*)scratch); }
};
#else
struct Before {
    struct Pixel {
        float3 rgb;
        __device__ float3 corrected() const { return rgb; }
    };

    __device__ Before(const ResponseInputs&, const Patch&) {}
    __device__ void load(int, int, int) {}
    __device__ Pixel at(int, int, float3 rgb) const { return {rgb}; }
    __device__ float3 pull(const Pixel&, float3 d) { return d; }
    __device__ void flush(float4*) const {}
};
#endif

// A warp writes its first `count` lanes' colours, each lane to the floats `word`[0, 32 and 64].
// Trading them first makes each store contiguous, which sends a third as many sectors to L2.
__device__ inline void store_colours(float* word, float3 c, int count) {
    const int lane = threadIdx.x % 32, turn = lane % 3, words = 3 * count - lane;
    const float r = __shfl_sync(ALL_LANES, c.x, (lane + 32 * turn) / 3);
    const float g = __shfl_sync(ALL_LANES, c.y, (lane + 32 * ((turn + 2) % 3)) / 3);
    const float b = __shfl_sync(ALL_LANES, c.z, (lane + 32 * ((turn + 1) % 3)) / 3);
    const float3 own = turn == 0   ? make_float3(r, b, g)
                       : turn == 1 ? make_float3(g, r, b)
                                   : make_float3(b, g, r);
    if (words > 0) word[0] = own.x;
    if (words > 32) word[32] = own.y;
    if (words > 64) word[64] = own.z;
}

// grids [N, 12, LEVELS, H, W]; rgb and out [B, h, w, 3]. index [B] is null for 0, 1, ..., and
// offsets [B, 2] is null for (x0, y0).
extern "C" __global__ void __launch_bounds__(256, RESPONSE ? 2 : 3) lattice_forward(
    const float* __restrict__ grids, const float* __restrict__ rgb, float* __restrict__ out,
    const long long* index, const long long* offsets, const __grid_constant__ ResponseInputs response,
    int N, int H, int W, int h, int w,
    int photo_h, int photo_w, int y0, int x0, int parts_y, int parts_x, int columns) {
    extern __shared__ float4 table[];
    const Patch p = find_patch(index, offsets, N, H, W, h, w, photo_h, photo_w, y0, x0, parts_y,
                               parts_x, columns);
    if (p.x.count <= 0 || p.y.count <= 0) return;
    const int lane = threadIdx.x % 32;
    const float4* own_table = table + threadIdx.x / 32 * ROWS * ROW_STRIDE;
    rgb += 3 * (p.pixel + lane);
    out += 3 * p.pixel + lane;

    Before before(response, p);
    float3 next[ROWS];
    load_column(next, rgb, w, p.rows_at(lane));
    before.load(0, w, p.rows_at(lane));
    fill_table(table, grids, p);
    if (p.rows <= 0) return;

    for (int start = 0; start < p.x.count; start += 32, out += 96) {
        float3 colours[ROWS];
#pragma unroll
        for (int row = 0; row < ROWS; row++) colours[row] = before.at(start, row, next[row]).corrected();
        load_column(next, rgb += 96, w, p.rows_at(start + 32 + lane));
        before.load(start + 32, w, p.rows_at(start + 32 + lane));
        float* target = out;
        const float fx = p.x.fraction(start + lane);
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            const float3 c = colours[row];
            const Place z = locate(grey(c), LEVELS);
            const float4* low = own_table + row * ROW_STRIDE + z.cell * LEVEL_STRIDE;
            const float4* high = low + LEVEL_STRIDE;
            float result[3];
#pragma unroll
            for (int i = 0; i < 3; i++) {
                const float below = apply(map_row(low, i, fx), c);
                const float above = apply(map_row(high, i, fx), c);
                result[i] = below + z.fraction * (above - below);
            }
            store_colours(target, make_float3(result[0], result[1], result[2]),
                          row < p.rows ? p.x.count - start : 0);
            target += 3 * w;
        }
    }
}

// Weigh the rows' sums, which have replaced the table, and add them to the cell's corners.
__device__ inline void flush_table(const float4* table, float* d_grids, const Patch& p) {
    for (int item = threadIdx.x; item < ITEMS; item += blockDim.x) {
        const float* entry = (const float*)table + Patch::slot(item);
        float total = 0, moment = 0;
#pragma unroll 1
        for (int top = 0; top < p.y.count; top += ROWS)
#pragma unroll
            for (int row = 0; row < ROWS; row++) {  // a row past the patch's end holds zeros
                const float sum = entry[(top + row) * 4 * ROW_STRIDE];
                total += sum;
                moment += ((float)top + row) * sum;
            }
        const float lower = p.y.fraction(0) * total + p.y.pitch() * moment, upper = total - lower;
        float* node = d_grids + p.corner + p.node(item);
        if (upper != 0) atomicAdd(node, upper);
        if (lower != 0) atomicAdd(node + p.W, lower);
    }
}

// Writes d_rgb, which may be d_out. Adds to d_grids, in which d_index [B], unless null, replaces index.
extern "C" __global__ void __launch_bounds__(128, LEVELS > 8 || RESPONSE ? 3 : 4) lattice_backward(
    const float* __restrict__ grids, const float* __restrict__ rgb,
    const float* d_out, float* __restrict__ d_grids, float* d_rgb,
    const long long* index, const long long* offsets, const long long* d_index,
    const __grid_constant__ ResponseInputs response, int N, int H, int W, int h, int w, int photo_h,
    int photo_w, int y0, int x0, int parts_y, int parts_x, int columns) {
    extern __shared__ float4 table[];
    const Patch p = find_patch(index, offsets, N, H, W, h, w, photo_h, photo_w, y0, x0, parts_y,
                               parts_x, columns);
    if (p.x.count <= 0 || p.y.count <= 0) return;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    float4* own_table = table + warp * ROWS * ROW_STRIDE;
    float4* stages = table + blockDim.x / 32 * ROWS * ROW_STRIDE;
    NodeSums sums(stages + warp * STAGE_SIZE);
    rgb += 3 * (p.pixel + lane);
    d_out += 3 * (p.pixel + lane);
    d_rgb += 3 * p.pixel + lane;

    Before before(response, p);
    float3 colours[ROWS], gradients[ROWS];
    load_column(colours, rgb, w, p.rows_at(lane));
    load_column(gradients, d_out, w, p.rows_at(lane));
    before.load(0, w, p.rows_at(lane));
    fill_table(table, grids, p);

    for (int start = 0; start < p.x.count && p.rows > 0; start += 32, d_rgb += 96) {
        sums.begin(gradients);
        float* target = d_rgb;
        const float fx = p.x.fraction(start + lane);
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            const Before::Pixel pixel = before.at(start, row, colours[row]);
            const float3 c = pixel.corrected(), d = gradients[row];
            const Place z = locate(grey(c), LEVELS);
            sums.stage(row, c, z.position, d, fx);
            const float4* low = own_table + row * ROW_STRIDE + z.cell * LEVEL_STRIDE;
            const float4* high = low + LEVEL_STRIDE;
            float3 d_c = make_float3(0, 0, 0);
            float d_z = 0;
#pragma unroll
            for (int i = 0; i < 3; i++)
                pull_row(map_row(low, i, fx), map_row(high, i, fx), c, z,
                         i == 0 ? d.x : i == 1 ? d.y : d.z, d_c, d_z);
            store_colours(target, before.pull(pixel, add_grey(d_c, d_z * z.rate)),
                          row < p.rows ? p.x.count - start : 0);
            target += 3 * w;
        }
        load_column(colours, rgb += 96, w, p.rows_at(start + 32 + lane));
        load_column(gradients, d_out += 96, w, p.rows_at(start + 32 + lane));
        before.load(start + 32, w, p.rows_at(start + 32 + lane));
        __syncwarp();
        // While the next columns arrive:
        sums.add(min(p.x.count - start, 32), [&](int column) { return p.x.fraction(start + column); });
        __syncwarp();
    }

    sums.store([&](int row, int level, int i, auto values) {
        *(decltype(values)*)((float*)(own_table + row * ROW_STRIDE + level * LEVEL_STRIDE) + i) = values;
    });
    __syncthreads();
    if (d_index) d_grids += (d_index[blockIdx.z] - index[blockIdx.z]) * 12 * LEVELS * H * W;
    if (p.valid) flush_table(table, d_grids, p);
    before.flush(stages);  // any more shared memory would cost a T4 one block of its four
}
