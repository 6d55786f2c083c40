// On MPS `linear` is an operator of its own, with its own backward. It is not taken apart into `addmm`,
// and so autograd keeps its input even where the weight is frozen.
#pragma once

#include <ATen/ops/linear_native.h>
#include <c10/util/ScopeExit.h>

#include "kernels.h"

namespace mpssim {

class LinearAutograd final : public c10::OperatorKernel {
 public:
  explicit LinearAutograd(c10::SafeKernelFunction torchs_own) : torchs_own_(std::move(torchs_own)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) const {
    const Values arguments = torch::jit::last(*stack, 3);
    const at::Tensor input = arguments[0].toTensor(), weight = arguments[1].toTensor();
    const at::Tensor bias = optional_tensor(arguments[2]);
    const bool transformed = is_transformed(input) || is_transformed(weight) || is_transformed(bias);
    if (!transformed && input.is_floating_point() && weight.dim() == 2 && weight.numel() &&
        (!bias.defined() || bias.dim() == 1))
      return torchs_own_.callBoxed(op, keys, stack);
    torch::jit::drop(*stack, 3);
    stack->emplace_back(at::native::linear(input, weight, bias));
  }

 private:
  const c10::SafeKernelFunction torchs_own_;
};

// A graph of `linear_backward` does not pass the dispatcher, so a kernel that is put on `mm` does not see it.
inline at::Tensor product_in_backward(const at::Tensor& left, const at::Tensor& right) {
  if (!in_graph_of_linear || !left.is_mps() || !right.is_mps()) return left.mm(right);
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::mm", "");
  static const auto* kernel = new Kernel(op);
  torch::jit::Stack stack{left, right};
  (*kernel)(op, {}, &stack);
  return stack[0].toTensor();
}

inline std::tuple<at::Tensor, at::Tensor, at::Tensor> linear_backward(const at::Tensor& input, const at::Tensor& grad,
                                                                      const at::Tensor& weight,
                                                                      std::array<bool, 3> wanted) {
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::Tensor rows = grad.reshape({-1, weight.size(0)});
  in_graph_of_linear = machine().release() <= 13;
  const auto leave = c10::make_scope_exit([] { in_graph_of_linear = false; });
  at::Tensor of_input = wanted[0] ? product_in_backward(rows, weight).view(input.sizes()) : at::Tensor();
  if (wanted[0] && m5_spoils_linear(grad)) {
    const at::Tensor host = Loan().lend(of_input);
    host.copy_(host.roll(1, -1));
  }
  return {of_input, wanted[1] ? product_in_backward(rows.t(), input.reshape({-1, weight.size(1)})) : at::Tensor(),
          wanted[2] ? rows.sum(0) : at::Tensor()};
}

}  // namespace mpssim
