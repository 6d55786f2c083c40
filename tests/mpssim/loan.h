// Lends the device's memory to a CPU kernel, and takes the results back.
#pragma once

#include <ATen/core/Tensor.h>

#include "storage.h"

namespace mpssim {

inline void refuse_float64(c10::ScalarType dtype) {
  TORCH_CHECK_TYPE(dtype != at::kDouble && dtype != at::kComplexDouble,
                   "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't "
                   "support float64. Please use float32 instead.");
}

inline void copy_layout(const at::Tensor& to, const at::Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

inline at::Tensor view_of(c10::Storage storage, c10::DispatchKey key, const at::Tensor& like) {
  at::Tensor view =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  copy_layout(view, like);
  view._set_conj(like.is_conj());
  view._set_neg(like.is_neg());
  return view;
}

class Loan {
 public:
  c10::Storage lend(const c10::Storage& device) {
    c10::Storage host = host_memory_of(device);
    owners_.emplace(host.unsafeGetStorageImpl(), device);
    return host;
  }

  at::Tensor lend(const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_mps()) return tensor;
    return lent_.emplace_back(view_of(lend(tensor.storage()), c10::DispatchKey::CPU, tensor), tensor).first;
  }

  at::Tensor take_back(const at::Tensor& host) {
    if (!host.defined()) return host;
    refuse_float64(host.scalar_type());
    c10::Storage storage = device_storage(host.storage());
    for (auto& [alias, original] : lent_) {
      if (!alias.is_same(host)) continue;
      if (!original.storage().is_alias_of(storage))
        original.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
      if (original.sizes() != host.sizes() || original.strides() != host.strides() ||
          original.storage_offset() != host.storage_offset())
        copy_layout(original, host);
      return original;
    }
    return view_of(std::move(storage), c10::DispatchKey::MPS, host);
  }

 private:
  c10::Storage device_storage(const c10::Storage& host) {
    auto [owner, fresh] = owners_.try_emplace(host.unsafeGetStorageImpl());
    c10::Storage& device = owner->second;
    if (fresh) {
      device = c10::Storage(c10::Storage::use_byte_size_t(), int64_t(host.nbytes()), charged(host), &allocator, true);
    } else if (device.data() != host.data()) {  // the kernel resized it
      device.set_data_ptr_noswap(charged(host));
      device.set_nbytes(host.nbytes());
    }
    return device;
  }

  std::vector<std::pair<at::Tensor, at::Tensor>> lent_;
  std::map<c10::StorageImpl*, c10::Storage> owners_;
};

}  // namespace mpssim
