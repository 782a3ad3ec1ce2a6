#include "csrc/runtime/setup/model_spec.h"

#include <ATen/ExpandUtils.h>
#include <c10/util/hash.h>

#include <unordered_map>

namespace lazyshard {

std::vector<size_t> find_ties(const std::vector<NamedTensor>& parameters) {
  using Memory = std::tuple<const void*, int64_t, int64_t, c10::ScalarType>;
  std::unordered_map<Memory, size_t, c10::hash<Memory>> firsts(parameters.size());
  std::vector<size_t> ties;
  for (const NamedTensor& named : parameters) {
    const at::Tensor& tensor = named.tensor;
    size_t first = ties.size();
    if (tensor.is_non_overlapping_and_dense() && !tensor.is_conj() && !tensor.is_neg()) {
      const std::tuple memory{tensor.storage().unsafeGetStorageImpl(), tensor.storage_offset(),
                              tensor.numel(), tensor.scalar_type()};
      first = firsts.try_emplace(memory, first).first->second;
    }
    ties.push_back(first);
  }
  return ties;
}

ChunkLayout layout_of(const NamedTensor& parameter, int ranks) {
  const at::Tensor& tensor = parameter.tensor;
  if (parameter.chunks) {
    return {tensor.sizes(),
            tensor.is_non_overlapping_and_dense()
                ? tensor.strides().vec()
                : at::infer_dense_strides(tensor.sizes(), tensor.strides()),
            *parameter.chunks, ranks};
  }
  const ShardedStorage* storage = ShardedStorage::of(tensor);
  return storage != nullptr ? storage->meta().layout : ChunkLayout(tensor.numel(), ranks);
}

c10::ScalarType gather_dtype_of(const NamedTensor& parameter) {
  const c10::ScalarType own = parameter.tensor.scalar_type();
  return size_of(parameter.param_dtype.value_or(own)) < size_of(own) ? *parameter.param_dtype : own;
}

}  // namespace lazyshard
