// The private ops through which the Python package asks. They change nothing and involve no other
// rank.

#include <torch/library.h>

#include "csrc/runtime/queries.h"
#include "csrc/runtime/setup/sharding.h"
#include "csrc/tensor/geometry.h"
#include "csrc/tensor/remote_device.h"
#include "ops/arguments.h"

namespace lazyshard {

TORCH_LIBRARY_FRAGMENT(lazyshard, m) {
  m.def("_needs_regrouping", &needs_regrouping);
  m.def(
      "_parse_remote_device", +[](const std::string& text) {
        const RemoteDevice parsed = RemoteDevice::parse(text);
        return std::tuple(parsed.str(), parsed.worker_name, parsed.rank, parsed.device);
      });
  m.def(
      "_is_parameter_or_cast", +[](const at::Tensor& tensor) {
        const ShardedStorage* storage = source_of(tensor);
        return storage != nullptr && storage->is_in_unit();
      });
  m.def(
      "_line_up", +[](at::TensorList tensors) {
        return std::ranges::all_of(tensors, [&](const at::Tensor& tensor) {
          return lines_up(tensor, tensors.front()) && !ShardedStorage::of(tensor)->meta().offloaded;
        });
      });
  m.def(
      "_is_private",
      +[](const at::Tensor& tensor) { return sharded_storage(tensor, "a query").is_private(); });
  m.def("_were_reached", &were_reached);
  m.def("_local_place", &local_place);
  m.def(
      "_is_first_rank",
      +[](const at::Tensor& tensor) { return is_first_rank(sharded_storage(tensor, "a query")); });
  m.def(
      "_count_ranks",
      +[](const at::Tensor& tensor) { return count_ranks(sharded_storage(tensor, "a query")); });
  m.def(
      "_fingerprint",
      +[](const at::Tensor& plain) { return static_cast<int64_t>(fingerprint(as_dense(plain))); });
  m.def(
      "_name_of",
      +[](const at::Tensor& tensor) { return sharded_storage(tensor, "a query").meta().name; });
  m.def(
      "_row_of",
      +[](const at::Tensor& tensor) { return row_of(sharded_storage(tensor, "a query")); });
  m.def(
      "_column_of",
      +[](const at::Tensor& tensor) { return column_of(sharded_storage(tensor, "a query")); });
  m.def(
      "_units_of", +[](at::TensorList tensors) {
        const UnitList units = units_of(tensors);
        return std::tuple(units.names, units.transports, units.gathered_bytes);
      });
  m.def(
      "_key_bits",
      +[] { return static_cast<int64_t>(c10::DispatchKeySet(kShardedKey).raw_repr()); });
}

}  // namespace lazyshard
