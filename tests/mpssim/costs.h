// The work that one call asks of the GPU.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/util/hash.h>

#include "long_products.h"

namespace mpssim {

using Values = c10::ArrayRef<c10::IValue>;

// An expanded dimension is read once.
inline size_t bytes_of(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.numel() == 0) return 0;
  size_t bytes = tensor.itemsize();
  for (int64_t d = 0; d < tensor.dim(); ++d) bytes *= tensor.strides()[d] ? tensor.sizes()[d] : 1;
  return bytes;
}

inline size_t with_shape_of(size_t signature, const at::Tensor& tensor) {
  for (int64_t size : tensor.sizes()) signature = c10::hash_combine(signature * 0x100000001b3, size);
  return c10::hash_combine(signature, size_t(tensor.scalar_type()) << 32);
}

inline Precision precision_of(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kHalf ? kFloat16 : tensor.scalar_type() == at::kBFloat16 ? kBfloat16 : kFloat32;
}

// Whether a product's arguments start with a tensor to add, as in addmm.
inline bool has_addend(const Traits& op) { return op.name.find("add") != std::string::npos; }

inline Route count_matrices(const Traits& op, Values arguments, Launch& launch) {
  const at::Tensor &left = arguments[has_addend(op)].toTensor(), &right = arguments[has_addend(op) + 1].toTensor();
  if (left.dim() == 0 || right.dim() == 0) return Route::kUsual;  // the kernel refuses them
  const int64_t rows = left.dim() > 1 ? left.size(-2) : 1, columns = right.dim() > 1 ? right.size(-1) : 1;
  launch.flops = 2 * left.numel() * columns;
  if (op.name != "bmm" && (rows == 1 || columns == 1)) launch.graph_until = std::min(launch.graph_until, 13);
  if (!left.is_floating_point() && !left.is_complex()) launch.graph_until = 0;
  if (op.product != Product::kMatrices || !left.is_floating_point()) return Route::kUsual;
  launch.is_long_product = is_long(rows, left.size(-1), columns);
  if (takes_naive_kernel(op, left, right)) return Route::kNaiveKernel;
  return route_on_chip(rows, left.size(-1), columns, /*batched=*/left.dim() > 2);
}

inline Route count_linear(Values arguments, Launch& launch) {
  const at::Tensor &input = arguments[0].toTensor(), &weight = arguments[1].toTensor();
  launch.flops = 2 * input.numel() * (weight.dim() == 2 ? weight.size(0) : 1);
  if (!input.is_contiguous() || !weight.is_contiguous()) launch.graph_until = 16;
  if (weight.dim() != 2 || !weight.numel()) return Route::kUsual;
  const int64_t terms = weight.size(1), rows = input.numel() / terms;
  launch.is_long_product = is_long(rows, terms, weight.size(0));
  return route_on_chip(rows, terms, weight.size(0), /*batched=*/false);
}

// Each weight meets each position of the output, or of the input if transposed.
inline size_t convolution_flops(const at::Tensor& positions, const at::Tensor& weight) {
  return weight.numel() ? 2 * positions.numel() * (weight.numel() / weight.size(0)) : 0;
}

// Adds up a call's cost as its tensors go by: first the arguments, then the results.
class Meter {
 public:
  Meter(const Traits& op, Values arguments) : op_(op) {
    launch_.name = op.name;
    launch_.graph_until = op.graph_until;
    launch_.signature = op.hash;
    if (op.keeps_input_size) launch_.graph_bytes = arguments[1].toTensor().nbytes();
    if (op.product != Product::kNone) launch_.precision = precision_of(arguments[1].toTensor());
    switch (op.product) {
      case Product::kNone: break;
      case Product::kMatrices:
      case Product::kOtherMatrices: route_ = count_matrices(op, arguments, launch_); break;
      case Product::kLinear: route_ = count_linear(arguments, launch_); break;
      case Product::kConvolution:
        if (arguments[6].toBool()) launch_.flops = convolution_flops(arguments[0].toTensor(), arguments[1].toTensor());
        else weight_ = arguments[1].toTensor();
        break;
      case Product::kConvolutionBackward: {
        const auto wanted = arguments[10].toBoolList();
        launch_.flops = (wanted.get(0) + wanted.get(1)) *
                        convolution_flops(arguments[arguments[7].toBool()].toTensor(), arguments[2].toTensor());
      }
    }
    launch_.on_slow_kernel = route_ == Route::kTiledKernel || route_ == Route::kNaiveKernel;
    if (launch_.on_slow_kernel) launch_.graph_until = 0;
  }

  Route route() const { return route_; }

  void read(const at::Tensor& tensor) {
    if (is_copied_first(tensor)) {
      copies_.push_back(tensor.new_empty(tensor.sizes()));
      machine().record({.name = "copy", .bytes = bytes_of(tensor) + tensor.nbytes()});
    }
    launch_.signature = with_shape_of(launch_.signature, tensor);
    if (!first_) first_ = bytes_of(tensor);
    else others_ += bytes_of(tensor);
  }

  void wrote(const at::Tensor& tensor) {
    if (!tensor.defined()) return;
    launch_.signature = with_shape_of(launch_.signature, tensor);
    written_ += bytes_of(tensor);
    if (weight_.defined()) launch_.flops = convolution_flops(tensor, weight_);
  }

  void record() {
    const size_t first = first_.value_or(0);
    const bool rewrites_all = op_.name == "scatter" && is_graph();  // a graph cannot write in place
    switch (rewrites_all ? Access::kWhole : op_.access) {
      case Access::kWhole: launch_.bytes = first + others_ + written_; break;
      case Access::kOverwrites: launch_.bytes = others_ + written_; break;
      case Access::kPicks: launch_.bytes = others_ + 2 * written_; break;
      case Access::kPlaces: launch_.bytes = others_ + std::min(others_, written_); break;
    }
    launch_.bytes -= launch_.graph_bytes ? std::min(launch_.bytes, launch_.graph_bytes) : 0;  // only its shape is used
    if (launch_.bytes) machine().record(launch_);
  }

 private:
  bool is_graph() const { return launch_.graph_until >= machine().release(); }

  // To 2.4 a graph takes only whole, contiguous buffers.
  bool is_copied_first(const at::Tensor& tensor) const {
    return machine().release() <= 4 && is_graph() && !op_.is_free && !in_graph_of_linear && tensor.is_mps() &&
           tensor.numel() && (!tensor.is_contiguous() || tensor.storage_offset());
  }

  const Traits& op_;
  Launch launch_;
  Route route_ = Route::kUsual;
  std::vector<at::Tensor> copies_;
  std::optional<size_t> first_;
  size_t others_ = 0, written_ = 0;
  at::Tensor weight_;  // of a convolution whose cost depends on its output
};

}  // namespace mpssim
