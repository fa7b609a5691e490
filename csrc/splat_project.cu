// Activations, projection and SH in one pass: parameters in, screen splats out.
#include "shading_rows.cuh"

// Also zeroes the screen gradients `grads`, if given, which spares a pass of their own.
// `staged_lens`, if given, replaces `given_lens`, so that a replayed launch sees another camera.
extern "C" __global__ void __launch_bounds__(ROWS) splat_project(
    Fields params, long long count, const float* pose, const float* eye, Lens given_lens,
    const Lens* staged_lens, int degree, bool antialiased, float4* splats, float4* grads) {
    __shared__ RestRun<Coefficient>::Shared staged;
    const long long first = (long long)blockIdx.x * ROWS, row = first + threadIdx.x;

    Base p = {};
    ScreenSplat splat = {};
    if (row < count) {
        load_base(params, row, p);
        const Shape shape(p);
        Lens lens = given_lens;
        if (staged_lens) lens = *staged_lens;
        splat = Footprint(p, shape, pose, lens).on_screen(shape, lens, antialiased);
    }
    const RestRun<Coefficient> rest(staged, count);
    const unsigned seen = __ballot_sync(ALL_LANES, splat.radius_x > 0);
    if (degree > 0 && seen) rest.stage(rest.load(params.sh_rest, seen));
    if (splat.radius_x > 0) {
        const Shading shading(p, rest.own_row(), eye, degree);
        splat.r = fmaxf(shading.color[0], 0.f);
        splat.g = fmaxf(shading.color[1], 0.f);
        splat.b = fmaxf(shading.color[2], 0.f);
    }
    if (row < count) store_splat(splats, row, splat);
    if (!grads) return;
#pragma unroll
    for (int round = 0; round < 3; ++round) {
        const long long piece = 3 * first + round * ROWS + threadIdx.x;
        if (piece < 3 * count) grads[piece] = make_float4(0.f, 0.f, 0.f, 0.f);
    }
}
