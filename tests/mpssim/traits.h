// What each operator is on Metal: a graph or a kernel, what it touches, and whether the host waits for it.
#pragma once

#include <ATen/core/function_schema.h>

#include <map>
#include <set>
#include <string>

namespace mpssim {

// The last release that compiles the operator once for each shape, or 0. In 2.4 nearly all are graphs.
inline int graph_until(const std::string& name, const std::string& overload) {
  static const std::map<int, std::set<std::string>> graphs = {
      {16, {"mm", "addmm", "baddbmm", "addbmm", "bmm", "convolution", "convolution_backward"}},
      {15,
       {"_softmax_backward_data", "_log_softmax_backward_data", "native_layer_norm_backward", "repeat", "isin",
        "threshold_backward", "native_batch_norm", "_native_batch_norm_legit", "native_batch_norm_backward", "mse_loss",
        "mse_loss_backward", "binary_cross_entropy", "binary_cross_entropy_backward", "max_pool2d_with_indices",
        "max_pool2d_with_indices_backward", "avg_pool2d", "avg_pool2d_backward", "_adaptive_avg_pool2d",
        "_adaptive_avg_pool2d_backward"}},
      {14,
       {"_softmax", "_log_softmax", "nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward",
        "nll_loss2d_backward", "where", "constant_pad_nd", "addcmul", "addcdiv", "var", "std", "prod", "tanh_backward",
        "flip", "logical_and", "logical_or"}},
      {13, {"arange", "index_select", "index_add", "max", "min", "logical_not", "sigmoid_backward", "addmv"}},
      {12, {"sum", "gather", "scatter", "any", "amax", "mean", "argmax", "bernoulli"}},
      {0,
       {"fill", "zero", "index", "_index_put_impl", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not",
        "_fused_adam", "_fused_adamw", "_local_scalar_dense"}}};
  if (name == "pow" && overload.starts_with("Tensor") && !overload.starts_with("Tensor_Scalar")) return 14;
  for (const auto& [release, names] : graphs)
    if (names.count(name)) return release;
  return 4;
}

// How a kernel treats its first tensor.
enum class Access {
  kWhole,
  kOverwrites,  // without reading it
  kPicks,       // reads as much as it returns
  kPlaces,      // writes as much as it is given
};

enum class Product { kNone, kMatrices, kOtherMatrices, kLinear, kConvolution, kConvolutionBackward };

struct Traits {
  std::string name;  // the same for an operator's in-place and out= forms
  size_t hash;
  int graph_until;
  bool is_view, is_free, waits, keeps_input_size, is_binary_kernel, has_fault;
  Access access = Access::kWhole;
  Product product = Product::kNone;

  explicit Traits(const c10::FunctionSchema& schema) : name(schema.name().substr(sizeof "aten::" - 1)) {
    const bool in_place = name.ends_with('_') && !name.ends_with("__");
    if (in_place) name.pop_back();
    const auto among = [this](std::initializer_list<const char*> names) {
      return std::find(names.begin(), names.end(), name) != names.end();
    };
    const c10::AliasInfo* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
    hash = std::hash<std::string>()(name);
    graph_until = mpssim::graph_until(name, schema.overload_name());
    is_view = alias && !alias->isWrite();
    is_free = among({"empty", "empty_strided", "resize", "set", "is_set_to"});
    waits = among({"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "repeat_interleave",
                   "_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"});
    keeps_input_size = among({"nll_loss_backward", "nll_loss2d_backward"});
    is_binary_kernel = among({"add", "sub", "mul", "div", "floor_divide", "remainder", "fmod", "maximum", "minimum",
                              "fmax", "fmin", "copysign", "atan2", "hypot", "logaddexp", "xlogy"});
    has_fault = among({"_fused_adam", "_fused_adamw", "linear", "native_layer_norm_backward",
                       "native_batch_norm_backward", "multinomial", "baddbmm", "addbmm"});

    if (among({"fill", "zero", "uniform", "random", "exponential"}) || (in_place && among({"normal", "bernoulli"})))
      access = Access::kOverwrites;
    if (among({"index", "index_select", "gather", "take", "nll_loss_forward"})) access = Access::kPicks;
    if (in_place && among({"_index_put_impl", "index_add", "index_copy", "scatter", "scatter_add", "put"}))
      access = Access::kPlaces;

    if (among({"mm", "addmm", "bmm", "baddbmm"})) product = Product::kMatrices;
    if (among({"addbmm", "addmv", "dot", "vdot", "_int_mm", "_addmm_activation"})) product = Product::kOtherMatrices;
    if (name == "linear") product = Product::kLinear;
    if (name == "convolution") product = Product::kConvolution;
    if (name == "convolution_backward") product = Product::kConvolutionBackward;
  }
};

}  // namespace mpssim
