// CUDA's keywords, types and built-in functions in plain C++. Add to them as kernels need.
#pragma once
#include <math.h>

#include "scheduler.h"

// A toolkit would supply these; NVRTC does not, so a kernel that uses them must fail here too.
#undef INFINITY
#undef NAN
#undef M_PI

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __shared__ static
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_assume(condition)
#define __trap() emulator::fail("trap", __FILE__, __LINE__)
#undef assert
#define assert(...) \
  ((__VA_ARGS__) ? void() : emulator::fail("assertion `" #__VA_ARGS__ "` failed", __FILE__, __LINE__))
constexpr int warpSize = 32;

// Vectors

#define VECTORS_2_4(name, T)                                                   \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                           \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                   \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
#define VECTORS(name, T)         \
  VECTORS_2_4(name, T)           \
  struct name##3 { T x, y, z; }; \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }
VECTORS(char, signed char) VECTORS(uchar, unsigned char)
VECTORS(short, short) VECTORS(ushort, unsigned short)
VECTORS(int, int) VECTORS_2_4(uint, unsigned)
VECTORS(longlong, long long) VECTORS(ulonglong, unsigned long long)
VECTORS(float, float) VECTORS(double, double)
inline uint3 make_uint3(unsigned x, unsigned y, unsigned z) { return {x, y, z}; }

// Barriers

inline int __syncthreads_count(int vote) {
  emulator::wait(emulator::AT_BARRIER, vote != 0);
  return emulator::barrier_votes;
}
inline void __syncthreads() { __syncthreads_count(0); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) > 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { emulator::exchange(mask, 0); }
inline void __threadfence() {}
inline void __threadfence_block() {}

// Warp operations

namespace emulator {
template <class T> T shuffle(unsigned mask, T value, int source, bool in_range) {
  exchange(mask, value);
  return in_range ? value_of<T>(source) : value;
}
template <class T, class R, class F> R fold(unsigned mask, T value, R result, F add) {
  exchange(mask, value);
  for (int lane = 0; lane < 32; ++lane)
    if (lanes_present >> lane & 1) result = add(result, value_of<T>(lane), lane);
  return result;
}
}  // namespace emulator

template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  int first = emulator::current->lane & -width;
  return emulator::shuffle(mask, value, first + (source & (width - 1)), true);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  int lane = emulator::current->lane;
  return emulator::shuffle(mask, value, lane - delta, lane % width >= delta);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  int lane = emulator::current->lane;
  return emulator::shuffle(mask, value, lane + delta, lane % width + delta < width);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
  int lane = emulator::current->lane;
  return emulator::shuffle(mask, value, lane ^ flip, (lane ^ flip) < (lane & -width) + width);
}
inline unsigned __ballot_sync(unsigned mask, int vote) {
  return emulator::fold(mask, vote != 0, 0u, [](unsigned r, unsigned v, int i) { return r | v << i; });
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
template <class T> unsigned __match_any_sync(unsigned mask, T value) {
  return emulator::fold(mask, value, 0u, [=](unsigned r, T v, int i) {
    return r | unsigned(!memcmp(&v, &value, sizeof v)) << i;
  });
}
inline unsigned __activemask() {
  emulator::gather(emulator::CONVERGED, 0);
  return emulator::lanes_present;
}
#define REDUCTION(name, start, expression)                                               \
  template <class T> T __reduce_##name##_sync(unsigned mask, T value) {                  \
    static_assert(std::is_integral_v<T> && sizeof(T) == 4);                              \
    return emulator::fold(mask, value, T(start), [](T a, T b, int) { return expression; }); \
  }
REDUCTION(add, 0, a + b) REDUCTION(min, value, a < b ? a : b) REDUCTION(max, value, a < b ? b : a)
REDUCTION(and, value, a & b) REDUCTION(or, value, a | b) REDUCTION(xor, 0, a ^ b)

// Memory. Fibers are never interrupted, so a plain update is atomic.

#define ATOMIC(name, expression)                                       \
  template <class T> T name(T* address, std::common_type_t<T> value) { \
    T old = *address;                                                  \
    *address = expression;                                             \
    return old;                                                        \
  }
ATOMIC(atomicAdd, old + value) ATOMIC(atomicAdd_block, old + value) ATOMIC(atomicSub, old - value)
ATOMIC(atomicMin, old < value ? old : value) ATOMIC(atomicMax, old < value ? value : old)
ATOMIC(atomicAnd, old & value) ATOMIC(atomicOr, old | value) ATOMIC(atomicXor, old ^ value)
ATOMIC(atomicExch, value) ATOMIC(atomicInc, old >= value ? 0 : old + 1)
template <class T> T atomicCAS(T* address, std::common_type_t<T> expected, std::common_type_t<T> value) {
  return atomicExch(address, *address == expected ? value : *address);
}
#define LOAD(name) template <class T> T name(const T* address) { return *address; }
#define STORE(name) template <class T> void name(T* address, std::common_type_t<T> v) { *address = v; }
LOAD(__ldg) LOAD(__ldca) LOAD(__ldcg) LOAD(__ldcs) LOAD(__ldlu) LOAD(__ldcv)
STORE(__stwb) STORE(__stcg) STORE(__stcs) STORE(__stwt)

// Bits

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __brev(unsigned x) {
  unsigned reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed |= (x >> bit & 1) << (31 - bit);
  return reversed;
}
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline int __float_as_int(float x) { return emulator::load<int>(&x); }
inline unsigned __float_as_uint(float x) { return emulator::load<unsigned>(&x); }
inline float __int_as_float(int x) { return emulator::load<float>(&x); }
inline float __uint_as_float(unsigned x) { return emulator::load<float>(&x); }
inline long long __double_as_longlong(double x) { return emulator::load<long long>(&x); }
inline double __longlong_as_double(long long x) { return emulator::load<double>(&x); }

// Arithmetic. Some are macros because glibc declares the same names.

template <class A, class B, class T = std::common_type_t<A, B>> T min(A a, B b) {
  return b != b || T(a) < T(b) ? a : b;
}
template <class A, class B, class T = std::common_type_t<A, B>> T max(A a, B b) {
  return b != b || T(a) > T(b) ? a : b;
}
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __sincosf sincosf
#define __fsqrt_rn sqrtf
#define __fmaf_rn fmaf
#define rsqrtf(x) (1.0f / sqrtf(x))
#define rsqrt(x) (1 / sqrt(x))
#define __frsqrt_rn rsqrtf
inline float __fdividef(float a, float b) { return a / b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline int __float2int_rz(float x) { return x != x ? 0 : fmin(fmax(x, -2147483648.0), 2147483647.0); }
inline int __float2int_rd(float x) { return __float2int_rz(floorf(x)); }
inline int __float2int_ru(float x) { return __float2int_rz(ceilf(x)); }
inline int __float2int_rn(float x) { return __float2int_rz(rintf(x)); }
inline float __int2float_rn(int x) { return x; }
