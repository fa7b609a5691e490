// The radiance field's sizes, and its density. splatlab/ops/field_mlps.py has the same constants.
#pragma once

// A launch always sets both. These are small, so that a check of the source compiles quickly.
#ifndef LEVELS
#define LEVELS 4  // of the hash grid
#endif
#ifndef WIDTH
#define WIDTH 8  // of the hidden layers
#endif

constexpr int FEATURES = 2 * LEVELS;
constexpr float LARGEST_LOG_DENSITY = 16.f;

// Of the geometry MLP's first output. A NaN stays one.
__device__ __forceinline__ bool is_capped(float output) { return output - 1.f >= LARGEST_LOG_DENSITY; }
__device__ __forceinline__ float density_of(float output) {
    return expf(is_capped(output) ? LARGEST_LOG_DENSITY : output - 1.f);
}
