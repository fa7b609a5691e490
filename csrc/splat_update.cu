// From screen gradients to updated splats in one pass: projection and SH backward, the pose
// gradient, densification statistics, regularisers, Adam and MCMC noise. No parameter's gradient
// reaches global memory. Reference: the stock backend, splats/stock.py.
#include "shading.cuh"
#include "warp.cuh"

#ifndef HALF_MOMENTS
#define HALF_MOMENTS 0  // sh_rest's moments are bfloat16
#endif
#ifndef VISIBLE_ONLY
#define VISIBLE_ONLY 0  // Adam leaves unseen splats alone
#endif
#ifndef EXTRA_GRADS
#define EXTRA_GRADS 0  // gradients from elsewhere are added
#endif
#ifndef FROZEN
#define FROZEN 0  // only the pose gradient is wanted
#endif

constexpr int ROWS = 64;
using Run = RestRun<ROWS>;

struct View {
    Lens lens;
    float stat_scale[2];
};

struct Adam {
    float rates[6];  // of the fields, divided by the first moment's bias correction
    float means_per_size;  // likewise
    float forget1, forget2, per_root_correction, eps;
    unsigned number;

    __device__ __forceinline__ void step(float& param, float& avg, float& avg_sq, float grad,
                                         float rate) const {
        avg += forget1 * (grad - avg);
        avg_sq += forget2 * (grad * grad - avg_sq);
        // The exact root and quotient have slow paths for zeros and denormals, which abound here.
        float root;
#ifdef __CUDA_ARCH__
        asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(avg_sq));
#else
        root = sqrtf(avg_sq);
#endif
        param -= rate * __fdividef(avg, root * per_root_correction + eps);
    }
};

// Also zero where its square would overflow Adam's second moment.
__device__ __forceinline__ float finite_or_zero(float value) {
    return fabsf(value) < 1e18f ? value : 0.f;
}

#if HALF_MOMENTS
__device__ __forceinline__ float4 load_moments(const Run& run, const void* moments, int piece) {
    const unsigned short* at = (const unsigned short*)moments + run.start + 4 * piece;
    const int left = run.length - 4 * piece;
    uint2 bits = make_uint2(0, 0);
    if (left >= 4) bits = *reinterpret_cast<const uint2*>(at);
    else if (left > 0) bits = make_uint2(at[0] | (left > 1 ? (unsigned)at[1] << 16 : 0), left > 2 ? at[2] : 0);
    return make_float4(__uint_as_float(bits.x << 16), __uint_as_float(bits.x & 0xffff0000u),
                       __uint_as_float(bits.y << 16), __uint_as_float(bits.y & 0xffff0000u));
}

// Rounds at random: a step changes the second moment by less than bfloat16 resolves, so rounding
// to nearest would freeze it.
__device__ __forceinline__ void store_moments(const Run& run, void* moments, int piece, float4 value,
                                              unsigned number) {
    unsigned dither = ((unsigned)(run.start / 4) + piece) * 0x9e3779b1u + number * 0x85ebca6bu;
    dither = (dither ^ dither >> 16) * 0x7feb352du;
    dither = (dither ^ dither >> 15) * 0x846ca68bu >> 16;
    const auto rounded = [&](float x) { return (__float_as_uint(x) + dither) >> 16; };
    const unsigned x = rounded(value.x), y = rounded(value.y), z = rounded(value.z);
    unsigned short* at = (unsigned short*)moments + run.start + 4 * piece;
    const int left = run.length - 4 * piece;
    if (left >= 4) {
        *reinterpret_cast<uint2*>(at) = make_uint2(x | y << 16, z | rounded(value.w) << 16);
        return;
    }
    if (left > 0) at[0] = x;
    if (left > 1) at[1] = y;
    if (left > 2) at[2] = z;
}
#else
__device__ __forceinline__ float4 load_moments(const Run& run, const void* moments, int piece) {
    return run.load((const float*)moments, piece);
}

__device__ __forceinline__ void store_moments(const Run& run, void* moments, int piece, float4 value,
                                              unsigned) {
    run.store((float*)moments, piece, value);
}
#endif

__device__ __forceinline__ void step_base(const Fields& exp_avg, const Fields& exp_avg_sq,
                                          long long row, const Adam& adam, const Shape& shape,
                                          const Base& grad, Base& p) {
    const float size = finite_or_zero(shape.scale[0] + shape.scale[1] + shape.scale[2]) * (1.f / 3.f);
    Base avg, avg_sq;
    load_base(exp_avg, row, avg);
    load_base(exp_avg_sq, row, avg_sq);
#pragma unroll
    for (int i = 0; i < BASE; ++i) {
        const int field = (i >= LOG_SCALE) + (i >= QUAT) + (i >= LOGIT) + (i >= DC);
        const float rate = adam.rates[field] + (field == 0 ? adam.means_per_size * size : 0.f);
        adam.step(p[i], avg[i], avg_sq[i], finite_or_zero(grad[i]), rate);
    }
    store_base(exp_avg, row, avg);
    store_base(exp_avg_sq, row, avg_sq);
}

__device__ __forceinline__ void step_rest(const Run& run, float* params, void* exp_avg,
                                          void* exp_avg_sq, const Adam& adam, const float4* staged,
                                          const float4* staged_grads, const bool* seen) {
    constexpr int AHEAD = 4;  // pieces whose loads are in flight together
    for (int first = threadIdx.x; first < Run::PIECES; first += AHEAD * ROWS) {
        float4 avg[AHEAD], avg_sq[AHEAD];
        bool wanted[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            const int piece = first + i * ROWS;
            wanted[i] = piece < Run::PIECES && (!VISIBLE_ONLY || Run::marked(piece, seen));
            if (!wanted[i]) continue;
            avg[i] = load_moments(run, exp_avg, piece);
            avg_sq[i] = load_moments(run, exp_avg_sq, piece);
        }
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            if (!wanted[i]) continue;
            const int piece = first + i * ROWS;
            float4 p = staged[piece];
            const float4 grad = staged_grads[piece];
            const auto step = [&](int k, float& param, float& m, float& v, float g) {
                if (!VISIBLE_ONLY || seen[(4 * piece + k) / (REST > 0 ? REST : 1)])
                    adam.step(param, m, v, g, adam.rates[5]);
            };
            step(0, p.x, avg[i].x, avg_sq[i].x, grad.x);
            step(1, p.y, avg[i].y, avg_sq[i].y, grad.y);
            step(2, p.z, avg[i].z, avg_sq[i].z, grad.z);
            step(3, p.w, avg[i].w, avg_sq[i].w, grad.w);
            run.store(params, piece, p);
            store_moments(run, exp_avg, piece, avg[i], adam.number);
            store_moments(run, exp_avg_sq, piece, avg_sq[i], adam.number);
        }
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

// splats, grads: [views, count, 12]. d_poses gathers [views, 4, 4] and then the positions'
// [views, 3]. The penalties are per opacity and per scale. stats, noise and d_poses may be null,
// and so may any tensor of `extra`.
extern "C" __global__ void __launch_bounds__(ROWS, 8) splat_update(
    Fields params, Fields exp_avg, Fields exp_avg_sq, Fields extra, long long count, Adam adam,
    int views, const float* view_table, const float* poses, const float* eyes, const float4* splats,
    const float4* grads, int degree, bool antialiased, bool absgrad, float opacity_penalty,
    float scale_penalty, const float* noise, const float* skip, float2* stats, float* d_poses,
    float* penalty_total) {
    __shared__ float4 staged[Run::STORED], staged_grads[Run::STORED];
    __shared__ bool seen[ROWS];
    if (*skip != 0.f) return;
    const int lane = threadIdx.x % 32;
    const long long first = (long long)blockIdx.x * ROWS, row = first + threadIdx.x;
    const bool exists = row < count;
    const Run run(first, count);
    const auto sees = [&](int view) { return exists && splats[3 * (view * count + row) + 2].z > 0; };

    Base p = {}, grad = {};
    if (exists) load_base(params, row, p);
    if (EXTRA_GRADS && exists) {
        const float* tensors[5] = {extra.means, extra.log_scales, extra.quats, extra.logit_opacities, extra.sh_dc};
        constexpr int starts[6] = {MEAN, LOG_SCALE, QUAT, LOGIT, DC, BASE};
#pragma unroll
        for (int field = 0; field < 5; ++field) {
            const int width = starts[field + 1] - starts[field];
#pragma unroll
            for (int i = 0; i < 4; ++i)
                if (i < width && tensors[field]) grad[starts[field] + i] = tensors[field][width * row + i];
        }
    }
    const float* extra_rest = EXTRA_GRADS ? (const float*)extra.sh_rest : nullptr;
    bool any_view_sees = false;
    for (int view = 0; view < views; ++view) any_view_sees |= sees(view);
    seen[threadIdx.x] = any_view_sees;
    // At degree 0 the higher SH have no gradient and no moments yet, so Adam would not move them.
    const bool steps_rest = degree > 0 || extra_rest;
    if (steps_rest) {
        if (VISIBLE_ONLY) __syncthreads();
        run.stage((const float*)params.sh_rest, VISIBLE_ONLY ? seen : nullptr, staged);
        for (int piece = threadIdx.x; piece < Run::PIECES; piece += ROWS)
            staged_grads[piece] = extra_rest ? run.load(extra_rest, piece) : make_float4(0.f, 0.f, 0.f, 0.f);
        __syncthreads();
    }
    const float* rest = (const float*)staged + threadIdx.x * REST;
    float* d_rest = (float*)staged_grads + threadIdx.x * REST;

    const Shape shape(p);
    float2 new_stats = make_float2(0.f, 0.f);
    for (int view = 0; view < views; ++view) {
        float d_pose[15] = {};  // three rows of the matrix, and the position
        if (sees(view)) {
            ScreenSplat d = load_splat(grads, view * count + row);
            d.r = finite_or_zero(d.r), d.g = finite_or_zero(d.g), d.b = finite_or_zero(d.b);
            const View camera = reinterpret_cast<const View*>(view_table)[view];
            const float* pose = poses + 16 * view;
            Shading(p, rest, eyes + 3 * view, degree).backward(rest, degree, d, grad, d_rest, d_pose + 12);
            Footprint(p, shape, pose, camera.lens)
                .backward(p, shape, pose, camera.lens, antialiased, d, grad, d_pose);
            const float x = camera.stat_scale[0] * (absgrad ? d.radius_x : d.x);
            const float y = camera.stat_scale[1] * (absgrad ? d.radius_y : d.y);
            new_stats.x += finite_or_zero(sqrtf(x * x + y * y));
            new_stats.y += 1.f;
        }
        if (d_poses) {
            const float sum = finite_or_zero(warp_fold(d_pose, lane));
            const int index = folded_index<15>(lane);
            const int place = index < 12 ? 16 * view + index : 16 * views + 3 * view + index - 12;
            if (index >= 0 && sum != 0.f) atomicAdd(d_poses + place, sum);
        }
    }
    if (FROZEN) return;

    if (opacity_penalty != 0.f || scale_penalty != 0.f) {
        float penalty = opacity_penalty * shape.opacity;
        grad[LOGIT] += penalty * (1.f - shape.opacity);
#pragma unroll
        for (int i = 0; i < 3; ++i) {
            grad[LOG_SCALE + i] += scale_penalty * shape.scale[i];
            penalty += scale_penalty * shape.scale[i];
        }
        penalty = warp_sum(exists ? penalty : 0.f);
        if (lane == 0) atomicAdd(penalty_total, penalty);
    }
    if (exists) {
        const bool steps = !VISIBLE_ONLY || any_view_sees;
        if (steps) step_base(exp_avg, exp_avg_sq, row, adam, shape, grad, p);
        if (noise) add_noise(noise + 3 * row, p);
        if (steps || noise) store_base(params, row, p);
        if (stats && any_view_sees) {
            const float2 old = stats[row];
            stats[row] = make_float2(old.x + new_stats.x, old.y + new_stats.y);
        }
    }
    if (steps_rest) {
        __syncthreads();
        step_rest(run, (float*)params.sh_rest, exp_avg.sh_rest, exp_avg_sq.sh_rest, adam, staged,
                  staged_grads, seen);
    }
}
