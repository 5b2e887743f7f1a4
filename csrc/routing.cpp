// Routing, for CPUs and GPUs from this one source: a stable counting sort, and moving rows by its result.
// Shapes: N tokens, K slots a token, S = N·K, E experts, R rows, D hidden size, C chunks of slots.

#include <climits>
#include <initializer_list>

#include "launch.h"

namespace {

// Each chunk has its own row of `cursors` [C, E + 1], so no two cells ever write to one place.
// Bin E takes the empty slots, which makes `order` a whole permutation.
struct Sort {
  const int64_t* expert;
  int32_t *cursors, *totals, *offsets, *order, *slots;
  int64_t size, chunks, chunk_size, experts;

  ANYWHERE int64_t bin_of(int64_t slot) const { return uint64_t(expert[slot]) < uint64_t(experts) ? expert[slot] : experts; }
  ANYWHERE int64_t end(int64_t chunk) const { return (chunk + 1) * chunk_size < size ? (chunk + 1) * chunk_size : size; }
  ANYWHERE int32_t& cursor(int64_t chunk, int64_t bin) const { return cursors[chunk * (experts + 1) + bin]; }
};

struct Count : Sort {
  ANYWHERE void operator()(int64_t chunk, int64_t) const {
    for (int64_t bin = 0; bin <= experts; ++bin) cursor(chunk, bin) = 0;
    for (int64_t slot = chunk * chunk_size; slot < end(chunk); ++slot) ++cursor(chunk, bin_of(slot));
  }
};

struct ScanChunks : Sort {
  ANYWHERE void operator()(int64_t bin, int64_t) const {
    int32_t before = 0;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const int32_t count = cursor(chunk, bin);
      cursor(chunk, bin) = before;
      before += count;
    }
    totals[bin] = before;
  }
};

struct ScanBins : Sort {
  ANYWHERE void operator()(int64_t bin, int64_t) const {
    int32_t before = 0;
    for (int64_t other = 0; other < bin; ++other) before += totals[other];
    offsets[bin] = before;
  }
};

struct Place : Sort {
  ANYWHERE void operator()(int64_t chunk, int64_t) const {
    for (int64_t slot = chunk * chunk_size; slot < end(chunk); ++slot) {
      const int64_t own = bin_of(slot);
      const int32_t row = offsets[own] + cursor(chunk, own)++;
      order[row] = slot;
      slots[slot] = own < experts ? row : -1;
    }
  }
};

template <typename T, int Lanes>
struct alignas(Lanes > 1 ? 16 : sizeof(T)) Pack {
  T values[Lanes];
};

// An index outside the source reads as zeros: a GPU cannot raise, and must not read out of bounds.
template <typename T, int Lanes>
struct Permute {
  const Pack<T, Lanes>* x;
  const int32_t* token;
  Pack<T, Lanes>* rows;
  int64_t tokens, packs;

  ANYWHERE void operator()(int64_t row, int64_t pack) const {
    const int64_t source = token[row];
    Pack<T, Lanes> values = {};
    if (0 <= source && source < tokens) values = x[source * packs + pack];
    rows[row * packs + pack] = values;
  }
};

template <typename T, int Lanes>
struct Combine {
  const Pack<T, Lanes>*rows, *base;
  const int32_t* slots;
  const float* gate;
  Pack<T, Lanes>* total;
  int64_t num_rows, slots_per_token, packs;

  ANYWHERE static void add(float* sum, float weight, const Pack<T, Lanes> term) {
    for (int lane = 0; lane < Lanes; ++lane) sum[lane] += weight * float(term.values[lane]);
  }

  ANYWHERE void operator()(int64_t token, int64_t pack) const {
    float sum[Lanes] = {};
    if (base) add(sum, 1, base[token * packs + pack]);
    for (int64_t slot = 0; slot < slots_per_token; ++slot) {
      const int64_t row = slots[token * slots_per_token + slot];
      if (0 <= row && row < num_rows) add(sum, gate ? gate[row] : 1, rows[row * packs + pack]);
    }
    Pack<T, Lanes> result;
    for (int lane = 0; lane < Lanes; ++lane) result.values[lane] = T(sum[lane]);
    total[token * packs + pack] = result;
  }
};

int32_t* int_data(const Tensor& tensor, int64_t elements) {
  return checked_data<int32_t>(tensor, ScalarType::Int, elements);
}

bool fits_packs(int64_t width, std::initializer_list<const void*> matrices) {
  const auto is_aligned = [](const void* matrix) { return reinterpret_cast<uintptr_t>(matrix) % 16 == 0; };
  return width % kLanes == 0 && std::all_of(matrices.begin(), matrices.end(), is_aligned);
}

// Sorts the slots of `expert` [N, K] into order [S], offsets [E + 1] and slots [N, K]. `scratch` is [C + 1, E + 1].
void sort_slots(Tensor expert, Tensor scratch, Tensor order, Tensor offsets, Tensor slots, int64_t stream) {
  const int64_t size = expert.numel(), bins = offsets.numel(), chunks = scratch.size(0) - 1;
  STD_TORCH_CHECK(size <= INT32_MAX && chunks > 0 && bins > 0, "moediff: a plan has too many slots, or no scratch");
  int32_t* totals = int_data(scratch, (chunks + 1) * bins);
  const Sort sort{checked_data<int64_t>(expert, ScalarType::Long, size), totals + bins, totals,
                  int_data(offsets, bins), int_data(order, size), int_data(slots, size),
                  size, chunks, (size + chunks - 1) / chunks, bins - 1};
  const Launcher launch(expert, stream);
  launch(chunks, 1, sort.chunk_size, Count{sort});
  launch(bins, 1, chunks, ScanChunks{sort});
  launch(bins, 1, bins, ScanBins{sort});
  launch(chunks, 1, sort.chunk_size, Place{sort});
}

template <typename T, int Lanes>
void permute_packs(const Tensor& x, const Tensor& token, const Tensor& rows, int64_t stream) {
  using Packed = Pack<T, Lanes>;
  const int64_t tokens = x.size(0), width = x.size(1), num_rows = token.numel();
  const Permute<T, Lanes> functor{checked_data<Packed>(x, x.scalar_type(), tokens * width), int_data(token, num_rows),
                                  checked_data<Packed>(rows, x.scalar_type(), num_rows * width), tokens, width / Lanes};
  Launcher(x, stream)(num_rows, functor.packs, Lanes, functor);
}

// rows [R, D] = x [N, D] at token [R].
void gather_rows(Tensor x, Tensor token, Tensor rows, int64_t stream) {
  const bool packed = fits_packs(x.size(1), {x.data_ptr(), rows.data_ptr()});
  dispatch(x.scalar_type(), [&]<typename T>(T) {
    (packed ? permute_packs<T, kLanes> : permute_packs<T, 1>)(x, token, rows, stream);
  });
}

template <typename T, int Lanes>
void combine_packs(const Tensor& rows, const Tensor& slots, const std::optional<Tensor>& gate,
                   const std::optional<Tensor>& base, const Tensor& total, int64_t stream) {
  using Packed = Pack<T, Lanes>;
  const int64_t num_rows = rows.size(0), width = rows.size(1), tokens = slots.size(0);
  const ScalarType dtype = rows.scalar_type();
  const Combine<T, Lanes> functor{
      checked_data<Packed>(rows, dtype, num_rows * width),
      base ? checked_data<Packed>(*base, dtype, tokens * width) : nullptr,
      int_data(slots, tokens * slots.size(1)),
      // The plan's spare rows have gates too, so there may be more gates than rows.
      gate ? float_data(*gate, std::max(num_rows, gate->numel())) : nullptr,
      checked_data<Packed>(total, dtype, tokens * width),
      num_rows, slots.size(1), width / Lanes};
  Launcher(rows, stream)(tokens, functor.packs, Lanes, functor);
}

// total [N, D] = base + the sum over each token's slots [N, K] of gate·rows [R, D]. A slot of -1 is empty.
void sum_slots(
    Tensor rows, Tensor slots, std::optional<Tensor> gate, std::optional<Tensor> base, Tensor total, int64_t stream) {
  const bool packed = fits_packs(rows.size(1), {rows.data_ptr(), total.data_ptr(), base ? base->data_ptr() : nullptr});
  dispatch(rows.scalar_type(), [&]<typename T>(T) {
    (packed ? combine_packs<T, kLanes> : combine_packs<T, 1>)(rows, slots, gate, base, total, stream);
  });
}

}  // namespace

DEFINE_OPERATORS(library) {
  library.def(
      "sort_slots(Tensor expert, Tensor(a!) scratch, Tensor(b!) order, Tensor(c!) offsets, Tensor(d!) slots, "
      "int stream) -> ()");
  library.def("gather_rows(Tensor x, Tensor token, Tensor(a!) rows, int stream) -> ()");
  library.def("sum_slots(Tensor rows, Tensor slots, Tensor? gate, Tensor? base, Tensor(a!) total, int stream) -> ()");
}

IMPLEMENT_OPERATORS(library) {
  library.impl("sort_slots", TORCH_BOX(&sort_slots));
  library.impl("gather_rows", TORCH_BOX(&gather_rows));
  library.impl("sum_slots", TORCH_BOX(&sum_slots));
}
