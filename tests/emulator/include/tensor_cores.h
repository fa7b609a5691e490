// The two instructions that csrc/tensor_core.cuh wraps, in the layout of the PTX manual: lane 4 r + c holds
// the columns 2 c and 2 c + 1 of an 8 × 8 matrix's row r.
#pragma once

namespace emulator {
// Of the matrix that the last exchange gathered, or of the second if it gathered two.
inline __half element(int row, int column, int matrix = 0) {
  struct Share { __half values[2][2]; };
  return value_of<Share>(4 * row + column / 2).values[matrix][column % 2];
}
}  // namespace emulator

// mma.m16n8k8, whose right factor is given by columns.
inline void multiply_add(float2 (&sums)[2], unsigned upper, unsigned lower, unsigned right) {
  const int row = emulator::current->lane / 4, column = emulator::current->lane % 4 * 2;
  float left[2][8];
  emulator::exchange(~0u, make_uint2(upper, lower));
  for (int i = 0; i < 16; ++i) left[i / 8][i % 8] = emulator::element(row, i % 8, i / 8);
  emulator::exchange(~0u, right);
  for (int k = 0; k < 8; ++k) {
    const float x = emulator::element(column, k), y = emulator::element(column + 1, k);
    for (int half = 0; half < 2; ++half) sums[half].x += left[half][k] * x, sums[half].y += left[half][k] * y;
  }
}

// movmatrix
inline unsigned transposed(unsigned tile) {
  const int row = emulator::current->lane / 4, column = emulator::current->lane % 4 * 2;
  emulator::exchange(~0u, tile);
  const __half2 pair = {emulator::element(column, row), emulator::element(column + 1, row)};
  return emulator::load<unsigned>(&pair);
}
