#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/core/StorageImpl.h>
#include <torch/headeronly/version.h>

namespace lazyshard::compat {

// Undoes release_data_and_set_meta_custom_data_ptr_error_msg_(). Set the data pointer afterwards,
// which brings the storage's other flags up to date.
inline void allow_data_ptr_access(c10::StorageImpl& storage);

// 2.12 too, since its prereleases may predate the method.
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR <= 12

// The flag is private, but an explicit instantiation may name a private member.
bool& data_ptr_lock(c10::StorageImpl& storage);
template <bool c10::StorageImpl::*kFlag>
struct DataPtrLock {
  friend bool& data_ptr_lock(c10::StorageImpl& storage) { return storage.*kFlag; }
};
template struct DataPtrLock<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

inline void allow_data_ptr_access(c10::StorageImpl& storage) { data_ptr_lock(storage) = false; }

#else

inline void allow_data_ptr_access(c10::StorageImpl& storage) {
  storage.clear_data_ptr_access_error_msg_();
}

#endif

// Drops the data, and makes each access to its pointer throw `message`.
inline void lock_data_ptr(c10::StorageImpl& storage, std::string message) {
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(std::move(message));
}

// Undoes that, and gives the message back. `extra` is the storage's own.
inline std::string unlock_data_ptr(c10::StorageImpl& storage, c10::StorageExtraMeta& extra) {
  std::string message = std::move(extra.custom_data_ptr_error_msg_).value_or("");
  allow_data_ptr_access(storage);
  return message;
}

// True for a tensor that stands for zeros and has no memory.
inline bool is_zero_tensor(const at::TensorBase& tensor) { return tensor._is_zerotensor(); }

// Gives `tensor` the lazy conjugation and negation of `source`.
inline void copy_lazy_signs(const at::TensorBase& tensor, const at::TensorBase& source) {
  tensor._set_conj(source.is_conj());
  tensor._set_neg(source.is_neg());
}

}  // namespace lazyshard::compat
