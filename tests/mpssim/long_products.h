// What Metal does with a matrix product that has a size of about 32,768 or more.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/empty.h>

#include "machine.h"
#include "traits.h"

namespace mpssim {

constexpr int64_t kLargestSize = 32768;

enum class Route {
  kUsual,
  kOverReads,    // M1 and M2: the graph adds whatever lies past its operands
  kTiledKernel,  // what torch runs there from 2.14: right, and slow
  kNaiveKernel,  // 2.3 and 2.4: slow, and sums in the operands' own type
};

// To 2.13 `linear_backward` has graphs of its own, for which the device's `mm` stands in.
inline thread_local bool in_graph_of_linear = false;

// The sizes that M1 and M2 get wrong.
inline bool is_long(int64_t rows, int64_t terms, int64_t columns) {
  return terms >= kLargestSize - 1 && rows >= 16 && columns >= 16;
}

inline Route route_on_chip(int64_t rows, int64_t terms, int64_t columns, bool batched) {
  if (machine().chip != 1 || !is_long(rows, terms, columns)) return Route::kUsual;
  return machine().release() >= 14 && !batched && terms > kLargestSize ? Route::kTiledKernel : Route::kOverReads;
}

inline bool takes_naive_kernel(const Traits& op, const at::Tensor& left, const at::Tensor& right) {
  if (machine().release() > 4 || op.name != "mm" || in_graph_of_linear) return false;
  for (at::IntArrayRef numbers : {left.sizes(), left.strides(), right.sizes(), right.strides()})
    if (*std::max_element(numbers.begin(), numbers.end()) > kLargestSize) return true;
  return false;
}

// The reported errors are 10 to 30% of the result's scale. A Mac shows none while the memory there is still zero.
inline void add_garbage(const at::Tensor& product) { product.add_(product.roll(1, -1), 0.2); }

// One term at a time, rounding each product and each sum.
inline at::Tensor multiply_in_own_type(const at::Tensor& left, const at::Tensor& right) {
  const at::Tensor columns = left.t().contiguous(), term = at::empty({left.size(0), right.size(1)}, left.options());
  const at::Tensor sum = term.new_zeros(term.sizes());
  for (int64_t k = 0; k < right.size(0); ++k) sum.add_(term.copy_(right[k]).mul_(columns[k].unsqueeze(1)));
  return sum;
}

}  // namespace mpssim
