#include "csrc/runtime/reduce/row_sum.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/embedding_dense_backward.h>

#include "csrc/compat/sparse.h"
#include "csrc/device/streams.h"

namespace lazyshard {

RowSum RowSum::join(std::vector<RowSum> parts) {
  std::vector<at::Tensor> numbers;
  std::vector<at::Tensor> values;
  for (RowSum& part : parts) {
    part.record_stream();
    numbers.push_back(std::move(part.numbers));
    values.push_back(std::move(part.values));
  }
  if (parts.size() > 1) {
    return {at::cat(numbers), at::cat(values)};
  }
  return parts.empty() ? RowSum() : RowSum{numbers[0], values[0]};
}

RowSum RowSum::widen(c10::ScalarType dtype) const {
  record_stream();
  return {numbers, values.to(c10::promoteTypes(values.scalar_type(), dtype))};
}

RowSum RowSum::coalesce() const {
  const auto [unique, places] = compat::unique_and_places(numbers);
  return {unique, RowSum{places, values}.to_dense(unique.numel())};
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
