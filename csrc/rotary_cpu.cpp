// QK-norm and RoPE on CPUs, in the same pass that splits the projection into query, key and value.
// Shapes: B samples, T tokens a sample, H heads, d features a head.

#include <vector>

#include "norm_cpu.h"

namespace {

using Optional = std::optional<Tensor>;

// The sizes of a call, and the inputs that both passes read. An absent input is a null pointer.
struct Heads {
  int64_t samples, length, count, width, angle_rows;
  const float *gains[2], *angles;  // The query's gain comes before the key's.

  Heads(const Tensor& qkv, const Optional& query_gain, const Optional& key_gain, const Optional& angle_table)
      : samples(qkv.size(0)), length(qkv.size(1)), count(qkv.size(3)), width(qkv.size(4)) {
    STD_TORCH_CHECK(query_gain.has_value() == key_gain.has_value(), "moediff: QK-norm needs both gains");
    STD_TORCH_CHECK(!angle_table || width % 2 == 0, "moediff: RoPE needs an even number of features");
    angle_rows = angle_table && angle_table->size(0) == 1 ? length : samples * length;
    gains[0] = optional_float_data(query_gain, width);
    gains[1] = optional_float_data(key_gain, width);
    angles = optional_float_data(angle_table, angle_rows * width);
  }

  int64_t token_size() const { return count * width; }

  int64_t part_size() const { return samples * length * token_size(); }

  // Calls body(token, an fp32 buffer for one token's heads). One thread takes a whole sample.
  template <typename Body>
  void for_tokens(const Body& body) const {
    for_row_ranges(samples, 3 * length * token_size(), [&](int64_t begin, int64_t end) {
      std::vector<float> buffer(token_size());
      for (int64_t token = begin * length; token < end * length; ++token) body(token, buffer.data());
    });
  }

  // Turns each pair of `values` [H, d] by the token's angles, or with a `sign` of -1 back again.
  void turn(float* values, int64_t token, float sign) const {
    const float* own = angles + token % angle_rows * width;
    for (float* head = values; head < values + token_size(); head += width) {
#pragma omp simd
      for (int64_t pair = 0; pair < width / 2; ++pair) {
        const float cos = own[2 * pair], sin = sign * own[2 * pair + 1];
        const float even = head[2 * pair], odd = head[2 * pair + 1];
        head[2 * pair] = even * cos - odd * sin;
        head[2 * pair + 1] = even * sin + odd * cos;
      }
    }
  }
};

// Fills out [3, B, T, H, d] from qkv [B, T, 3, H, d]. The gains are [d], and the angles [1 or B, T, d/2, 2].
void rotate(Tensor qkv, Optional query_gain, Optional key_gain, Optional angles, double epsilon, Tensor out) {
  const Heads heads(qkv, query_gain, key_gain, angles);
  const int64_t size = heads.token_size(), width = heads.width;
  dispatch(qkv.scalar_type(), [&]<typename T>(T) {
    const T* source = checked_data<T>(qkv, qkv.scalar_type(), 3 * heads.part_size());
    T* target = checked_data<T>(out, qkv.scalar_type(), 3 * heads.part_size());
    heads.for_tokens([=](int64_t token, float* values) {
      for (int64_t part = 0; part < 2; ++part) {
        std::copy_n(source + (3 * token + part) * size, size, values);
        if (const float* gain = heads.gains[part]) {
          for (float* head = values; head < values + size; head += width) {
            const Norm norm(head, width, epsilon, /*is_centred=*/false);
#pragma omp simd
            for (int64_t i = 0; i < width; ++i) head[i] = norm(head[i]) * gain[i];
          }
        }
        if (heads.angles) heads.turn(values, token, 1);
        std::copy_n(values, size, target + part * heads.part_size() + token * size);
      }
      std::copy_n(source + (3 * token + 2) * size, size, target + 2 * heads.part_size() + token * size);
    });
  });
}

// Replaces one head's `grad` [d] by the gradient of RMSNorm's input `x` [d], and adds to `d_gain` [d].
template <typename T>
void norm_backward(const T* x, const float* gain, int64_t width, float epsilon, float* grad, float* d_gain) {
  const Norm norm(x, width, epsilon, /*is_centred=*/false);
  float dot = 0;
#pragma omp simd reduction(+ : dot)
  for (int64_t i = 0; i < width; ++i) {
    const float term = grad[i] * norm(x[i]);
    d_gain[i] += term;
    dot += term * gain[i];
  }
  const float projection = dot / width;
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) grad[i] = (grad[i] * gain[i] - norm(x[i]) * projection) * norm.inverse_std;
}

// Fills d_qkv [B, T, 3, H, d] from three gradients [B, T, H, d].
// With gains it needs qkv, and adds each sample's share of their gradients to d_gains [B, 2, d].
void rotate_backward(Tensor d_query, Tensor d_key, Tensor d_value, Optional qkv, Optional query_gain, Optional key_gain,
                     Optional angles, double epsilon, Tensor d_qkv, Optional d_gains) {
  const Heads heads(d_qkv, query_gain, key_gain, angles);
  const int64_t size = heads.token_size(), width = heads.width;
  const ScalarType dtype = d_qkv.scalar_type();
  float* d_gain_data = query_gain ? float_data(d_gains.value(), heads.samples * 2 * width) : nullptr;
  dispatch(dtype, [&]<typename T>(T) {
    const auto data = [&](const Tensor& part) { return checked_data<T>(part, dtype, heads.part_size()); };
    const T* grads[3] = {data(d_query), data(d_key), data(d_value)};
    const T* x = query_gain ? checked_data<T>(qkv.value(), dtype, 3 * heads.part_size()) : nullptr;
    T* dx = checked_data<T>(d_qkv, dtype, 3 * heads.part_size());
    heads.for_tokens([=](int64_t token, float* values) {
      for (int64_t part = 0; part < 2; ++part) {
        const int64_t first = (3 * token + part) * size;
        std::copy_n(grads[part] + token * size, size, values);
        if (heads.angles) heads.turn(values, token, -1);
        if (const float* gain = heads.gains[part]) {
          float* d_gain = d_gain_data + (token / heads.length * 2 + part) * width;
          for (int64_t head = 0; head < size; head += width) {
            norm_backward(x + first + head, gain, width, epsilon, values + head, d_gain);
          }
        }
        std::copy_n(values, size, dx + first);
      }
      std::copy_n(grads[2] + token * size, size, dx + (3 * token + 2) * size);
    });
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(moediff_cpu, library) {
  library.def(
      "rotate(Tensor qkv, Tensor? query_gain, Tensor? key_gain, Tensor? angles, float epsilon, Tensor(a!) out) -> ()");
  library.def(
      "rotate_backward(Tensor d_query, Tensor d_key, Tensor d_value, Tensor? qkv, Tensor? query_gain, "
      "Tensor? key_gain, Tensor? angles, float epsilon, Tensor(a!) d_qkv, Tensor(b!)? d_gains) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(moediff_cpu, CPU, library) {
  library.impl("rotate", TORCH_BOX(&rotate));
  library.impl("rotate_backward", TORCH_BOX(&rotate_backward));
}
