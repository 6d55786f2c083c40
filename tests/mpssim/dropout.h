// `dropout`, by the operators that each release runs on MPS.
#pragma once

#include <ATen/ops/dropout_native.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/native_dropout.h>

#include "machine.h"

namespace mpssim {

inline at::Tensor dropout(const at::Tensor& input, double p, bool train) {
  if (!input.is_mps() || input.is_nested() || !train || !(0 < p && p < 1) || input.sym_numel() == 0)
    return at::native::dropout(input, p, train);
  if (machine().release() >= 15) return std::get<0>(at::native_dropout(input, p, train));
  return input.mul(at::empty_like(input).bernoulli_(1 - p).div_(1 - p));
}

}  // namespace mpssim
