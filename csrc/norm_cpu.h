// The statistics of one row, for a layer norm, which is centred, or for RMSNorm, which is not.
#pragma once

#include <cmath>

#include "common.h"

namespace {

struct Norm {
  float mean, inverse_std;

  template <typename T>
  Norm(const T* row, int64_t width, float epsilon, bool is_centred) {
    float sum = 0, squares = 0;
    if (is_centred) {
#pragma omp simd reduction(+ : sum)
      for (int64_t i = 0; i < width; ++i) sum += float(row[i]);
    }
    const float centre = is_centred ? sum / width : 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < width; ++i) squares += (float(row[i]) - centre) * (float(row[i]) - centre);
    mean = centre;
    inverse_std = 1 / std::sqrt(squares / width + epsilon);
  }

  float operator()(float value) const { return (value - mean) * inverse_std; }
};

}  // namespace
