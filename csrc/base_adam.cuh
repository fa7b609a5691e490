// Adam for a splat's parameters but the higher SH. Reference: splats/lazy_adam.py.
#pragma once
#include "shading.cuh"
#include "splat_adam.cuh"

#if COMPACT
using Moments = FieldsOf<Bfloat16>;

__device__ __forceinline__ void store_moment(const Moments& moment, long long row, const Base& values,
                                             Dither& dither) {
    for_base(moment, row, [&](int i, Bfloat16& element) { element = Bfloat16::rounded(values[i], dither.next()); });
}
#else
using Moments = Fields;

__device__ __forceinline__ void store_moment(const Moments& moment, long long row, const Base& values, Dither&) {
    store_base(moment, row, values);
}
#endif

// One splat's moments and rates.
struct BaseAdam {
    const Adam& adam;
    Base avg, avg_sq;
    float size;

    __device__ __forceinline__ BaseAdam(const Adam& adam, const Moments& exp_avg, const Moments& exp_avg_sq,
                                        long long row, const Base& p)
        : adam(adam) {
        load_base(exp_avg, row, avg);
        load_base(exp_avg_sq, row, avg_sq);
        const Shape shape(p);
        size = finite_or_zero(shape.scale[0] + shape.scale[1] + shape.scale[2]) * (1.f / 3.f);
    }

    __device__ __forceinline__ float rate(int i) const {
        const int field = (i >= LOG_SCALE) + (i >= QUAT) + (i >= LOGIT) + (i >= DC);
        return adam.rates[field] + (field == 0 ? adam.means_per_size * size : 0.f);
    }

    // Moves `p` to where the skipped steps would have taken it. `step` then ages the moments.
    __device__ __forceinline__ void catch_up(int skipped, Base& p) const {
        const float travel = Coasting::of(adam, skipped).travel;
#pragma unroll
        for (int i = 0; i < BASE; ++i) p[i] -= rate(i) * travel * adam.direction(avg[i], avg_sq[i]);
    }

    __device__ __forceinline__ void step(int skipped, const Base& grad, Base& p) {
        const Coasting coasting = Coasting::of(adam, skipped);
#pragma unroll
        for (int i = 0; i < BASE; ++i) {
            avg[i] *= coasting.keep1, avg_sq[i] *= coasting.keep2;
            adam.step(p[i], avg[i], avg_sq[i], finite_or_zero(grad[i]), rate(i));
        }
    }

    __device__ __forceinline__ void store(const Moments& exp_avg, const Moments& exp_avg_sq, long long row) const {
        Dither dither(2 * row, adam.number);
        store_moment(exp_avg, row, avg, dither);
        store_moment(exp_avg_sq, row, avg_sq, dither);
    }
};
