// Activations, projection and SH in one pass: parameters in, screen splats out.
//
// For training, splat_cull first finds the splats that a view sees, and only those get a row.
// `staged_lens`, if given, replaces `given_lens`, so that a replayed launch sees another camera.
#include "base_adam.cuh"
#include "seen.cuh"
#include "shading_rows.cuh"

constexpr int CULL_THREADS = 256;

__device__ __forceinline__ ScreenSplat outline(const Base& p, const float* pose, Lens lens,
                                               const Lens* staged_lens, bool antialiased) {
    if (staged_lens) lens = *staged_lens;
    const Shape shape(p);
    return Footprint(p, shape, pose, lens).on_screen(shape, lens, antialiased);
}

// Writes a word of `masks` for each 32 splats, and the number of its set bits to `sizes`. It judges a
// waiting splat where that stopped, since catching up would read the moments of all that are unseen.
extern "C" __global__ void __launch_bounds__(CULL_THREADS) splat_cull(
    Fields params, long long count, const float* pose, Lens given_lens, const Lens* staged_lens,
    bool antialiased, int* masks, int* sizes) {
    const long long row = (long long)blockIdx.x * CULL_THREADS + threadIdx.x;
    Base p;
    load_base(params, min(row, count - 1), p);
    const bool is_seen = outline(p, pose, given_lens, staged_lens, antialiased).radius_x > 0;
    const unsigned seen = __ballot_sync(ALL_LANES, is_seen && row < count);
    if (row % 32 == 0 && row < count) masks[row / 32] = seen, sizes[row / 32] = __popc(seen);
}

// Without `masks` every splat has a row. With them, this also zeroes the screen gradients `grads`,
// and writes which splat each row shows to `rows`, if given. Rows beyond `capacity` are left out.
// With `skipped_steps`, splats are shown where splat_update will move them to make those up.
extern "C" __global__ void __launch_bounds__(ROWS, 10) splat_project(
    Fields params, long long count, const float* pose, const float* eye, Lens given_lens,
    const Lens* staged_lens, int degree, bool antialiased, const int* masks, const int* ends, int capacity,
    float4* splats, float4* grads, int* rows, const unsigned char* skipped_steps, Moments exp_avg,
    Moments exp_avg_sq, Adam adam, const Adam* staged_adam) {
    __shared__ RestRun<Coefficient>::Shared staged;
    const long long row = (long long)blockIdx.x * ROWS + threadIdx.x;
    if (row / 32 * 32 >= count) return;
    const int skipped = skipped_steps && row < count ? skipped_steps[row] : 0;
    const int place = masks ? Seen{masks, ends}.place(row / 32) : row;
    const bool has_row = 0 <= place && place < capacity;
    const unsigned with_rows = __ballot_sync(ALL_LANES, has_row);
    if (!with_rows) return;

    Base p = {};
    if (has_row) load_base(params, row, p);
    const RestRun<Coefficient> rest(staged, count);
    // Where the seen splats are known, their SH arrive while they are projected.
    auto held = rest.load(params.sh_rest, masks && degree > 0 ? with_rows : 0);
    if (has_row && skipped) {
        if (staged_adam) adam = *staged_adam;
        BaseAdam(adam, exp_avg, exp_avg_sq, row, p).catch_up(skipped, p);
    }
    ScreenSplat splat = has_row ? outline(p, pose, given_lens, staged_lens, antialiased) : ScreenSplat{};
    if (!masks && degree > 0) held = rest.load(params.sh_rest, __ballot_sync(ALL_LANES, splat.radius_x > 0));
    if (degree > 0) rest.stage(held);
    if (splat.radius_x > 0) {
        const Shading shading(p, rest.own_row(), eye, degree);
        splat.r = fmaxf(shading.color[0], 0.f);
        splat.g = fmaxf(shading.color[1], 0.f);
        splat.b = fmaxf(shading.color[2], 0.f);
    }
    if (has_row) store_splat(splats, place, splat);
    if (has_row && rows) rows[place] = row;
    if (!grads) return;
    grads += 3ll * __shfl_sync(ALL_LANES, place, __ffs(with_rows) - 1);
    for (int piece = threadIdx.x % 32; piece < 3 * __popc(with_rows); piece += 32) grads[piece] = {};
}
