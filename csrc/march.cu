// Occupancy marching that evaluates the density as it goes, and stops where a ray's light is spent.
// A warp takes a ray, and a lane one of 32 steps. The steps to keep are marked in a bit mask, which
// a second kernel turns into packed samples once the host knows how many there are.
#include "density.cuh"
#include "hash_cell.cuh"
#include "layer.cuh"
#include "ray_steps.cuh"

constexpr int THREADS = 128;

// The steps from `start` on: `even` of the least length, and then ever longer ones.
struct Steps {
    float start, least, even, log_growth;

    __device__ Steps(float start, Stepping stepping)
        : start(start), least(stepping.least), log_growth(log1pf(stepping.cone_angle)) {
        even = stepping.cone_angle > 0 ? fmaxf(ceilf((least / stepping.cone_angle - start) / least), 0.f) : 1e30f;
    }

    __device__ float middle(int index) const {
        if (index < even) return start + (index + 0.5f) * least;
        return (start + even * least) * expf((index - even) * log_growth) * (1.f + expf(log_growth)) / 2;
    }
};

struct Point {
    float at[3];

    __device__ float reach() const { return fmaxf(fmaxf(fabsf(at[0]), fabsf(at[1])), fabsf(at[2])); }
    __device__ Point times(float scale) const { return {at[0] * scale, at[1] * scale, at[2] * scale}; }

    __device__ Point contracted() const {
        const float inverse = 1.f / fmaxf(reach(), 1.f);
        return times(inverse - 0.5f * inverse * inverse);
    }
};

struct Ray {
    Point origin, direction;

    __device__ Point point(float distance) const {
        Point point;
#pragma unroll
        for (int axis = 0; axis < 3; ++axis) point.at[axis] = origin.at[axis] + distance * direction.at[axis];
        return point;
    }

    // Where it enters and leaves a centred cube. A miss leaves first.
    __device__ float2 crossing(float half_side) const {
        float2 ends = {-1e30f, 1e30f};
#pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
            const float inverse = clamped(1.f / direction.at[axis], -1e20f, 1e20f);
            const float middle = -origin.at[axis] * inverse, reach = half_side * fabsf(inverse);
            ends = {fmaxf(ends.x, middle - reach), fminf(ends.y, middle + reach)};
        }
        return ends;
    }
};

// Of `binaries [cascades, resolution, resolution, resolution]`, whose first cascade is [-1, 1]³.
struct Grid {
    int cascades, resolution;

    __device__ int cell(Point point) const {
        int cell = 0;
        for (; cell + 1 < cascades && point.reach() > 1.f; ++cell) point = point.times(0.5f);
#pragma unroll
        for (float value : point.at)
            cell = cell * resolution + min(max(int((value + 1.f) * (0.5f * resolution)), 0), resolution - 1);
        return cell;
    }
};

struct DensityMlp {
    Layer<WIDTH, FEATURES> hidden;
    Layer<1, WIDTH> output;

    // The density at the `point` of each of `lanes`, which lie among the 16 from `first` on.
    __device__ __forceinline__ float density(Point point, unsigned lanes, int first, const float2* table,
                                             const int* levels) const {
        Point upper, lower;
#pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
            upper.at[axis] = __shfl_sync(ALL_LANES, point.at[axis], first + tile_row());
            lower.at[axis] = __shfl_sync(ALL_LANES, point.at[axis], first + tile_row() + 8);
        }
        Slab<FEATURES> features = {};  // a lane's pair of columns is one level
        features.each([&](Tile& tile, int row, int column) {
            const Point own = row < 8 ? upper : lower;
            if (lanes >> (first + row) & 1) tile = packed(Cell(own.at, levels + 3 * (column / 2)).blend(table));
        });
        const Slab<1> outputs = output.forward(hidden.forward(features).rectified());
        const int holder = threadIdx.x % 8 * 4;
        const Tile above = __shfl_sync(ALL_LANES, outputs.tiles[0][0], holder);
        const Tile below = __shfl_sync(ALL_LANES, outputs.tiles[0][1], holder);
        return density_of(unpacked(threadIdx.x % 16 < 8 ? above : below).x);
    }
};

// It starts from zeros.
struct Totals {
    unsigned long long rays, samples, probes;
};

// Rays differ widely in their work, so each warp takes the next that is left.
__device__ __forceinline__ int next_ray(Totals* totals, int lane) {
    return __shfl_sync(ALL_LANES, lane == 0 ? int(atomicAdd(&totals->rays, 1ull)) : 0, 0);
}

extern "C" __global__ void __launch_bounds__(THREADS, 4) mark_steps(
    const Point* __restrict__ origins, const Point* __restrict__ directions, const float* __restrict__ near, int rays,
    const bool* __restrict__ binaries, Grid grid, Stepping stepping, int most_skipped,
    const float2* __restrict__ table, const int* __restrict__ levels, const float* __restrict__ weights,
    bool contracts, float least_transmittance, const float* __restrict__ least_alpha, int words,
    float* __restrict__ first_edges,  // [rays]: where the marked steps count from
    unsigned* __restrict__ marks,     // [rays, words], written at least as far as the last mark
    long long* __restrict__ counts,   // [rays]
    Totals* totals) {
    __shared__ DensityMlp mlp;
    mlp.output.load(mlp.hidden.load(weights));
    __syncthreads();
    const int lane = threadIdx.x % 32;
    unsigned long long samples = 0, probes = 0;

    for (int id = next_ray(totals, lane); id < rays; id = next_ray(totals, lane)) {
        const Ray ray = {origins[id], directions[id]};
        const float2 ends = ray.crossing(1 << (grid.cascades - 1));
        const float skipped = floorf(clamped((ends.x - near[id]) / stepping.least, 0.f, most_skipped));
        const Steps steps(near[id] + skipped * stepping.least, stepping);
        RunningSum log_light;
        bool is_spent = false;
        int count = 0;
        for (int word = 0; word < words && !is_spent && steps.middle(32 * word) < ends.y; ++word) {
            const float distance = steps.middle(32 * word + lane);
            const Point point = ray.point(distance);
            const bool is_inside = distance > ends.x && distance < ends.y;
            unsigned waiting = __ballot_sync(ALL_LANES, is_inside && binaries[grid.cell(point)]), kept = 0;
            while (waiting && !is_spent) {
                const int first = waiting & 0xffffu ? 0 : 16;
                const unsigned lanes = waiting & 0xffffu << first;
                const bool is_probed = lanes >> lane & 1;
                const float density = mlp.density(contracts ? point.contracted() : point, lanes, first, table, levels);
                const float log_passing = is_probed ? -density * stepping.length(distance) : 0.f;
                // A NaN is neither hidden nor faint. It stays, for the loss to show.
                const bool is_hidden = expf(log_light.add(log_passing, lane)) < least_transmittance;
                const bool is_faint = least_alpha && 1.f - expf(log_passing) < *least_alpha;
                kept |= __ballot_sync(ALL_LANES, is_probed && !is_hidden && !is_faint);
                is_spent = expf(log_light.total) < least_transmittance;
                waiting -= lanes, probes += __popc(lanes);
            }
            if (lane == 0) marks[(long long)id * words + word] = kept;
            count += __popc(kept);
        }
        if (lane == 0) first_edges[id] = steps.start, counts[id] = count;
        samples += count;
    }
    if (lane == 0) atomicAdd(&totals->samples, samples), atomicAdd(&totals->probes, probes);
}

extern "C" __global__ void __launch_bounds__(THREADS) pack_marked_steps(
    const float* __restrict__ first_edges, const unsigned* __restrict__ marks, int words,
    const long long* __restrict__ starts, const long long* __restrict__ counts, int rays, Stepping stepping,
    long long* __restrict__ ray_ids, float* __restrict__ distances) {  // [N]
    const int id = ray_of_warp(), lane = threadIdx.x % 32;
    if (id >= rays || counts[id] == 0) return;
    const Steps steps(first_edges[id], stepping);
    long long next = starts[id];
    for (int word = 0; next < starts[id] + counts[id]; ++word) {
        const unsigned kept = marks[(long long)id * words + word];
        const long long sample = next + lanes_before(kept, lane);
        if (kept >> lane & 1) ray_ids[sample] = id, distances[sample] = steps.middle(32 * word + lane);
        next += __popc(kept);
    }
}
