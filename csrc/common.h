// Values are stored as fp32, bf16 or fp16, and always computed in fp32.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <cstdint>
#include <optional>

namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

template <typename Kernel>
void dispatch(ScalarType dtype, const Kernel& kernel) {
  switch (dtype) {
    case ScalarType::Float:
      return kernel(float{});
    case ScalarType::BFloat16:
      return kernel(torch::headeronly::BFloat16{});
    case ScalarType::Half:
      return kernel(torch::headeronly::Half{});
    default:
      STD_TORCH_CHECK(false, "moediff: the kernels take fp32, bf16 or fp16");
  }
}

template <typename T>
T* checked_data(const Tensor& tensor, ScalarType dtype, int64_t elements) {
  STD_TORCH_CHECK(tensor.scalar_type() == dtype, "moediff: a tensor has the wrong dtype");
  STD_TORCH_CHECK(tensor.numel() == elements, "moediff: a tensor has the wrong size");
  STD_TORCH_CHECK(tensor.is_contiguous(), "moediff: a tensor is not contiguous");
  return static_cast<T*>(tensor.data_ptr());
}

inline float* float_data(const Tensor& tensor, int64_t elements) {
  return checked_data<float>(tensor, ScalarType::Float, elements);
}

inline float* optional_float_data(const std::optional<Tensor>& tensor, int64_t elements) {
  return tensor ? float_data(*tensor, elements) : nullptr;
}

// Threads split the rows and never a sum, so results do not depend on their number.
template <typename Body>
void for_row_ranges(int64_t rows, int64_t width, const Body& body) {
  constexpr int64_t elements_per_task = 1 << 15;
  torch::stable::parallel_for(0, rows, elements_per_task / std::max<int64_t>(width, 1) + 1, body);
}

}  // namespace
