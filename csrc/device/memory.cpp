#include "csrc/device/memory.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <cstring>

namespace lazyshard {

Span span_of(const at::Tensor& tensor) {
  const auto* data = static_cast<const std::byte*>(tensor.const_data_ptr());
  return {const_cast<std::byte*>(data), static_cast<int64_t>(tensor.nbytes())};
}

at::Tensor allocate_bytes(int64_t size, c10::Device device) {
  return at::empty({size}, at::TensorOptions(device).dtype(at::kByte));
}

at::Tensor alias(Span span, c10::ScalarType dtype, const at::Tensor& owner) {
  const int64_t count = span.size / static_cast<int64_t>(c10::elementSize(dtype));
  return at::for_blob(span.data, {count})
      .deleter([owner](void*) {})
      .options(owner.options().dtype(dtype))
      .target_device(owner.device())
      .make_tensor();
}

void copy_bytes(std::byte* to, Span from, c10::Device device) {
  if (from.size == 0) {
    return;
  }
  if (device.is_cpu()) {
    std::memcpy(to, from.data, from.size);
    return;
  }
  const auto bytes_at = [&](std::byte* data) {
    return at::for_blob(data, {from.size})
        .options(at::TensorOptions(device).dtype(at::kByte))
        .target_device(device)
        .make_tensor();
  };
  bytes_at(to).copy_(bytes_at(from.data));
}

at::Tensor BufferPool::take(int64_t size) {
  const std::lock_guard lock(mutex_);
  at::Tensor* best_fit = nullptr;
  at::Tensor* too_small = nullptr;
  for (at::Tensor& buffer : buffers_) {
    if (buffer.use_count() > 1) {
      continue;
    }
    if (buffer.numel() < size) {
      too_small = &buffer;
    } else if (best_fit == nullptr || buffer.numel() < best_fit->numel()) {
      best_fit = &buffer;
    }
  }
  if (best_fit != nullptr) {
    return *best_fit;
  }
  at::Tensor& slot = too_small != nullptr ? *too_small : buffers_.emplace_back();
  return slot = allocate_bytes(size, at::kCPU);
}

}  // namespace lazyshard
