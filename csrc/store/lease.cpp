#include "csrc/store/lease.h"

#include "csrc/device/memory.h"
#include "csrc/device/no_dispatch_guard.h"

namespace lazyshard {

void Lease::copy_out() {
  const std::lock_guard lock(mutex_);
  if (!is_copy_) {
    const NoDispatchGuard hidden;
    const OnSideStream on_side(Side::kSave, data_.device(), written_);
    const at::Tensor copy =
        allocate_elements(data_.numel(), data_.scalar_type(), at::kCPU, /*offloaded=*/false);
    prefault(span_of(copy), /*for_writing=*/true);
    data_ = copy.copy_(data_);
    is_copy_ = true;
  }
}

at::Tensor Lease::take() {
  copy_out();
  const std::lock_guard lock(mutex_);
  return std::exchange(data_, {});
}

}  // namespace lazyshard
