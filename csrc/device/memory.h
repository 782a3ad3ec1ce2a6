#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <mutex>
#include <vector>

namespace lazyshard {

// A range of memory that someone else owns.
struct Span {
  std::byte* data = nullptr;
  int64_t size = 0;
};

constexpr int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

// The memory of a dense tensor. It does not count as a mutable access.
Span span_of(const at::Tensor& tensor);

at::Tensor allocate_bytes(int64_t size, c10::Device device);

// A flat tensor over `span`, with a storage of its own that keeps `owner` alive.
at::Tensor alias(Span span, c10::ScalarType dtype, const at::Tensor& owner);

// Copies `from` to the start of `to`, on the current stream of `device`.
void copy_bytes(std::byte* to, Span from, c10::Device device);

// Host scratch memory. A buffer is free again once every handle to it is gone.
class BufferPool {
 public:
  at::Tensor take(int64_t size);

 private:
  std::mutex mutex_;
  std::vector<at::Tensor> buffers_;
};

}  // namespace lazyshard
