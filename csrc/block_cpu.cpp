// Norm + modulate and gate + residual on CPUs. The residual stream and each sample's shift, scale and gate are fp32.
// Shapes: B samples, T tokens a sample, D hidden size.

#include <cmath>

#include "common.h"

namespace {

struct Shape {
  int64_t samples, length, width;

  explicit Shape(const Tensor& tokens) : samples(tokens.size(0)), length(tokens.size(1)), width(tokens.size(2)) {}

  int64_t elements() const { return samples * length * width; }

  float* terms(const Tensor& tensor) const { return float_data(tensor, samples * width); }

  // Calls body(offset of a token's row, offset of its sample's modulation). One thread takes a whole sample.
  template <typename Body>
  void for_tokens(const Body& body) const {
    for_row_ranges(samples, length * width, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin * length; token < end * length; ++token) {
        body(token * width, token / length * width);
      }
    });
  }
};

struct Norm {
  float mean, inverse_deviation;

  Norm(const float* row, int64_t width, float epsilon) {
    float sum = 0, squares = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < width; ++i) sum += row[i];
    const float centre = sum / width;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < width; ++i) squares += (row[i] - centre) * (row[i] - centre);
    mean = centre;
    inverse_deviation = 1 / std::sqrt(squares / width + epsilon);
  }

  float operator()(float value) const { return (value - mean) * inverse_deviation; }
};

// out [B, T, D] = norm(stream)·(1 + scale [B, D]) + shift [B, D].
void modulate(Tensor stream, Tensor shift, Tensor scale, double epsilon, Tensor out) {
  const Shape shape(stream);
  const int64_t width = shape.width;
  const float *x = float_data(stream, shape.elements()), *shifts = shape.terms(shift), *scales = shape.terms(scale);
  dispatch(out.scalar_type(), [&]<typename T>(T) {
    T* y = checked_data<T>(out, out.scalar_type(), shape.elements());
    shape.for_tokens([=](int64_t row, int64_t term) {
      const Norm norm(x + row, width, epsilon);
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) y[row + i] = norm(x[row + i]) * (1 + scales[term + i]) + shifts[term + i];
    });
  });
}

// Writes d_stream, and adds to d_shift and d_scale. The norm is computed again while its row is in cache.
void modulate_backward(
    Tensor d_out, Tensor stream, Tensor scale, double epsilon, Tensor d_stream, Tensor d_shift, Tensor d_scale) {
  const Shape shape(stream);
  const int64_t width = shape.width;
  const float *x = float_data(stream, shape.elements()), *scales = shape.terms(scale);
  float *dx = float_data(d_stream, shape.elements()), *d_shifts = shape.terms(d_shift), *d_scales = shape.terms(d_scale);
  dispatch(d_out.scalar_type(), [&]<typename T>(T) {
    const T* dy = checked_data<T>(d_out, d_out.scalar_type(), shape.elements());
    shape.for_tokens([=](int64_t row, int64_t term) {
      const Norm norm(x + row, width, epsilon);
      float sum = 0, dot = 0;
#pragma omp simd reduction(+ : sum, dot)
      for (int64_t i = 0; i < width; ++i) {
        const float grad = dy[row + i], unit = norm(x[row + i]), d_unit = grad * (1 + scales[term + i]);
        d_shifts[term + i] += grad;
        d_scales[term + i] += grad * unit;
        dx[row + i] = d_unit;
        sum += d_unit;
        dot += d_unit * unit;
      }
      const float mean = sum / width, projection = dot / width;
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) {
        dx[row + i] = (dx[row + i] - mean - norm(x[row + i]) * projection) * norm.inverse_deviation;
      }
    });
  });
}

// out [B, T, D] = stream + gate [B, D]·branch.
void add_gated(Tensor stream, Tensor gate, Tensor branch, Tensor out) {
  const Shape shape(stream);
  const int64_t width = shape.width;
  const float *x = float_data(stream, shape.elements()), *gates = shape.terms(gate);
  float* y = float_data(out, shape.elements());
  dispatch(branch.scalar_type(), [&]<typename T>(T) {
    const T* values = checked_data<T>(branch, branch.scalar_type(), shape.elements());
    shape.for_tokens([=](int64_t row, int64_t term) {
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) y[row + i] = x[row + i] + gates[term + i] * float(values[row + i]);
    });
  });
}

// Adds to d_gate, and writes d_branch.
void add_gated_backward(Tensor d_out, Tensor gate, Tensor branch, Tensor d_gate, Tensor d_branch) {
  const Shape shape(d_out);
  const int64_t width = shape.width;
  const float *dy = float_data(d_out, shape.elements()), *gates = shape.terms(gate);
  float* d_gates = shape.terms(d_gate);
  dispatch(branch.scalar_type(), [&]<typename T>(T) {
    const T* values = checked_data<T>(branch, branch.scalar_type(), shape.elements());
    T* d_values = checked_data<T>(d_branch, branch.scalar_type(), shape.elements());
    shape.for_tokens([=](int64_t row, int64_t term) {
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) {
        d_gates[term + i] += dy[row + i] * float(values[row + i]);
        d_values[row + i] = dy[row + i] * gates[term + i];
      }
    });
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(moediff_cpu, library) {
  library.def("modulate(Tensor stream, Tensor shift, Tensor scale, float epsilon, Tensor(a!) out) -> ()");
  library.def(
      "modulate_backward(Tensor d_out, Tensor stream, Tensor scale, float epsilon, "
      "Tensor(a!) d_stream, Tensor(b!) d_shift, Tensor(c!) d_scale) -> ()");
  library.def("add_gated(Tensor stream, Tensor gate, Tensor branch, Tensor(a!) out) -> ()");
  library.def(
      "add_gated_backward(Tensor d_out, Tensor gate, Tensor branch, Tensor(a!) d_gate, Tensor(b!) d_branch) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(moediff_cpu, CPU, library) {
  library.impl("modulate", TORCH_BOX(&modulate));
  library.impl("modulate_backward", TORCH_BOX(&modulate_backward));
  library.impl("add_gated", TORCH_BOX(&add_gated));
  library.impl("add_gated_backward", TORCH_BOX(&add_gated_backward));
}
