// `rms_norm`, which from 2.8 is one kernel where no gradient is wanted and the weight has the input's dtype.
#pragma once

#include <ATen/ops/_fused_rms_norm.h>
#include <ATen/ops/_fused_rms_norm_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/rms_norm_compositeimplicitautograd_dispatch.h>

#include "machine.h"

namespace mpssim {

inline at::Tensor rms_norm(const at::Tensor& input, c10::SymIntArrayRef shape, const std::optional<at::Tensor>& weight,
                           std::optional<double> epsilon) {
  const bool is_fused = input.is_mps() && machine().release() >= 8 && weight && weight->defined() &&
                        input.is_floating_point() && weight->dtype() == input.dtype() && !input.is_nested() &&
                        !(c10::GradMode::is_enabled() && (input.requires_grad() || weight->requires_grad()));
  if (!input.is_mps()) return at::compositeimplicitautograd::rms_norm_symint(input, shape, weight, epsilon);
  if (!is_fused)  // This builds the norm from plain operators.
    return std::get<0>(
        at::compositeimplicitautograd::_fused_rms_norm(input, C10_AS_INTARRAYREF_SLOW(shape), weight, epsilon));
  return std::get<0>(at::_fused_rms_norm(input.contiguous(), C10_AS_INTARRAYREF_SLOW(shape), weight, epsilon));
}

}  // namespace mpssim
