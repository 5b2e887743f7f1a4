// Bias, activation and their gradients on CPUs, in one pass over memory each.
// Shapes: R rows, W width, H = W (GELU) or 2W (SwiGLU).
#pragma once

#include <bit>
#include <vector>

#include "common.h"

namespace {

// The tanh form of GELU is x·sigmoid(kLinear·x + kCubic·x³), and SiLU is x·sigmoid(x).
constexpr float kLinear = 1.5957691216f;
constexpr float kCubic = kLinear * 0.044715f;

// exp(x) for |x| < 87, to within 3e-7 relative. libm's expf would keep its loop from being vectorised.
inline float inline_exp(float x) {
  // x = n·ln 2 + r. Adding 1.5·2^23 leaves n in the low bits; ln 2 comes in two parts to keep r exact.
  const float shifted = x * 1.44269504f + 12582912.0f, n = shifted - 12582912.0f;
  const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f, r2 = r * r;
  const float tail = (1.0f / 2 + r * (1.0f / 6)) + r2 * ((1.0f / 24 + r * (1.0f / 120)) + r2 * (1.0f / 720));
  return std::bit_cast<float>(std::bit_cast<uint32_t>(1 + (r + r2 * tail)) + (std::bit_cast<uint32_t>(shifted) << 23));
}

// The sigmoid of each of a row's units. Three short loops are faster than one long chain of dependent steps.
template <typename T>
void sigmoids(const T* in, int64_t width, bool swiglu, float* out) {
  const float linear = swiglu ? 1 : kLinear, cubic = swiglu ? 0 : kCubic;
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    const float x = in[i], exponent = -x * (linear + cubic * x * x);
    const float below = exponent < 50.0f ? exponent : 50.0f;
    out[i] = below > -50.0f ? below : -50.0f;
  }
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) out[i] = inline_exp(out[i]);
  // Exactly 0 in the far tail, where tiny products would turn subnormal and slow the matmuls down.
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) out[i] = out[i] > 1e17f ? 0.0f : 1 / (1 + out[i]);
}

// h [R, H] += bias [H]; hidden [R, W] = activation(h).
void activate(Tensor h, std::optional<Tensor> bias, Tensor hidden) {
  const int64_t rows = h.size(0), h_width = h.size(1), width = hidden.size(1);
  STD_TORCH_CHECK(h_width == width || h_width == 2 * width, "moediff: h must be W or 2W wide");
  const ScalarType dtype = h.scalar_type();
  const bool swiglu = h_width != width;
  dispatch(dtype, [&]<typename T>(T) {
    T* h_data = checked_data<T>(h, dtype, rows * h_width);
    T* hidden_data = checked_data<T>(hidden, dtype, rows * width);
    const T* bias_data = bias ? checked_data<T>(*bias, dtype, h_width) : nullptr;
    for_row_ranges(rows, h_width, [=](int64_t begin, int64_t end) {
      std::vector<float> s(width);
      for (int64_t row = begin; row < end; ++row) {
        T* in = h_data + row * h_width;
        T* out = hidden_data + row * width;
        if (bias_data) {
          for (int64_t i = 0; i < h_width; ++i) in[i] = float(in[i]) + float(bias_data[i]);
        }
        sigmoids(in, width, swiglu, s.data());
        if (swiglu) {
          for (int64_t i = 0; i < width; ++i) out[i] = float(in[i]) * s[i] * float(in[width + i]);
        } else {
          for (int64_t i = 0; i < width; ++i) out[i] = float(in[i]) * s[i];
        }
      }
    });
  });
}

// With a = activation(h): dh = gate·u·activation'(h) and d_gate = <u, a>; u is replaced by gate·a.
void activate_backward(Tensor h, std::optional<Tensor> gate, Tensor u, Tensor dh, Tensor d_gate) {
  const int64_t rows = h.size(0), h_width = h.size(1), width = u.size(1);
  STD_TORCH_CHECK(h_width == width || h_width == 2 * width, "moediff: h must be W or 2W wide");
  const ScalarType dtype = h.scalar_type();
  const bool swiglu = h_width != width;
  const float* gate_data = gate ? float_data(*gate, rows) : nullptr;
  float* d_gate_data = float_data(d_gate, rows);
  dispatch(dtype, [&]<typename T>(T) {
    const T* h_data = checked_data<T>(h, dtype, rows * h_width);
    T* u_data = checked_data<T>(u, dtype, rows * width);
    T* dh_data = checked_data<T>(dh, dtype, rows * h_width);
    for_row_ranges(rows, h_width, [=](int64_t begin, int64_t end) {
      std::vector<float> buffer(width);
      float* s = buffer.data();
      for (int64_t row = begin; row < end; ++row) {
        const T* in = h_data + row * h_width;
        T* u_row = u_data + row * width;
        T* dh_row = dh_data + row * h_width;
        const float weight = gate_data ? gate_data[row] : 1.0f;
        sigmoids(in, width, swiglu, s);
        float dot = 0;
        if (swiglu) {
#pragma omp simd reduction(+ : dot)
          for (int64_t i = 0; i < width; ++i) {
            const float grad = u_row[i], x = in[i], factor = in[width + i];
            const float value = x * s[i], slope = s[i] + value * (1 - s[i]);
            dot += grad * value * factor;
            dh_row[i] = weight * grad * slope * factor;
            dh_row[width + i] = weight * grad * value;
            u_row[i] = weight * value * factor;
          }
        } else {
#pragma omp simd reduction(+ : dot)
          for (int64_t i = 0; i < width; ++i) {
            const float grad = u_row[i], x = in[i];
            const float value = x * s[i], slope = s[i] + value * (1 - s[i]) * (kLinear + 3 * kCubic * x * x);
            dot += grad * value;
            dh_row[i] = weight * grad * slope;
            u_row[i] = weight * value;
          }
        }
        d_gate_data[row] = dot;
      }
    });
  });
}

}  // namespace
