#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstddef>
#include <functional>
#include <vector>

namespace sim {

// The bytes that a tensor covers: runs of one length, repeated along strides. It is exact, so two
// streams may work on different columns of a matrix.
class Footprint {
 public:
  Footprint(const void* data, size_t size)
      : begin_(static_cast<std::byte*>(const_cast<void*>(data))), run_(size), extent_(size) {}

  explicit Footprint(const at::TensorBase& tensor)
      : Footprint(tensor.const_data_ptr(), tensor.numel() == 0 ? 0 : tensor.itemsize()) {
    c10::SmallVector<Repeat, 4> dims;
    for (int64_t dim = 0; dim < tensor.dim() && !empty(); ++dim) {
      if (tensor.size(dim) > 1 && tensor.stride(dim) > 0) {
        dims.push_back({tensor.stride(dim) * tensor.itemsize(), size_t(tensor.size(dim))});
      }
    }
    std::sort(dims.begin(), dims.end(), [](Repeat a, Repeat b) { return a.stride < b.stride; });
    for (const Repeat dim : dims) {
      extent_ += dim.stride * (dim.count - 1);
      if (dense() && dim.stride <= run_) {
        run_ = extent_;
      } else {
        repeats_.push_back(dim);
      }
    }
  }

  std::byte* begin() const { return begin_; }
  std::byte* end() const { return begin_ + extent_; }
  size_t extent() const { return extent_; }
  size_t run_length() const { return run_; }
  bool empty() const { return run_ == 0; }
  bool dense() const { return repeats_.empty(); }

  // Where each run starts, in ascending order.
  std::vector<std::byte*> runs() const {
    std::vector<std::byte*> starts{begin_};
    for (const Repeat repeat : repeats_) {
      const size_t inner = starts.size();
      for (size_t index = inner; index < inner * repeat.count; ++index) {
        starts.push_back(starts[index - inner] + repeat.stride);
      }
    }
    std::sort(starts.begin(), starts.end());
    return starts;
  }

  bool overlaps(const Footprint& other) const {
    if (empty() || other.empty() || end() <= other.begin_ || other.end() <= begin_) {
      return false;
    }
    const std::vector<std::byte*> theirs = other.runs();
    return std::ranges::any_of(runs(), [&](std::byte* run) {
      const auto next = std::upper_bound(theirs.begin(), theirs.end(), run - other.run_);
      return next != theirs.end() && *next < run + run_;
    });
  }

  // May miss a containment, and never invents one.
  bool contains(const Footprint& other) const {
    return dense() ? begin_ <= other.begin_ && other.end() <= end() : *this == other;
  }

  bool operator==(const Footprint&) const = default;

 private:
  struct Repeat {
    size_t stride;
    size_t count;
    bool operator==(const Repeat&) const = default;
  };

  std::byte* begin_;
  size_t run_;
  size_t extent_;
  c10::SmallVector<Repeat, 2> repeats_;
};

struct Access {
  Footprint bytes;
  bool writes;

  bool conflicts_with(const Access& other) const {
    return (writes || other.writes) && bytes.overlaps(other.bytes);
  }
};

}  // namespace sim
