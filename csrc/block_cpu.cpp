// Norm + modulate and gate + residual on CPUs. The residual stream and each sample's shift, scale and gate are fp32.
// Shapes: B samples, T tokens a sample, D hidden size.

#include <vector>

#include "norm_cpu.h"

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

// Each sample's factors [B, D] on its normalised tokens: 1 + scale, times the gain [D] if there is one.
std::vector<float> factors_of(const Shape& shape, const float* scales, const float* gains) {
  std::vector<float> factors(shape.samples * shape.width);
  for (int64_t term = 0; term < shape.samples * shape.width; term += shape.width) {
    for (int64_t i = 0; i < shape.width; ++i) factors[term + i] = (1 + scales[term + i]) * (gains ? gains[i] : 1);
  }
  return factors;
}

// out [B, T, D] = norm(stream)·(1 + scale [B, D]) + shift [B, D]. With a gain [D] the norm is RMSNorm.
void modulate(Tensor stream, Tensor shift, Tensor scale, std::optional<Tensor> gain, double epsilon, Tensor out) {
  const Shape shape(stream);
  const int64_t width = shape.width;
  const float *x = float_data(stream, shape.elements()), *shifts = shape.terms(shift);
  const float* gains = optional_float_data(gain, width);
  const std::vector<float> all_factors = factors_of(shape, shape.terms(scale), gains);
  dispatch(out.scalar_type(), [&]<typename T>(T) {
    T* y = checked_data<T>(out, out.scalar_type(), shape.elements());
    shape.for_tokens([=, factors = all_factors.data()](int64_t row, int64_t term) {
      const Norm norm(x + row, width, epsilon, /*is_centred=*/!gains);
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) y[row + i] = norm(x[row + i]) * factors[term + i] + shifts[term + i];
    });
  });
}

// Writes d_stream, and adds to d_shift and to d_factor, the gradient of `factors_of`.
// The norm is computed again while its row is in cache.
void modulate_backward(Tensor d_out, Tensor stream, Tensor scale, std::optional<Tensor> gain, double epsilon,
                       Tensor d_stream, Tensor d_shift, Tensor d_factor) {
  const Shape shape(stream);
  const int64_t width = shape.width;
  const float *x = float_data(stream, shape.elements()), *gains = optional_float_data(gain, width);
  const std::vector<float> all_factors = factors_of(shape, shape.terms(scale), gains);
  float *dx = float_data(d_stream, shape.elements()), *d_shifts = shape.terms(d_shift), *d_factors = shape.terms(d_factor);
  dispatch(d_out.scalar_type(), [&]<typename T>(T) {
    const T* dy = checked_data<T>(d_out, d_out.scalar_type(), shape.elements());
    shape.for_tokens([=, factors = all_factors.data()](int64_t row, int64_t term) {
      const Norm norm(x + row, width, epsilon, /*is_centred=*/!gains);
      float sum = 0, dot = 0;
#pragma omp simd reduction(+ : sum, dot)
      for (int64_t i = 0; i < width; ++i) {
        const float grad = dy[row + i], unit = norm(x[row + i]), d_unit = grad * factors[term + i];
        d_shifts[term + i] += grad;
        d_factors[term + i] += grad * unit;
        dx[row + i] = d_unit;
        sum += d_unit;
        dot += d_unit * unit;
      }
      const float mean = gains ? 0 : sum / width, projection = dot / width;
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) {
        dx[row + i] = (dx[row + i] - mean - norm(x[row + i]) * projection) * norm.inverse_std;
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
  library.def("modulate(Tensor stream, Tensor shift, Tensor scale, Tensor? gain, float epsilon, Tensor(a!) out) -> ()");
  library.def(
      "modulate_backward(Tensor d_out, Tensor stream, Tensor scale, Tensor? gain, float epsilon, "
      "Tensor(a!) d_stream, Tensor(b!) d_shift, Tensor(c!) d_factor) -> ()");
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
