#include "csrc/device/memory.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mul.h>
#include <c10/util/env.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "csrc/device/no_dispatch_guard.h"

namespace lazyshard {

std::vector<int64_t> packed_offsets(const std::vector<int64_t>& sizes) {
  std::vector<int64_t> offsets{0};
  for (const int64_t size : sizes) {
    offsets.push_back(offsets.back() + round_up(size, kPackAlignment));
  }
  return offsets;
}

Span span_of(const at::Tensor& tensor) {
  const auto* data = static_cast<const std::byte*>(tensor.const_data_ptr());
  return {const_cast<std::byte*>(data), static_cast<int64_t>(tensor.nbytes())};
}

at::Tensor allocate_bytes(int64_t size, c10::Device device) {
  return at::empty({size}, at::TensorOptions(device).dtype(at::kByte));
}

at::Tensor allocate_pinned(int64_t size) {
  return at::empty({size}, at::TensorOptions(at::kByte).pinned_memory(true));
}

at::Tensor allocate_elements(int64_t count, c10::ScalarType dtype, c10::Device device,
                             bool offloaded) {
  const at::TensorOptions options(dtype);
  return at::empty({count}, offloaded ? options.pinned_memory(true) : options.device(device));
}

at::Tensor allocate_zeros(int64_t count, c10::ScalarType dtype) {
  const auto size = static_cast<size_t>(std::max<int64_t>(count * size_of(dtype), 1));
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  TORCH_CHECK_WITH(OutOfMemoryError, data != MAP_FAILED, "lazyshard: can't allocate memory: ", size,
                   " bytes on the host.");
  madvise(data, size, MADV_HUGEPAGE);  // Small pages take longer to fault in than to use.
  return at::for_blob(data, {count})
      .deleter([size](void* pages) { munmap(pages, size); })
      .options(at::TensorOptions(dtype))
      .make_tensor();
}

at::Tensor allocate_lasting(int64_t size, c10::Device device) {
  constexpr int64_t kHugePage = int64_t{2} << 20U;
  return device.is_cpu() && size >= kHugePage ? allocate_zeros(size, at::kByte)
                                              : allocate_bytes(size, device);
}

void prefault([[maybe_unused]] Span memory, [[maybe_unused]] bool for_writing) {
#ifdef MADV_POPULATE_WRITE  // Only a hint: older kernels refuse it.
  const auto before = reinterpret_cast<uintptr_t>(memory.data) % getpagesize();
  madvise(memory.data - before, memory.size + before,
          for_writing ? MADV_POPULATE_WRITE : MADV_POPULATE_READ);
#endif
}

bool poisons_buffers() {
  static const bool poisons = c10::utils::has_env("LAZYSHARD_POISON");
  return poisons;
}

void poison(const at::Tensor& buffer) {
  const NoDispatchGuard hidden;
  buffer.view(at::kByte).fill_(UINT8_MAX);
}

at::Tensor alias(Span span, c10::ScalarType dtype, const at::Tensor& owner) {
  const int64_t count = span.size / size_of(dtype);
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

void scale_into(at::Tensor to, const at::Tensor& from, double factor) {
  const at::Tensor number = at::native::wrapped_scalar_tensor(factor);
  // A product is rounded to its operand's dtype, so a narrower one is widened first.
  at::mul_out(to, from.element_size() < to.element_size() ? to.copy_(from) : from, number);
}

at::Tensor BufferPool::take(int64_t size) {
  const std::lock_guard lock(mutex_);
  at::Tensor* best_fit = nullptr;
  at::Tensor* too_small = nullptr;
  for (at::Tensor& buffer : buffers_) {
    if (buffer.use_count() > 1) {
      continue;
    }
    if (!buffer.defined() || buffer.numel() < size) {
      too_small = &buffer;
    } else if (best_fit == nullptr || buffer.numel() < best_fit->numel()) {
      best_fit = &buffer;
    }
  }
  if (best_fit != nullptr) {
    // use_count() is a relaxed load. Dropping a handle acquires, which orders this thread's use of
    // the bytes after that of the threads that held them before.
    at::Tensor(*best_fit).reset();
    return *best_fit;
  }
  at::Tensor& slot = too_small != nullptr ? *too_small : buffers_.emplace_back();
  slot.reset();
  return slot = allocate_(size);
}

}  // namespace lazyshard
