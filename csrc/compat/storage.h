#pragma once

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

}  // namespace lazyshard::compat
