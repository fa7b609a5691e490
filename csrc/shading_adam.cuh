// Adam for the higher SH, in each of the ways that they are stored. Reference: splats/lazy_adam.py.
//
// A `RestAdam` stages the warp's rows `due`, lets each thread read its `coefficients`, and steps
// them by that thread's gradient, after making up for the steps that its splat has `skipped`.
#pragma once
#include "shading_rows.cuh"
#include "splat_adam.cuh"

#ifndef HALF_MOMENTS
#define HALF_MOMENTS 0  // sh_rest's moments are bfloat16
#endif
#ifndef VISIBLE_ONLY
#define VISIBLE_ONLY 0  // Adam leaves unseen splats alone
#endif
#ifndef LAZY
#define LAZY 0  // an unseen splat skips steps, and makes them up later
#endif

using RestGradient = float[REST > 0 ? REST : 1];

struct RestState {
    void *params, *exp_avg, *exp_avg_sq;
    float* exp_avg_scale;
};

#if COMPACT

// float16 drops the last 13 bits of a float's mantissa.
__device__ __forceinline__ __half rounded_half(float value, unsigned dither) {
    return __float2half_rn(__uint_as_float((__float_as_uint(value) + (dither >> 19)) & ~0x1fffu));
}

__device__ __forceinline__ signed char rounded_code(float value, unsigned dither) {
    // The sum's last two bytes are the value in 256ths, which spares a slow conversion.
    return (__float_as_uint(value + 49152.f) + (dither >> 24)) >> 8;
}

struct RestAdam {
    struct Shared {
        RestRun<__half>::Shared params;
        RestRun<signed char>::Shared codes;
    };
    RestState state;
    RestRun<__half> params;
    RestRun<signed char> codes;
    long long row;
    unsigned due;
    float scale = 0.f, avg_sq = 0.f;

    __device__ __forceinline__ RestAdam(Shared& shared, const RestState& state, long long count,
                                        long long row, unsigned due)
        : state(state), params(shared.params, count), codes(shared.codes, count), row(row), due(due) {}

    __device__ __forceinline__ bool is_due() const { return due >> params.lane & 1; }
    __device__ __forceinline__ const __half* coefficients() const { return params.own_row(); }

    __device__ __forceinline__ void stage(bool with_moments) {
        if (with_moments && is_due())
            scale = state.exp_avg_scale[row], avg_sq = ((const float*)state.exp_avg_sq)[row];
        const auto held_params = params.load(state.params, due);
        const auto held_codes = codes.load(state.exp_avg, with_moments ? due : 0);
        params.stage(held_params);
        codes.stage(held_codes);
    }

    // `active` coefficients have a gradient.
    __device__ __forceinline__ void step(const Adam& adam, RestGradient& grad, int active, int skipped) {
        if (is_due()) step_own_row(adam, grad, active, Coasting::of(adam, skipped));
        params.write_back(state.params, due);
        codes.write_back(state.exp_avg, due);
    }

    __device__ __forceinline__ void step_own_row(const Adam& adam, RestGradient& values, int active,
                                                 const Coasting& coasting) {
        __half* own_params = params.own_row();
        signed char* own_codes = codes.own_row();
        const float coasted = adam.rates[5] * coasting.travel * adam.direction(scale, avg_sq);
        const float kept = (1.f - adam.forget1) * coasting.keep1 * scale;
        float squares = 0.f, largest = 0.f;
#pragma unroll
        for (int k = 0; k < REST; ++k) {  // turns the gradient into the new first moment
            squares += values[k] * values[k];
            values[k] = kept * own_codes[k] + adam.forget1 * values[k];
            largest = fmaxf(largest, fabsf(values[k]));
        }
        avg_sq *= coasting.keep2;
        avg_sq += adam.forget2 * (squares * fast_reciprocal(active) - avg_sq);
        const float rate = adam.rates[5] * adam.direction(1.f, avg_sq);
        const float per_scale = largest > 1e-30f ? 127.f * fast_reciprocal(largest) : 0.f;
        Dither dither(2 * row + 1, adam.number);
        constexpr int AHEAD = 15;  // the compiler moves no load past a store that might alias it
#pragma unroll
        for (int first = 0; first < REST; first += AHEAD) {
            float moved[AHEAD];
#pragma unroll
            for (int k = first; k < first + AHEAD && k < REST; ++k) {
                moved[k - first] = (float)own_params[k] - rate * values[k];
                if (LAZY) moved[k - first] -= coasted * own_codes[k];
            }
#pragma unroll
            for (int k = first; k < first + AHEAD && k < REST; ++k) {
                const unsigned bits = dither.next();
                own_params[k] = rounded_half(moved[k - first], bits);
                own_codes[k] = rounded_code(values[k] * per_scale, bits);
            }
        }
        state.exp_avg_scale[row] = largest * (1.f / 127.f);
        ((float*)state.exp_avg_sq)[row] = avg_sq;
    }
};

#else

#if HALF_MOMENTS
using RestMoment = Bfloat16;
__device__ __forceinline__ Bfloat16 stored(float value, unsigned dither) { return Bfloat16::rounded(value, dither); }
#else
using RestMoment = float;
__device__ __forceinline__ float stored(float value, unsigned) { return value; }
#endif

// Steps piece by piece, so that the moments go straight between registers and global memory.
struct RestAdam {
    using Run = RestRun<float>;
    struct Shared {
        Run::Shared params;
        Coasting coasting[LAZY ? ROWS : 1];
    };
    struct alignas(4 * sizeof(RestMoment)) Moments {
        RestMoment values[4];
    };
    RestState state;
    Run run;
    Coasting* coasting;  // of the warp's rows
    unsigned due;

    __device__ __forceinline__ RestAdam(Shared& shared, const RestState& state, long long count,
                                        long long, unsigned due)
        : state(state), run(shared.params, count),
          coasting(shared.coasting + (LAZY ? threadIdx.x / 32 * 32 : 0)), due(due) {}

    __device__ __forceinline__ const float* coefficients() const { return run.own_row(); }
    __device__ __forceinline__ void stage(bool) { run.stage(run.load(state.params, due)); }

    __device__ __forceinline__ void step(const Adam& adam, const RestGradient& grad, int, int skipped) {
        // The gradient takes the parameters' place: room for both would halve a small GPU's warps.
        float4 held[Run::ROUNDS];
#pragma unroll
        for (int round = 0; round < Run::ROUNDS; ++round)
            held[round] = run.staged[min(run.piece(round), max(Run::PIECES - 1, 0))];
        __syncwarp();
#pragma unroll
        for (int k = 0; k < REST; ++k) run.own_row()[k] = grad[k];
        if (LAZY) coasting[run.lane] = Coasting::of(adam, skipped);
        __syncwarp();

        float* params = (float*)state.params + run.start;
        RestMoment* exp_avg = (RestMoment*)state.exp_avg + run.start;
        RestMoment* exp_avg_sq = (RestMoment*)state.exp_avg_sq + run.start;
        constexpr int AHEAD = 4;  // pieces whose loads are in flight together
#pragma unroll
        for (int first = 0; first < Run::ROUNDS; first += AHEAD) {
            Moments avg[AHEAD], avg_sq[AHEAD];
            bool moves[AHEAD];
#pragma unroll
            for (int i = 0; i < AHEAD; ++i) {
                moves[i] = first + i < Run::ROUNDS && run.moves(first + i, due);
                if (!moves[i]) continue;
                avg[i] = ((const Moments*)exp_avg)[run.piece(first + i)];
                avg_sq[i] = ((const Moments*)exp_avg_sq)[run.piece(first + i)];
            }
#pragma unroll
            for (int i = 0; i < AHEAD; ++i) {
                if (!moves[i]) continue;
                const int piece = run.piece(first + i);
                float4 p = held[(first + i) % Run::ROUNDS];
                const float4 g = run.staged[piece];
                step_element(adam, 4 * piece, p.x, avg[i].values[0], avg_sq[i].values[0], g.x, piece);
                step_element(adam, 4 * piece + 1, p.y, avg[i].values[1], avg_sq[i].values[1], g.y, piece);
                step_element(adam, 4 * piece + 2, p.z, avg[i].values[2], avg_sq[i].values[2], g.z, piece);
                step_element(adam, 4 * piece + 3, p.w, avg[i].values[3], avg_sq[i].values[3], g.w, piece);
                ((float4*)params)[piece] = p;
                ((Moments*)exp_avg)[piece] = avg[i];
                ((Moments*)exp_avg_sq)[piece] = avg_sq[i];
            }
        }
        if (const int at = run.leftover(); at >= 0)
            step_element(adam, at, params[at], exp_avg[at], exp_avg_sq[at], run.elements()[at], at / 4);
    }

    __device__ __forceinline__ void step_element(const Adam& adam, int element, float& param,
                                                 RestMoment& exp_avg, RestMoment& exp_avg_sq,
                                                 float grad, int piece) const {
        const int row = Run::row_of(element);
        if ((LAZY || VISIBLE_ONLY) && !(due >> row & 1)) return;
        float avg = exp_avg, avg_sq = exp_avg_sq;
        if (LAZY) {
            param -= adam.rates[5] * coasting[row].travel * adam.direction(avg, avg_sq);
            avg *= coasting[row].keep1, avg_sq *= coasting[row].keep2;
        }
        adam.step(param, avg, avg_sq, grad, adam.rates[5]);
        const unsigned dither = Dither(run.start / 4 + piece, adam.number).bits;
        exp_avg = stored(avg, dither), exp_avg_sq = stored(avg_sq, dither);
    }
};

#endif
