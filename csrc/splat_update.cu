// From screen gradients to updated splats in one pass: projection and SH backward, the pose
// gradient, densification statistics, regularisers, Adam and MCMC noise. No parameter's gradient
// reaches global memory. Reference: the stock backend, splats/stock.py.
#include "base_adam.cuh"
#include "seen.cuh"
#include "shading_adam.cuh"
#include "warp.cuh"

#ifndef EXTRA_GRADS
#define EXTRA_GRADS 0  // gradients from elsewhere are added
#endif
#ifndef FROZEN
#define FROZEN 0  // only the pose gradient is wanted
#endif

constexpr int MAX_SKIPPED = 31;  // as in splats/lazy_adam.py
constexpr int POSE_COPIES = 16;  // as in splats/fused.py

struct View {
    Lens lens;
    float stat_scale[2];
};

// Any may be null. `fused` has the norm of one of the two gradients, and the number of views.
struct Statistics {
    float2* fused;
    float *gradient, *weight, *error, *radius;

    // Nobody else adds to these, but an atomic need not wait for the old value.
    __device__ __forceinline__ void add(long long row, const float* scale, bool absgrad, const ScreenSplat& d,
                                        const float2* weighed, const float4* splat) const {
        const auto norm = [&](float x, float y) {
            x *= scale[0], y *= scale[1];
            return finite_or_zero(fast_sqrt(x * x + y * y));
        };
        atomic_add(fused + row, make_float2(absgrad ? norm(d.radius_x, d.radius_y) : norm(d.x, d.y), 1.f));
        if (gradient) atomicAdd(gradient + row, norm(d.x, d.y));
        if (weight) atomicAdd(weight + row, finite_or_zero(weighed->x));
        if (error) atomicAdd(error + row, finite_or_zero(weighed->y));
        if (radius) radius[row] = fmaxf(radius[row], fmaxf(splat[2].z, splat[2].w));
    }
};

__device__ __forceinline__ void add_extra(const Fields& extra, long long row, Base& grad) {
    const float* tensors[5] = {extra.means, extra.log_scales, extra.quats, extra.logit_opacities, extra.sh_dc};
    constexpr int starts[6] = {MEAN, LOG_SCALE, QUAT, LOGIT, DC, BASE};
#pragma unroll
    for (int field = 0; field < 5; ++field) {
        const int width = starts[field + 1] - starts[field];
#pragma unroll
        for (int i = 0; i < 4; ++i)
            if (i < width && tensors[field]) grad[starts[field] + i] += tensors[field][width * row + i];
    }
}

__device__ __forceinline__ void add_noise(const float* noise, Base& p) {
    const Shape shape(p);
    float along_axes[3], shift[3];
    shape.to_axes(noise, along_axes);
    shape.from_axes(along_axes, shift);
    const float gate = sigmoid(100.f * (0.005f - shape.opacity));
#pragma unroll
    for (int i = 0; i < 3; ++i) p[MEAN + i] += gate * shift[i];
}

// Too few warps fit to hide one wait for memory after another, so later reads start early.
__device__ __forceinline__ void prefetch(const void* address) {
#ifdef __CUDA_ARCH__
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

__device__ __forceinline__ void prefetch(const Moments& moment, long long row) {
    prefetch(moment.means + 3 * row), prefetch(moment.log_scales + 3 * row), prefetch(moment.quats + 4 * row);
    prefetch(moment.logit_opacities + row), prefetch(moment.sh_dc + 3 * row);
}

template <int N>
__device__ __forceinline__ void add_over_warp(const float (&values)[N], float* totals) {
    const int lane = threadIdx.x % 32, index = folded_index<N>(lane);
    const float sum = finite_or_zero(warp_fold(values, lane));
    if (index >= 0 && sum != 0.f) atomicAdd(totals + index, sum);
}

// masks, ends: [views, words], as in `Seen`. splats, grads: [views, capacity, 12], and `weighed`
// likewise. Each of the POSE_COPIES rows of d_poses gathers a share of [views, 4, 4] and then of the
// positions' [views, 3], since atomics on one address take turns. weighed, noise and
// d_poses may be null, and so may any tensor of `extra`.
// `exp_avg_scale` is for COMPACT, and `skipped_steps` and `all_waits` for LAZY: without the latter,
// only the higher SH of an unseen splat wait.
// `staged_adam`, if given, replaces `given_adam`, so that a replayed launch takes another step.
extern "C" __global__ void __launch_bounds__(ROWS, 8) splat_update(
    Fields params, Moments exp_avg, Moments exp_avg_sq, float* exp_avg_scale,
    unsigned char* skipped_steps, bool all_waits, Statistics statistics, Fields extra, long long count,
    Adam given_adam, const Adam* staged_adam, int views, const View* view_table, const float* poses,
    const float* eyes, const int* masks, const int* ends, int capacity, const float4* splats,
    const float4* grads, const float2* weighed, int degree, bool antialiased, bool absgrad,
    const float* noise, const float* skip, float* d_poses, float* penalty_total) {
    __shared__ RestAdam::Shared shared;
    const long long row = (long long)blockIdx.x * ROWS + threadIdx.x, words = (count + 31) / 32;
    if (row / 32 >= words) return;
    const bool exists = row < count;
    const auto place_in = [&](int view) {
        const int place = Seen{masks, ends}.place(view * words + row / 32);
        return place < 0 ? -1ll : (long long)view * capacity + place;
    };
    const auto read_adam = [&] {  // where it is needed, so that it holds no registers until then
        Adam adam = given_adam;
        if (staged_adam) adam = *staged_adam;
        return adam;
    };

    const float* extra_rest = EXTRA_GRADS ? (const float*)extra.sh_rest : nullptr;
    const int skipped = LAZY && exists ? skipped_steps[row] : 0;
    const long long first_place = place_in(0);
    if (*skip != 0.f) return;
    bool seen = first_place >= 0;
    for (int view = 1; view < views; ++view) seen |= place_in(view) >= 0;
    const bool waits = !seen && (VISIBLE_ONLY || FROZEN || (LAZY && skipped < MAX_SKIPPED && !extra_rest));
    if (LAZY && exists && (waits || skipped)) skipped_steps[row] = waits ? skipped + 1 : 0;
    const bool steps = exists && !(waits && (VISIBLE_ONLY || FROZEN || all_waits));
    if ((FROZEN || all_waits) && !__any_sync(ALL_LANES, steps)) return;

    if (d_poses) d_poses += blockIdx.x % POSE_COPIES * 32 * views;
    Base p = {}, grad = {};
    if (exists) load_base(params, row, p);
    if (steps && !FROZEN) prefetch(exp_avg, row), prefetch(exp_avg_sq, row);
    if (first_place >= 0) prefetch(grads + 3 * first_place), prefetch(grads + 3 * first_place + 2);
    if (first_place >= 0 && weighed) prefetch(weighed + first_place);
    const int lag = LAZY && all_waits && steps ? skipped : 0;
    if (lag) {
        const Adam adam = read_adam();
        BaseAdam(adam, exp_avg, exp_avg_sq, row, p).catch_up(lag, p);
    }

    // Colour comes first, and is done with its registers before geometry needs them.
    // At degree 0 the higher SH have no gradient and no moments yet, so Adam would not move them.
    const bool steps_rest = REST > 0 && (degree > 0 || extra_rest);
    const unsigned due = __ballot_sync(ALL_LANES, steps_rest && exists && !waits);
    RestAdam rest(shared, {params.sh_rest, exp_avg.sh_rest, exp_avg_sq.sh_rest, exp_avg_scale}, count, row, due);
    if (due) rest.stage(!FROZEN);
    RestGradient d_rest = {};
    if (extra_rest && exists) {
#pragma unroll
        for (int k = 0; k < REST; ++k) d_rest[k] = finite_or_zero(extra_rest[REST * row + k]);
    }
#pragma unroll 1
    for (int view = 0; view < views; ++view) {
        float d_eye[3] = {};
        if (const long long place = place_in(view); place >= 0) {
            ScreenSplat d = load_splat(grads, place);
            d.r = finite_or_zero(d.r), d.g = finite_or_zero(d.g), d.b = finite_or_zero(d.b);
            Shading(p, rest.coefficients(), eyes + 3 * view, degree)
                .backward(rest.coefficients(), degree, d, grad, d_rest, d_eye);
        }
        if (d_poses) add_over_warp(d_eye, d_poses + 16 * views + 3 * view);
    }
    if (!FROZEN && due) rest.step(read_adam(), d_rest, extra_rest ? REST : 3 * degree * (degree + 2), skipped);

    const Shape shape(p);
#pragma unroll 1
    for (int view = 0; view < views; ++view) {
        float d_pose[12] = {};  // three rows of the matrix
        if (const long long place = place_in(view); place >= 0) {
            const ScreenSplat d = load_splat(grads, place);
            const View camera = view_table[view];
            const float* pose = poses + 16 * view;
            Footprint(p, shape, pose, camera.lens)
                .backward(p, shape, pose, camera.lens, antialiased, d, grad, d_pose);
            if (!FROZEN && statistics.fused)
                statistics.add(row, camera.stat_scale, absgrad, d, weighed + place, splats + 3 * place);
        }
        if (d_poses) add_over_warp(d_pose, d_poses + 16 * view);
    }
    if (FROZEN) return;

    const Adam adam = read_adam();
    if (EXTRA_GRADS && exists) add_extra(extra, row, grad);
    if (adam.opacity_regularizer != 0.f || adam.scale_regularizer != 0.f) {
        const float opacity_penalty = adam.opacity_regularizer / count;
        const float scale_penalty = adam.scale_regularizer / (3 * count);
        float penalty = opacity_penalty * shape.opacity;
        grad[LOGIT] += penalty * (1.f - shape.opacity);
#pragma unroll
        for (int i = 0; i < 3; ++i) {
            grad[LOG_SCALE + i] += scale_penalty * shape.scale[i];
            penalty += scale_penalty * shape.scale[i];
        }
        penalty = warp_sum(exists ? penalty : 0.f);
        if (threadIdx.x % 32 == 0) atomicAdd(penalty_total, penalty);
    }
    if (!exists) return;
    if (steps) {
        BaseAdam base(adam, exp_avg, exp_avg_sq, row, p);
        base.step(lag, grad, p);
        base.store(exp_avg, exp_avg_sq, row);
    }
    if (noise) add_noise(noise + 3 * row, p);
    if (steps || noise) store_base(params, row, p);
}

// A block for each view. It adds the other rows of d_poses to the first.
extern "C" __global__ void __launch_bounds__(32) sum_pose_copies(float* d_poses) {
    d_poses += 32 * blockIdx.x + threadIdx.x;
    float sum = 0.f;
#pragma unroll
    for (int copy = 0; copy < POSE_COPIES; ++copy) sum += d_poses[32 * gridDim.x * copy];
    *d_poses = sum;
}
