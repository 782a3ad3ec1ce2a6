#pragma once

#include <ATen/core/Tensor.h>

namespace lazyshard {

// A table's gradient, as the terms that its rows add up from. Unlike a sparse tensor it needs no
// kernels of its own on a device. See Note [Row gradients].
struct RowSum {
  at::Tensor numbers;  // Of rows, in any order and any number of times.
  at::Tensor values;   // A row for each.

  bool defined() const { return numbers.defined(); }
  // Undefined if there are no parts.
  static RowSum join(std::vector<RowSum> parts);
  // To at least `dtype`. Autograd converts each lookup's gradient before it adds them.
  RowSum widen(c10::ScalarType dtype) const;
  // Each number once, in ascending order. It would wait for a device.
  RowSum coalesce() const;
  // For a table of `count` rows. Terms with that number are left out.
  at::Tensor to_dense(int64_t count) const;
  // Call on each stream that is about to use it.
  void record_stream() const;
};

}  // namespace lazyshard
