// Lists for each 16x16 bin of a tile the splats that reach it, from front to back.
//
// bin_count runs once for a group of tiles. It counts each bin's overlaps, and marks the splats
// that touch each tile, so that the later passes read only those. After a prefix sum, bin_scatter
// writes (depth, row) keys bin by bin, and bin_sort orders each bin in shared memory.
// For the host not to wait for the counts, bin_ends takes the prefix sum and checks that they fit.
#include "screen.cuh"
#include "staged.cuh"

constexpr int THREADS = 256, SCAN_THREADS = 1024, GROUP = 16;
constexpr int SORT_THREADS = 512, SORT_CHUNK = 2048;
using Key = unsigned long long;

struct Boxes {
    int at[GROUP][4];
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

// Calls visit(bin, owner's lane, owner's depth) for each bin that a splat of this warp reaches. The
// lanes share out all the warp's candidates, since one splat may have thousands and the next, one.
template <class Visit>
__device__ __forceinline__ void for_overlaps(const ScreenSplat& splat, Span span, int4 box, Visit visit) {
    const int lane = threadIdx.x % 32, tile_columns = (box.z - box.x + BIN - 1) / BIN;
    const Ellipse ellipse = Ellipse::of(splat);
    int end = span.cells;
#pragma unroll
    for (int offset = 1; offset < 32; offset *= 2) {
        const int before = __shfl_up_sync(ALL_LANES, end, offset);
        if (lane >= offset) end += before;
    }
    const int total = __shfl_sync(ALL_LANES, end, 31);
    for (int first = 0; first < total; first += 32) {
        const int candidate = first + lane;
        int owner = 0;
#pragma unroll
        for (int step = 16; step > 0; step /= 2)
            if (__shfl_sync(ALL_LANES, end, owner + step - 1) <= candidate) owner += step;
        const auto owners = [&](auto value) { return __shfl_sync(ALL_LANES, value, owner); };
        const unsigned cell = candidate - owners(end - span.cells), columns = owners(span.columns);
        const int x = owners(span.x) + cell % columns, y = owners(span.y) + cell / columns;
        const Ellipse e = {owners(ellipse.x),  owners(ellipse.y),  owners(ellipse.xx),
                           owners(ellipse.xy), owners(ellipse.yy), owners(ellipse.limit)};
        const float depth = owners(splat.depth);
        if (candidate < total && e.meets(box.x + x * BIN, box.y + y * BIN, BIN, BIN))
            visit(y * tile_columns + x, owner, depth);
    }
}

// counts: [tiles, stride], zeroed: overlaps of each bin and then, if the stride is bins + words, the
// set bits of each word of marks.
// marks: [tiles, words], a bit for each splat.
extern "C" __global__ void __launch_bounds__(THREADS) bin_count(
    const float4* splats, long long count, const __grid_constant__ Boxes boxes, int tiles, int bins,
    int words, int stride, int* counts, int* marks) {
    const long long row = (long long)blockIdx.x * THREADS + threadIdx.x, word = row / 32;
    if (word >= words) return;
    const ScreenSplat splat = row < count ? load_splat(splats, row) : ScreenSplat{};
    for (int tile = 0; tile < tiles; ++tile) {
        const int* corners = boxes.at[tile];
        const int4 box = make_int4(corners[0], corners[1], corners[2], corners[3]);
        const Span span = Span::of(splat, box);
        const unsigned touching = __ballot_sync(ALL_LANES, span.cells > 0);
        int* tile_counts = counts + (long long)tile * stride;
        if (threadIdx.x % 32 == 0) {
            marks[(long long)tile * words + word] = touching;
            if (stride > bins) tile_counts[bins + word] = __popc(touching);
        }
        if (touching)
            for_overlaps(splat, span, box, [&](int bin, int, float) { atomicAdd(tile_counts + bin, 1); });
    }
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
        int end = bin < last && total <= capacity ? counts[bin] : 0;
#pragma unroll
        for (int offset = 1; offset < 32; offset *= 2) {
            const int lower = __shfl_up_sync(ALL_LANES, end, offset);
            if (lane >= offset) end += lower;
        }
        if (bin < last) ends[bin] = total <= capacity ? before + end : 0;
        before += __shfl_sync(ALL_LANES, end, 31);
    }
}

// For one tile. `ends` is the inclusive prefix sum of `counts`, which starts from `base`; `counts`
// is used up.
extern "C" __global__ void __launch_bounds__(THREADS) bin_scatter(
    const float4* splats, int words, const int* marks, int x0, int y0, int x1, int y1,
    const int* ends, int base, Staged<int> overlaps, int* counts, unsigned long long* keys) {
    const long long row = (long long)blockIdx.x * THREADS + threadIdx.x;
    const int lane = threadIdx.x % 32;
    const unsigned touching = row / 32 < words ? marks[row / 32] : 0;
    if (!touching || !overlaps.get()) return;
    const ScreenSplat splat = touching >> lane & 1 ? load_splat(splats, row) : ScreenSplat{};
    const int4 box = make_int4(x0, y0, x1, y1);
    for_overlaps(splat, Span::of(splat, box), box, [&](int bin, int owner, float depth) {
        // Depths are positive, so their bits sort as they do; the row breaks ties.
        const Key key = (Key)__float_as_uint(depth) << 32 | (unsigned)(row - lane + owner);
        keys[ends[bin] - base - atomicAdd(counts + bin, -1)] = key;
    });
}

// How many of `length` sorted keys are below `key`. `most` is a power of two, at least `length`.
__device__ __forceinline__ int rank_in(const Key* sorted, int length, int most, Key key) {
    int below = 0;
    for (int step = most; step > 0; step /= 2)
        if (below + step <= length && sorted[below + step - 1] < key) below += step;
    return below;
}

// Merge sort in which each key finds its own place, which works because no two are equal.
__device__ __forceinline__ const Key* sort_chunk(const Key* keys, int length, Key* from, Key* to) {
    constexpr int FIRST_RUN = 16;
    const int padded = (length + FIRST_RUN - 1) / FIRST_RUN * FIRST_RUN;
    for (int i = threadIdx.x; i < padded; i += SORT_THREADS) to[i] = i < length ? keys[i] : ~0ull;
    __syncthreads();
    for (int i = threadIdx.x; i < length; i += SORT_THREADS) {
        const Key key = to[i];
        const int start = i & -FIRST_RUN;
        int place = start;
#pragma unroll
        for (int j = 0; j < FIRST_RUN; ++j) place += to[start + j] < key;
        from[place] = key;
    }
    __syncthreads();
#pragma unroll
    for (int run = FIRST_RUN; run < SORT_CHUNK; run *= 2) {
        if (run >= length) break;
        for (int i = threadIdx.x; i < length; i += SORT_THREADS) {
            const Key key = from[i];
            const int other = (i & -run) ^ run;
            to[(i & ~run) + rank_in(from + other, min(run, length - other), run, key)] = key;
        }
        __syncthreads();
        Key* const merged = to;
        to = from, from = merged;
    }
    return from;
}

// A block for each bin. `order` gets the splats' rows or, if `marks` is given, their places among
// the marked splats; `mark_ends` is the prefix sum of the marks, which starts from `mark_base`.
extern "C" __global__ void __launch_bounds__(SORT_THREADS) bin_sort(
    unsigned long long* keys, const int* ends, int base, const int* marks, const int* mark_ends,
    int mark_base, int* starts, int* order) {
    __shared__ Key buffers[2][SORT_CHUNK];
    const int start = blockIdx.x ? ends[blockIdx.x - 1] - base : 0;
    const int length = ends[blockIdx.x] - base - start;
    if (threadIdx.x == 0) starts[blockIdx.x] = start;
    keys += start;
    const auto emit = [&](int place, Key key) {
        const unsigned row = (unsigned)key, word = row / 32;
        order[start + place] =
            marks ? mark_ends[word] - mark_base - __popc((unsigned)marks[word] >> row % 32) : row;
    };

    for (int first = 0; first < length; first += SORT_CHUNK) {
        const int size = min(SORT_CHUNK, length - first);
        const Key* sorted = sort_chunk(keys + first, size, buffers[0], buffers[1]);
        for (int i = threadIdx.x; i < size; i += SORT_THREADS) {
            if (length <= SORT_CHUNK) emit(i, sorted[i]);
            else keys[first + i] = sorted[i];
        }
        __syncthreads();
    }
    if (length <= SORT_CHUNK) return;
    // A crowded bin: a key's place is the sum of its ranks in all the sorted chunks.
    for (int i = threadIdx.x; i < length; i += SORT_THREADS) {
        const Key key = keys[i];
        int place = i % SORT_CHUNK;
        for (int first = 0; first < length; first += SORT_CHUNK)
            if (first != (i & -SORT_CHUNK))
                place += rank_in(keys + first, min(SORT_CHUNK, length - first), SORT_CHUNK, key);
        emit(place, key);
    }
}
