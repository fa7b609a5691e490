// Half precision as a storage type: arithmetic goes through float.
#pragma once

struct __half {
  _Float16 value;
  __half() = default;
  __half(float x) : value(x) {}
  operator float() const { return value; }
};
struct alignas(4) __half2 { __half x, y; };
using half = __half;
using half2 = __half2;

inline __half __float2half(float x) { return x; }
inline __half __float2half_rn(float x) { return x; }
inline float __half2float(__half x) { return x; }
inline __half2 __floats2half2_rn(float x, float y) { return {x, y}; }
inline __half2 __float22half2_rn(float2 v) { return {v.x, v.y}; }
inline __half2 __float2half2_rn(float x) { return {x, x}; }
inline __half2 __habs2(__half2 v) { return {fabsf(v.x), fabsf(v.y)}; }
inline __half2 __hmul2(__half2 a, __half2 b) { return {a.x * b.x, a.y * b.y}; }
inline __half2 __hfma2(__half2 a, __half2 b, __half2 c) { return {fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y)}; }
inline float2 __half22float2(__half2 v) { return {v.x, v.y}; }
inline unsigned short __half_as_ushort(__half x) { return emulator::load<unsigned short>(&x); }
inline __half __ushort_as_half(unsigned short x) { return emulator::load<__half>(&x); }
inline unsigned __hgtu2_mask(__half2 a, __half2 b) {
  return (a.x <= b.x ? 0 : 0xffffu) | (a.y <= b.y ? 0 : 0xffff0000u);
}

#include "tensor_cores.h"
