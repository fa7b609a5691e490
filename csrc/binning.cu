// Lists for each 16x16 bin of a tile the splats that reach it.
//
// bin_count runs once for a group of tiles. It counts each bin's overlaps, and marks the splats
// that touch each tile, so that the later passes read only those. After a prefix sum, bin_scatter
// writes (depth, row) keys bin by bin, and bin_sort.cu orders each bin.
// For the host not to wait for the counts, bin_ends takes the prefix sum and checks that they fit.
//
// Large splats are often neighbours in memory, and a block full of them would outlast all others.
// So bin_count only lists them, and that list is dealt out evenly to blocks of its own.
#include "staged.cuh"
#include "warp.cuh"

constexpr int THREADS = 256, SCAN_THREADS = 1024, GROUP = 16;
constexpr int LARGE_CELLS = 32;  // a splat is large if its bounding box covers about so many bins

struct Boxes {
    int corners[GROUP][4];

    __device__ int4 operator[](int tile) const {
        return make_int4(corners[tile][0], corners[tile][1], corners[tile][2], corners[tile][3]);
    }
};

// The bins of a tile that a splat's bounding box covers.
struct Span {
    int x, y, columns, cells;

    __device__ static Span of(const ScreenSplat& s, int4 box) {
        const float width = box.z - box.x, height = box.w - box.y;
        const float left = s.x - s.radius_x - box.x, right = s.x + s.radius_x - box.x;
        const float top = s.y - s.radius_y - box.y, bottom = s.y + s.radius_y - box.y;
        if (!(s.radius_x > 0 && right > 0 && left < width && bottom > 0 && top < height))
            return {0, 0, 1, 0};
        const int x = (int)fmaxf(left, 0.f) / BIN, y = (int)fmaxf(top, 0.f) / BIN;
        const int columns = (int)fminf(right, width - 1) / BIN - x + 1;
        return {x, y, columns, columns * ((int)fminf(bottom, height - 1) / BIN - y + 1)};
    }
};

// A splat in shared memory, for any thread of the block to test its bins.
struct alignas(16) Candidate {
    Ellipse ellipse;
    float depth;
    unsigned row;
    int x, y, columns, first;  // `first` counts the cells of the splats before it
};

struct Shares {
    Candidate candidates[THREADS];
    int ends[THREADS], of_warps[THREADS / 32];

    __device__ static Shares& of_block() {
        __shared__ Shares shares;
        return shares;
    }
};

__device__ __forceinline__ bool is_large(const ScreenSplat& s) {
    return __fmul_rn(s.radius_x + BIN / 2, s.radius_y + BIN / 2) > LARGE_CELLS * BIN * BIN / 4;
}

// Calls visit(bin, splat, peers), with whole warps, for each bin that one of the block's LARGE or
// small splats reaches. `peers` are lanes with the same bin, or none if this lane has no bin. The
// threads share out all the block's cells, since one splat may have many and the next, one.
template <bool LARGE, class Visit>
__device__ __forceinline__ void for_overlaps(const ScreenSplat& splat, unsigned row, int4 box, Visit visit) {
    Shares& shares = Shares::of_block();
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const Span span = Span::of(splat, box);
    const int cells = is_large(splat) == LARGE ? span.cells : 0;
    if (!__syncthreads_or(cells)) return;
    int end = warp_prefix_sum(cells, lane), total = 0;
    if (lane == 31) shares.of_warps[warp] = end;
    __syncthreads();
#pragma unroll
    for (int other = 0; other < THREADS / 32; ++other) {
        total += shares.of_warps[other];
        if (other < warp) end += shares.of_warps[other];
    }
    shares.ends[threadIdx.x] = end;
    if (cells)
        shares.candidates[threadIdx.x] = {
            Ellipse::of(splat), splat.depth, row, span.x, span.y, span.columns, end - cells};
    __syncthreads();

    const int tile_columns = (box.z - box.x + BIN - 1) / BIN;
    for (int first = 32 * warp; first < total; first += THREADS) {
        const int place = min(first + lane, total - 1);
        int owner = 0;
#pragma unroll
        for (int step = THREADS / 2; step > 0; step /= 2)
            if (shares.ends[owner + step - 1] <= place) owner += step;
        const Candidate s = shares.candidates[owner];
        const unsigned cell = place - s.first, columns = s.columns;
        const int x = s.x + cell % columns, y = s.y + cell / columns;
        const bool meets = first + lane < total && s.ellipse.meets(box.x + x * BIN, box.y + y * BIN, BIN, BIN);
        const int bin = meets ? y * tile_columns + x : -1;
        const unsigned peers = LARGE ? 1u << lane : __match_any_sync(ALL_LANES, bin);
        visit(bin, s, meets ? peers : 0u);
    }
}

// Calls visit(splat, row), with the whole block, for its share of the list as one of `blocks`.
template <class Visit>
__device__ __forceinline__ void for_listed(const float4* splats, const int* list, int length,
                                           int blocks, Visit visit) {
    for (long long first = blockIdx.x; first < length; first += blocks * THREADS) {
        const long long place = first + blocks * threadIdx.x;
        const int row = place < length ? list[place] : -1;
        visit(row >= 0 ? load_splat(splats, row) : ScreenSplat{}, row);
    }
}

// One atomic stands for all the peers, since those on one counter take turns.
__device__ __forceinline__ int leader_of(unsigned peers) { return __ffs(peers) - 1; }

template <bool LARGE>
__device__ __forceinline__ void count_overlaps(const ScreenSplat& splat, int4 box, int* counts) {
    for_overlaps<LARGE>(splat, 0, box, [&](int bin, const Candidate&, unsigned peers) {
        if (threadIdx.x % 32 == leader_of(peers)) atomicAdd(counts + bin, __popc(peers));
    });
}

// counts: [tiles, stride], zeroed: overlaps of each bin and then, if the stride is bins + words, the
// set bits of each word of marks.
// marks: [tiles, words], a bit for each splat.
// large: [count], the rows of those that are left to bin_count_large; `large_count` is zeroed.
// `length`, if given, says how many of the `count` rows are in use.
extern "C" __global__ void __launch_bounds__(THREADS) bin_count(
    const float4* splats, long long count, const int* length, const __grid_constant__ Boxes boxes, int tiles,
    int bins, int words, int stride, int* counts, int* marks, int* large, int* large_count) {
    const int lane = threadIdx.x % 32;
    const long long row = (long long)blockIdx.x * THREADS + threadIdx.x, word = row / 32;
    if (length) count = min(count, (long long)*length);
    const ScreenSplat splat = row < count ? load_splat(splats, row) : ScreenSplat{};
    unsigned touching_any = 0;
    for (int tile = 0; tile < tiles; ++tile) {
        const unsigned touching = __ballot_sync(ALL_LANES, Span::of(splat, boxes[tile]).cells > 0);
        touching_any |= touching;
        int* tile_counts = counts + (long long)tile * stride;
        if (lane == 0 && word < words) {
            marks[(long long)tile * words + word] = touching;
            if (stride > bins) tile_counts[bins + word] = __popc(touching);
        }
        count_overlaps<false>(splat, boxes[tile], tile_counts);
    }
    const unsigned listed = __ballot_sync(ALL_LANES, is_large(splat)) & touching_any;
    if (!listed) return;
    const int first = __shfl_sync(ALL_LANES, lane == 0 ? atomicAdd(large_count, __popc(listed)) : 0, 0);
    if (listed >> lane & 1) large[first + lanes_before(listed, lane)] = row;
}

// The grid has a row of blocks for each tile.
extern "C" __global__ void __launch_bounds__(THREADS) bin_count_large(
    const float4* splats, const int* large, const int* large_count, const __grid_constant__ Boxes boxes,
    int stride, int* counts) {
    for_listed(splats, large, *large_count, gridDim.x, [&](const ScreenSplat& splat, int) {
        count_overlaps<true>(splat, boxes[blockIdx.y], counts + (long long)blockIdx.y * stride);
    });
}

// A block for each tile. `ends` [tiles, bins] gets the inclusive prefix sum of the tile's `counts`,
// or zeros if their total exceeds `capacity`, which leaves the tile empty. `needed` rises to it.
extern "C" __global__ void __launch_bounds__(SCAN_THREADS) bin_ends(
    const int* counts, int bins, int capacity, int* ends, int* needed) {
    __shared__ long long of_warps[SCAN_THREADS / 32];
    counts += (long long)blockIdx.x * bins, ends += (long long)blockIdx.x * bins;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int run = (bins + SCAN_THREADS - 1) / SCAN_THREADS * 32;  // of a warp
    const int first = warp * run, last = min(first + run, bins);
    long long own = 0;
    for (int bin = first + lane; bin < last; bin += 32) own += counts[bin];
#pragma unroll
    for (int offset = 16; offset > 0; offset /= 2) own += __shfl_xor_sync(ALL_LANES, own, offset);
    if (lane == 0) of_warps[warp] = own;
    __syncthreads();
    long long before = 0, total = 0;
    for (int other = 0; other < SCAN_THREADS / 32; ++other) {
        total += of_warps[other];
        if (other < warp) before += of_warps[other];
    }
    if (threadIdx.x == 0) atomicMax(needed, (int)min(total, 0x7fffffffll));
    for (int bin = first + lane; bin - lane < last; bin += 32) {
        const int end = warp_prefix_sum(bin < last && total <= capacity ? counts[bin] : 0, lane);
        if (bin < last) ends[bin] = total <= capacity ? before + end : 0;
        before += __shfl_sync(ALL_LANES, end, 31);
    }
}

// For one tile. `ends` is the inclusive prefix sum of `counts`, which starts from `base`; `counts`
// is used up. The first `large_blocks` take the large splats.
extern "C" __global__ void __launch_bounds__(THREADS) bin_scatter(
    const float4* splats, int words, const int* marks, const int* large, const int* large_count,
    int large_blocks, int x0, int y0, int x1, int y1, const int* ends, int base, Staged<int> overlaps,
    int* counts, unsigned long long* keys) {
    if (!overlaps.get()) return;
    const int lane = threadIdx.x % 32;
    const int4 box = make_int4(x0, y0, x1, y1);
    const auto write_key = [&](int bin, const Candidate& s, unsigned peers) {
        int place = 0;
        if (lane == leader_of(peers)) place = ends[bin] - base - atomicAdd(counts + bin, -__popc(peers));
        place = __shfl_sync(ALL_LANES, place, leader_of(peers)) + lanes_before(peers, lane);
        // Depths are positive, so their bits sort as they do; the row breaks ties.
        if (peers) keys[place] = (Key)__float_as_uint(s.depth) << 32 | s.row;
    };
    if (blockIdx.x < large_blocks)
        return for_listed(splats, large, *large_count, large_blocks, [&](const ScreenSplat& splat, int row) {
            for_overlaps<true>(splat, row, box, write_key);
        });
    const long long row = (long long)(blockIdx.x - large_blocks) * THREADS + threadIdx.x, word = row / 32;
    const bool touches = word < words && marks[word] >> lane & 1;
    for_overlaps<false>(touches ? load_splat(splats, row) : ScreenSplat{}, row, box, write_key);
}
