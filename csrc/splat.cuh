// One splat's activations and EWA projection, forward and backward. Reference: ops/projection.py.
#pragma once
#include "screen.cuh"

constexpr float NEAR_PLANE = 0.01f, DILATION = 0.3f, MAX_SIGMAS = 3.33f, FRUSTUM_MARGIN = 0.15f;

// The tensors of `Gaussians`, or of one of their Adam moments.
template <class T>
struct FieldsOf {
    T *means, *log_scales, *quats, *logit_opacities, *sh_dc;
    void* sh_rest;
};
using Fields = FieldsOf<float>;

// A splat's parameters but for the higher SH, or their gradient, or one of their moments.
constexpr int MEAN = 0, LOG_SCALE = 3, QUAT = 6, LOGIT = 10, DC = 11, BASE = 14;
using Base = float[BASE];

// Calls visit(index in Base, its element in `fields`).
template <class T, class Visit>
__device__ __forceinline__ void for_base(const FieldsOf<T>& fields, long long row, Visit visit) {
#pragma unroll
    for (int i = 0; i < 3; ++i) {
        visit(MEAN + i, fields.means[3 * row + i]);
        visit(LOG_SCALE + i, fields.log_scales[3 * row + i]);
        visit(DC + i, fields.sh_dc[3 * row + i]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) visit(QUAT + i, fields.quats[4 * row + i]);
    visit(LOGIT, fields.logit_opacities[row]);
}

template <class T>
__device__ __forceinline__ void load_base(const FieldsOf<T>& fields, long long row, Base& base) {
    for_base(fields, row, [&](int i, T& element) { base[i] = element; });
}

__device__ __forceinline__ void store_base(const Fields& fields, long long row, const Base& base) {
    for_base(fields, row, [&](int i, float& element) { element = base[i]; });
}

__device__ __forceinline__ float dot3(const float* a, const float* b) {
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
}

// Activated parameters.
struct Shape {
    float opacity, scale[3], quat[4], per_quat_length, rotation[3][3];

    __device__ __forceinline__ explicit Shape(const Base& p) {
        opacity = sigmoid(p[LOGIT]);
        const float length2 = p[QUAT] * p[QUAT] + dot3(p + QUAT + 1, p + QUAT + 1);
        per_quat_length = fast_rsqrt(fmaxf(length2, 1e-24f));
#pragma unroll
        for (int i = 0; i < 3; ++i) scale[i] = fast_exp2(LOG2_E * p[LOG_SCALE + i]);
#pragma unroll
        for (int i = 0; i < 4; ++i) quat[i] = p[QUAT + i] * per_quat_length;
        const float w = quat[0], x = quat[1], y = quat[2], z = quat[3];
        float(&r)[3][3] = rotation;
        r[0][0] = 1 - 2 * (y * y + z * z), r[0][1] = 2 * (x * y - w * z), r[0][2] = 2 * (x * z + w * y);
        r[1][0] = 2 * (x * y + w * z), r[1][1] = 1 - 2 * (x * x + z * z), r[1][2] = 2 * (y * z - w * x);
        r[2][0] = 2 * (x * z - w * y), r[2][1] = 2 * (y * z + w * x), r[2][2] = 1 - 2 * (x * x + y * y);
    }

    // The components of a world vector along the splat's axes, times their scales.
    __device__ __forceinline__ void to_axes(const float* world, float* out) const {
#pragma unroll
        for (int j = 0; j < 3; ++j)
            out[j] = scale[j] * (world[0] * rotation[0][j] + world[1] * rotation[1][j] +
                                 world[2] * rotation[2][j]);
    }

    // The transpose of `to_axes`.
    __device__ __forceinline__ void from_axes(const float* axes, float* out) const {
        const float scaled[3] = {scale[0] * axes[0], scale[1] * axes[1], scale[2] * axes[2]};
#pragma unroll
        for (int i = 0; i < 3; ++i) out[i] = dot3(rotation[i], scaled);
    }

    __device__ __forceinline__ void add_quat_gradient(const float (&d)[3][3], Base& grad) const {
        const float w = quat[0], x = quat[1], y = quat[2], z = quat[3];
        const float skew[3] = {d[2][1] - d[1][2], d[0][2] - d[2][0], d[1][0] - d[0][1]};
        const float xy = d[0][1] + d[1][0], xz = d[0][2] + d[2][0], yz = d[1][2] + d[2][1];
        const float half[4] = {dot3(quat + 1, skew),
                               w * skew[0] + y * xy + z * xz - 2 * x * (d[1][1] + d[2][2]),
                               w * skew[1] + x * xy + z * yz - 2 * y * (d[0][0] + d[2][2]),
                               w * skew[2] + x * xz + y * yz - 2 * z * (d[0][0] + d[1][1])};
        const float radial = w * half[0] + dot3(quat + 1, half + 1);
#pragma unroll
        for (int i = 0; i < 4; ++i) grad[QUAT + i] += 2 * (half[i] - radial * quat[i]) * per_quat_length;
    }
};

struct Lens {
    float focal[2], principal[2], size[2];
};

// A splat as one camera sees it. `pose` is world-to-camera, row-major, 4 floats a row.
struct Footprint {
    float depth, per_depth, center[2], limited[2];
    bool follows[2];       // whether the Jacobian still follows the centre
    float jacobian[2][3];  // pixels per world unit
    float spread[2][3];    // the 2D covariance is spread times its transpose
    float xx, xy, yy;      // before dilation
    float determinant, per_determinant, sharpness;  // after it; the share of that from before

    __device__ __forceinline__ Footprint(const Base& p, const Shape& shape, const float* pose,
                                         const Lens& lens) {
        depth = dot3(pose + 8, p + MEAN) + pose[11];
        per_depth = fast_reciprocal(depth);
#pragma unroll
        for (int axis = 0; axis < 2; ++axis) {
            const float* row = pose + 4 * axis;
            const float size = lens.size[axis], focal = lens.focal[axis];
            center[axis] = (dot3(row, p + MEAN) + row[3]) * per_depth * focal + lens.principal[axis];
            const float held = clamped(center[axis], -FRUSTUM_MARGIN * size, (1 + FRUSTUM_MARGIN) * size);
            follows[axis] = held == center[axis];
            limited[axis] = held - lens.principal[axis];
#pragma unroll
            for (int i = 0; i < 3; ++i)
                jacobian[axis][i] = (focal * row[i] - limited[axis] * pose[8 + i]) * per_depth;
            shape.to_axes(jacobian[axis], spread[axis]);
        }
        const float *a = spread[0], *b = spread[1];
        xx = dot3(a, a), xy = dot3(a, b), yy = dot3(b, b);
        // xx yy - xy², without the cancellation that needles suffer.
        const float cross[3] = {a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2],
                                a[0] * b[1] - a[1] * b[0]};
        const float sharp = dot3(cross, cross);
        determinant = sharp + DILATION * (xx + yy + DILATION);
        per_determinant = fast_reciprocal(determinant);
        sharpness = sharp * per_determinant;
    }

    // All but the colour. The radii are zero if the camera does not see the splat.
    __device__ __forceinline__ ScreenSplat on_screen(const Shape& shape, const Lens& lens,
                                                     bool antialiased) const {
        const float opacity = shape.opacity * (antialiased ? fast_sqrt(sharpness) : 1.f);
        const float sigmas2 = clamped(2.f / LOG2_E * fast_log2(opacity * (1.f / MIN_ALPHA)), 0.f, MAX_SIGMAS * MAX_SIGMAS);
        const float rx = ceilf(fast_sqrt(sigmas2 * (xx + DILATION)));
        const float ry = ceilf(fast_sqrt(sigmas2 * (yy + DILATION)));
        const bool seen = depth >= NEAR_PLANE && determinant < 1e37f && rx > 0 && ry > 0 &&
                          center[0] + rx > 0 && center[0] - rx < lens.size[0] &&
                          center[1] + ry > 0 && center[1] - ry < lens.size[1];
        if (!seen) return {};
        const float per = per_determinant;
        return {center[0], center[1], (yy + DILATION) * per, -xy * per, (xx + DILATION) * per,
                opacity,   0.f,       0.f,                   0.f,       depth, rx, ry};
    }

    // Adds to `grad` what the screen gradient `d` implies, and writes the pose's `d_pose[12]`.
    __device__ __forceinline__ void backward(const Base& p, const Shape& shape, const float* pose,
                                             const Lens& lens, bool antialiased,
                                             const ScreenSplat& d, Base& grad, float* d_pose) const {
        const float per = per_determinant;
        const float a = (yy + DILATION) * per, b = -xy * per, c = (xx + DILATION) * per;
        float d_xx = -(a * a * d.xx + a * b * d.xy + b * b * d.yy);
        float d_yy = -(b * b * d.xx + b * c * d.xy + c * c * d.yy);
        float d_xy = -(2 * a * b * d.xx + (a * c + b * b) * d.xy + 2 * b * c * d.yy);
        float d_opacity = d.opacity;
        if (antialiased) {
            const float compensation = fast_sqrt(sharpness);
            const float d_sharpness = d.opacity * shape.opacity * 0.5f * fast_reciprocal(compensation);
            d_xx += d_sharpness * (yy * per - sharpness * a);
            d_yy += d_sharpness * (xx * per - sharpness * c);
            d_xy += d_sharpness * 2 * b * (1 - sharpness);
            d_opacity *= compensation;
        }
        grad[LOGIT] += d_opacity * shape.opacity * (1 - shape.opacity);

        float d_spread[2][3], d_rotation[3][3];
#pragma unroll
        for (int j = 0; j < 3; ++j) {
            d_spread[0][j] = 2 * d_xx * spread[0][j] + d_xy * spread[1][j];
            d_spread[1][j] = 2 * d_yy * spread[1][j] + d_xy * spread[0][j];
            grad[LOG_SCALE + j] += d_spread[0][j] * spread[0][j] + d_spread[1][j] * spread[1][j];
#pragma unroll
            for (int i = 0; i < 3; ++i)
                d_rotation[i][j] = shape.scale[j] * (jacobian[0][i] * d_spread[0][j] +
                                                     jacobian[1][i] * d_spread[1][j]);
        }
        shape.add_quat_gradient(d_rotation, grad);

        float d_local[3] = {0.f, 0.f, d.depth};
        d_pose[8] = d_pose[9] = d_pose[10] = 0.f;
#pragma unroll
        for (int axis = 0; axis < 2; ++axis) {
            float d_jacobian[3];
            shape.from_axes(d_spread[axis], d_jacobian);
            float d_center = axis == 0 ? d.x : d.y;
            if (follows[axis]) d_center -= per_depth * dot3(d_jacobian, pose + 8);
            d_local[axis] = d_center * lens.focal[axis] * per_depth;
            d_local[2] -= per_depth * (d_center * (center[axis] - lens.principal[axis]) +
                                       dot3(d_jacobian, jacobian[axis]));
#pragma unroll
            for (int i = 0; i < 3; ++i) {
                d_pose[4 * axis + i] = lens.focal[axis] * per_depth * d_jacobian[i];
                d_pose[8 + i] -= limited[axis] * per_depth * d_jacobian[i];
            }
        }
#pragma unroll
        for (int row = 0; row < 3; ++row) {
            d_pose[4 * row + 3] = d_local[row];
#pragma unroll
            for (int i = 0; i < 3; ++i) {
                d_pose[4 * row + i] += d_local[row] * p[MEAN + i];
                grad[MEAN + i] += d_local[row] * pose[4 * row + i];
            }
        }
    }
};
