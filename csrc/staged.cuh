// An argument that changes from step to step. A CUDA graph would freeze a value, so a recorded
// launch names the device memory that holds it. splatlab/ops/staged.py packs these.
#pragma once

template <class T>
struct Staged {
    const T* source;  // null means `value`
    T value;

    __device__ __forceinline__ T get() const {
        T result = value;
        if (source) result = *source;
        return result;
    }
};
