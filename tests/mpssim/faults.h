// What Metal's kernels get wrong, in the releases that have each fault. See docs/development/metal-faults.md.
// Every tensor here is on the host. Attention's fault is in attention.h, and long products are in long_products.h.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/stack.h>
#include <ATen/ops/rand.h>

#include "half_precision.h"

namespace mpssim {

// A Mac errs at some shapes only, and differently at each call.
inline bool m5_spoils_linear(const at::Tensor& batch) {
  return machine().chip == 5 && machine().release() <= 12 && is_half(batch) && batch.dim() > 2;
}

// torch asks for a kernel by the types of the result and the inputs, and takes one that casts only if the inputs differ.
inline void refuse_a_result_of_another_type(const Traits& op, const c10::FunctionSchema& schema, Values arguments) {
  if (!op.is_binary_kernel || machine().release() < 12 || !schema.arguments().back().is_out()) return;
  if (!arguments[0].isTensor() || !arguments[1].isTensor()) return;
  const auto type_of = [](const c10::IValue& value) {  // a Python float arrives as a double, and is narrowed
    const at::ScalarType type = value.toTensor().scalar_type();
    return type == at::kDouble ? at::kFloat : type;
  };
  const at::ScalarType input = type_of(arguments[0]), output = type_of(arguments.back());
  TORCH_CHECK(input != type_of(arguments[1]) || input == output || !c10::isFloatingType(input) ||
                  !c10::isFloatingType(output) || !arguments[0].toTensor().numel() || !arguments[1].toTensor().numel(),
              "Failed to create function state object for: ", op.name, " of ", input, " into ", output);
}

// Made just before a call runs on the CPU. `spoil` then changes its results as Metal would.
class Fault {
 public:
  Fault(const Traits& op, torch::jit::Stack& stack, size_t n_arguments) {
    const int release = machine().release();
    if (release > 13 || !op.has_fault) return;
    const auto argument = [&](size_t place) -> c10::IValue& { return torch::jit::peek(stack, place, n_arguments); };
    if (op.name.starts_with("_fused_adam")) {
      if (release > 12) return;
      // The last two arguments are the scaler's scale and whether it found an overflow.
      argument(n_arguments - 2) = argument(n_arguments - 1) = c10::IValue();
    } else if (op.name == "linear") {
      if (m5_spoils_linear(argument(0).toTensor()) && !optional_tensor(argument(2)).defined()) garbled_ = {0};
    } else if (op.name == "native_layer_norm_backward") {
      if (release <= 12 && !argument(7).toBoolList().get(0)) garbled_ = {1, 2};
    } else if (op.name == "native_batch_norm_backward") {
      const at::Tensor& input = argument(1).toTensor();
      if (!input.is_contiguous() && input.is_contiguous(at::MemoryFormat::ChannelsLast)) garbled_ = {0, 1};
    } else if (op.name == "multinomial") {
      if (release != 13 || (argument(2).toBool() && argument(1).toInt() > 1)) return;
      weights_ = argument(0).toTensor();
      generator_ = argument(3).toGenerator();
    } else if (argument(3).toScalar().equal(0)) {  // baddbmm and addbmm multiply their addend by a beta of 0
      addend_times_zero_ = argument(0).toTensor().mul(0);
    }
  }

  void spoil(Values results) const {
    for (size_t place : garbled_)
      if (const at::Tensor result = optional_tensor(results[place]); result.defined())
        result.copy_(result.roll(1, -1));
    if (addend_times_zero_.defined()) results[0].toTensor().add_(addend_times_zero_);
    if (weights_.defined()) pick_weights_of_zero(results[0].toTensor());
  }

 private:
  // Each weight is divided by a random number, which is 0 at this rate. Then 0 / 0 counts as the largest.
  static constexpr double kZeroRate = 3.3e-8;

  void pick_weights_of_zero(const at::Tensor& chosen) const {
    const at::Tensor risk = weights_.eq(0).sum(-1).mul(kZeroRate), first = chosen.select(-1, 0);
    first.copy_(first.where(at::rand(risk.sizes(), generator_).ge(risk), weights_.argmin(-1)));
  }

  std::vector<size_t> garbled_;  // places among the results
  at::Tensor addend_times_zero_, weights_;
  std::optional<at::Generator> generator_;
};

}  // namespace mpssim
