// Stacked experts on CPUs. Each expert is finished before the next starts, so its temporaries stay in cache.
// Shapes: N tokens, R rows, E experts, D hidden size, W width, H = W (GELU) or 2W (SwiGLU).

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include "activation_cpu.h"

namespace {

using Bias = std::optional<Tensor>;
using Gradient = std::optional<Tensor>;  // A frozen weight has none.

// A view of `source`'s memory, from its element `first` on.
Tensor view_of(const Tensor& source, int64_t first, std::vector<int64_t> sizes, std::vector<int64_t> strides) {
  AtenTensorHandle view;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch__reinterpret_tensor(source.get(), sizes.size(), sizes.data(), strides.data(), first, &view));
  return Tensor(view);
}

// `count` rows from row `first` on, of a contiguous tensor whose leading axes count as rows.
Tensor rows_of(const Tensor& source, int64_t first, int64_t count) {
  const int64_t width = source.size(source.dim() - 1);
  return view_of(source, first * width, {count, width}, {width, 1});
}

Tensor matrix_of(const Tensor& stack, int64_t expert) { return rows_of(stack, expert * stack.size(1), stack.size(1)); }

Tensor transposed(const Tensor& matrix) {
  return view_of(matrix, 0, {matrix.size(1), matrix.size(0)}, {1, matrix.size(1)});
}

void multiply(const Tensor& left, const Tensor& right, const Tensor& out) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_mm_out(out.get(), left.get(), right.get()));
}

// The routing plan's rows, which are checked once so that the loops below can trust them.
struct Plan {
  const int32_t *token, *offsets;
  int64_t experts, most_rows = 0;

  Plan(const Tensor& token_tensor, const Tensor& offsets_tensor, int64_t tokens, int64_t experts)
      : token(checked_data<int32_t>(token_tensor, ScalarType::Int, token_tensor.numel())),
        offsets(checked_data<int32_t>(offsets_tensor, ScalarType::Int, experts + 1)),
        experts(experts) {
    STD_TORCH_CHECK(offsets[0] == 0 && std::is_sorted(offsets, offsets + experts + 1) &&
                        offsets[experts] <= token_tensor.numel(),
                    "moediff: a plan's offsets do not fit its rows");
    STD_TORCH_CHECK(std::all_of(token, token + offsets[experts], [=](int32_t t) { return 0 <= t && t < tokens; }),
                    "moediff: a plan reads a token that does not exist");
    for (int64_t expert = 0; expert < experts; ++expert) most_rows = std::max(most_rows, count(expert));
  }

  int64_t count(int64_t expert) const { return offsets[expert + 1] - offsets[expert]; }

  // The expert's rows of `x` [N, D], copied to the top of `scratch`.
  Tensor gather(const Tensor& x, int64_t expert, const Tensor& scratch) const {
    const int64_t bytes = x.size(1) * x.element_size();
    const char* source = static_cast<const char*>(x.data_ptr());
    char* target = static_cast<char*>(scratch.data_ptr());
    const int32_t* own = token + offsets[expert];
    for_row_ranges(count(expert), x.size(1), [=](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) std::copy_n(source + own[row] * bytes, bytes, target + row * bytes);
    });
    return rows_of(scratch, 0, count(expert));
  }
};

void check(const Tensor& tensor, const Tensor& x, int64_t elements) {
  checked_data<void>(tensor, x.scalar_type(), elements);
}

// sums [C] = Σ gate·values [R, C] over the rows, with a gate of 1 if there is none.
template <typename T>
void sum_rows(const T* values, const float* gate, int64_t rows, int64_t columns, T* sums) {
  for_row_ranges(columns, rows, [=](int64_t begin, int64_t end) {
    std::vector<double> totals(end - begin);
    for (int64_t row = 0; row < rows; ++row) {
      const float weight = gate ? gate[row] : 1.0f;
      for (int64_t i = begin; i < end; ++i) totals[i - begin] += weight * float(values[row * columns + i]);
    }
    for (int64_t i = begin; i < end; ++i) sums[i] = float(totals[i - begin]);
  });
}

// d_gate [R] += dy [R, D] · bias [D].
template <typename T>
void add_bias_term(const T* dy, const T* bias, int64_t rows, int64_t size, float* d_gate) {
  for_row_ranges(rows, size, [=](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      float dot = 0;
#pragma omp simd reduction(+ : dot)
      for (int64_t i = 0; i < size; ++i) dot += float(dy[row * size + i]) * float(bias[i]);
      d_gate[row] += dot;
    }
  });
}

// Fills the pre-activations h [R, H] and the experts' outputs y [R, D], except their spare rows.
void experts_forward(
    Tensor x, Tensor token, Tensor offsets, Tensor up, Bias up_bias, Tensor down, Bias down_bias, Tensor h, Tensor y) {
  const int64_t rows = token.numel(), size = x.size(1), h_width = up.size(1), width = down.size(2);
  const Plan plan(token, offsets, x.size(0), up.size(0));
  check(x, x, x.numel());
  check(up, x, plan.experts * h_width * size);
  check(down, x, plan.experts * size * width);
  if (up_bias) check(*up_bias, x, plan.experts * h_width);
  if (down_bias) check(*down_bias, x, plan.experts * size);
  check(h, x, rows * h_width);
  check(y, x, rows * size);
  const Tensor x_scratch = torch::stable::new_empty(x, {plan.most_rows, size});
  const Tensor hidden_scratch = torch::stable::new_empty(x, {plan.most_rows, width});

  for (int64_t expert = 0; expert < plan.experts; ++expert) {
    const int64_t first = plan.offsets[expert], count = plan.count(expert);
    const Tensor own_h = rows_of(h, first, count), own_y = rows_of(y, first, count);
    const Tensor hidden = rows_of(hidden_scratch, 0, count), own_down = transposed(matrix_of(down, expert));
    multiply(plan.gather(x, expert, x_scratch), transposed(matrix_of(up, expert)), own_h);
    activate(own_h, up_bias ? Bias(rows_of(*up_bias, expert, 1)) : Bias(), hidden);
    if (down_bias) {
      const Tensor bias = rows_of(*down_bias, expert, 1);
      TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_addmm_out(own_y.get(), bias.get(), hidden.get(), own_down.get(), 1, 1));
    } else {
      multiply(hidden, own_down, own_y);
    }
  }
}

// Fills dx [R, D] and d_gate [R], except their spare rows, and those of the weights' gradients that are given.
// An idle expert's products have no terms, and so fill its gradients with zeros.
void experts_backward(Tensor dy, Tensor x, Tensor h, Tensor token, Tensor gate, Tensor offsets, Tensor up, Tensor down,
                      Bias down_bias, Tensor dx, Tensor d_gate, Gradient d_up, Gradient d_up_bias, Gradient d_down,
                      Gradient d_down_bias) {
  const int64_t rows = token.numel(), size = x.size(1), h_width = up.size(1), width = down.size(2);
  const Plan plan(token, offsets, x.size(0), up.size(0));
  for (const Tensor& tokens : {x, dy}) check(tokens, x, x.numel());
  for (const Tensor& stack : {up, d_up.value_or(up)}) check(stack, x, plan.experts * h_width * size);
  for (const Tensor& stack : {down, d_down.value_or(down)}) check(stack, x, plan.experts * size * width);
  check(h, x, rows * h_width);
  check(dx, x, rows * size);
  const float* gate_data = float_data(gate, rows);
  float* d_gate_data = float_data(d_gate, rows);
  const auto scratch = [&](int64_t columns) { return torch::stable::new_empty(x, {plan.most_rows, columns}); };
  const Tensor x_scratch = scratch(size), dy_scratch = scratch(size);
  const Tensor u_scratch = scratch(width), dh_scratch = scratch(h_width);

  for (int64_t expert = 0; expert < plan.experts; ++expert) {
    const int64_t first = plan.offsets[expert], count = plan.count(expert);
    const Tensor own_dy = plan.gather(dy, expert, dy_scratch);
    const Tensor u = rows_of(u_scratch, 0, count), dh = rows_of(dh_scratch, 0, count);
    multiply(own_dy, matrix_of(down, expert), u);
    activate_backward(rows_of(h, first, count), view_of(gate, first, {count}, {1}), u, dh,
                      view_of(d_gate, first, {count}, {1}));
    if (d_down) multiply(transposed(own_dy), u, matrix_of(*d_down, expert));
    if (d_up) multiply(transposed(dh), plan.gather(x, expert, x_scratch), matrix_of(*d_up, expert));
    multiply(dh, matrix_of(up, expert), rows_of(dx, first, count));

    dispatch(x.scalar_type(), [&]<typename T>(T) {
      const auto row_of = [&](const Bias& stack, int64_t columns) {
        return checked_data<T>(stack.value(), x.scalar_type(), plan.experts * columns) + expert * columns;
      };
      const T *dh_data = static_cast<T*>(dh.data_ptr()), *dy_data = static_cast<T*>(own_dy.data_ptr());
      if (d_up_bias) sum_rows(dh_data, nullptr, count, h_width, row_of(d_up_bias, h_width));
      if (d_down_bias) sum_rows(dy_data, gate_data + first, count, size, row_of(d_down_bias, size));
      if (down_bias) add_bias_term(dy_data, row_of(down_bias, size), count, size, d_gate_data + first);
    });
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(moediff_cpu, library) {
  library.def("activate(Tensor(a!) h, Tensor? bias, Tensor(b!) hidden) -> ()");
  library.def("activate_backward(Tensor h, Tensor? gate, Tensor(a!) u, Tensor(b!) dh, Tensor(c!) d_gate) -> ()");
  library.def(
      "experts_forward(Tensor x, Tensor token, Tensor offsets, Tensor up, Tensor? up_bias, Tensor down, "
      "Tensor? down_bias, Tensor(a!) h, Tensor(b!) y) -> ()");
  library.def(
      "experts_backward(Tensor dy, Tensor x, Tensor h, Tensor token, Tensor gate, Tensor offsets, Tensor up, "
      "Tensor down, Tensor? down_bias, Tensor(a!) dx, Tensor(b!) d_gate, Tensor(c!)? d_up, Tensor(d!)? d_up_bias, "
      "Tensor(e!)? d_down, Tensor(f!)? d_down_bias) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(moediff_cpu, CPU, library) {
  library.impl("activate", TORCH_BOX(&activate));
  library.impl("activate_backward", TORCH_BOX(&activate_backward));
  library.impl("experts_forward", TORCH_BOX(&experts_forward));
  library.impl("experts_backward", TORCH_BOX(&experts_backward));
}
