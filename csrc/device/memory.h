#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
#include <mutex>
#include <vector>

namespace lazyshard {

// A range of memory that someone else owns.
struct Span {
  std::byte* data = nullptr;
  int64_t size = 0;
};

constexpr int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

// How gathered tensors are aligned. Kernels are chosen by it (cuBLASLt's up to 256 bytes), and with
// less they could round otherwise than they do for a tensor from the allocator.
inline int64_t alignment_on(c10::Device device) { return device.is_cpu() ? 64 : 256; }

constexpr int64_t kPackAlignment = 16;
// Offsets that lay parts of these sizes end to end. One more entry at the end is the total.
std::vector<int64_t> packed_offsets(const std::vector<int64_t>& sizes);

// The memory of a dense tensor. It does not count as a mutable access.
Span span_of(const at::Tensor& tensor);

inline int64_t size_of(c10::ScalarType dtype) {
  return static_cast<int64_t>(c10::elementSize(dtype));
}

at::Tensor allocate_bytes(int64_t size, c10::Device device);
// Host memory that the accelerator can copy to and from while the host goes on.
at::Tensor allocate_pinned(int64_t size);
// A flat tensor for `device`: there, or pinned on the host if it is `offloaded`.
at::Tensor allocate_elements(int64_t count, c10::ScalarType dtype, c10::Device device,
                             bool offloaded);
// On the host. Fresh pages are zero already, so this writes none of them.
at::Tensor allocate_zeros(int64_t count, c10::ScalarType dtype);
// For memory that is kept and sent again and again. The host's is in huge pages where it can be,
// which the kernel pins and copies faster.
at::Tensor allocate_lasting(int64_t size, c10::Device device);
// Before all of some host memory is used. One call maps its pages faster than a fault for each.
void prefault(Span memory, bool for_writing);

// With LAZYSHARD_POISON set, as in the tests, fills a buffer that is being given up with NaNs, so
// that a stale read cannot go unnoticed.
bool poisons_buffers();
void poison(const at::Tensor& buffer);

// A flat tensor over `span`, with a storage of its own that keeps `owner` alive.
at::Tensor alias(Span span, c10::ScalarType dtype, const at::Tensor& owner);

// Copies `from` to the start of `to`, on the current stream of `device`.
void copy_bytes(std::byte* to, Span from, c10::Device device);

// to = from * factor, with no temporary, whatever the two dtypes.
void scale_into(at::Tensor to, const at::Tensor& from, double factor);

// Scratch memory, by default the host's. A buffer is free again once every handle to it is gone.
class BufferPool {
 public:
  using Allocate = std::function<at::Tensor(int64_t size)>;

  explicit BufferPool(Allocate allocate) : allocate_(std::move(allocate)) {}
  explicit BufferPool(c10::Device device = at::kCPU)
      : BufferPool([device](int64_t size) { return allocate_lasting(size, device); }) {}

  at::Tensor take(int64_t size);

 private:
  Allocate allocate_;
  std::mutex mutex_;
  std::vector<at::Tensor> buffers_;
};

}  // namespace lazyshard
