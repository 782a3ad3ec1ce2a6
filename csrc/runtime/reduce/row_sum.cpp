#include "csrc/runtime/reduce/row_sum.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/embedding_dense_backward.h>

#include "csrc/device/streams.h"

namespace lazyshard {

void RowSum::add(const RowSum& more) {
  record_stream();
  more.record_stream();
  numbers = defined() ? at::cat({numbers, more.numbers}) : more.numbers;
  values = values.defined() ? at::cat({values, more.values}) : more.values;
}

// On a GPU `index_add_` would add in another order each time.
at::Tensor RowSum::to_dense(int64_t count) const {
  record_stream();
  return at::embedding_dense_backward(values, numbers, count + 1, count, false).narrow(0, 0, count);
}

void RowSum::record_stream() const {
  record_current_stream(numbers);
  record_current_stream(values);
}

}  // namespace lazyshard
