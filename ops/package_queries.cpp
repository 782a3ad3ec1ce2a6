// The private ops through which the Python package asks. They change nothing and meet no other
// rank.

#include <torch/library.h>

#include "csrc/tensor/fingerprint.h"
#include "csrc/tensor/geometry.h"
#include "csrc/tensor/remote_device.h"
#include "ops/entry.h"

namespace lazyshard {
namespace {

// Which elements this rank has: the dimension of the split or -1, and where its chunk or run
// starts. Empty if that cannot be said in the terms of `tensor`, which is some other view.
std::vector<int64_t> local_place(const at::Tensor& tensor) {
  if (!is_whole_view(tensor)) {
    return {};
  }
  const ShardedStorage& storage = *ShardedStorage::of(tensor);
  const ChunkLayout& layout = storage.shard().layout;
  const int64_t begin = layout.begin(Team::of(storage).rank());
  const ChunkLayout::Split* split = layout.split();
  if (split == nullptr) {
    return {-1, begin};
  }
  if (tensor.sizes() != split->sizes || tensor.strides() != split->strides) {
    return {};
  }
  return {split->spec.dim, begin / (split->outer * split->inner)};
}

bool has_failed(const at::Tensor& tensor) {
  const ShardedStorage* storage = ShardedStorage::of(tensor);
  return storage != nullptr && Team::of(*storage).channel().failed();
}

// The job's numbers for the ranks of the row that splits `tensor`.
std::vector<int64_t> row_of(const at::Tensor& tensor) {
  const Channel& channel = Team::of(sharded_storage(tensor, "a query")).channel();
  std::vector<int64_t> ranks;
  ranks.reserve(channel.size());
  for (int rank = 0; rank < channel.size(); ++rank) {
    ranks.push_back(channel.job_rank(rank));
  }
  return ranks;
}

// The name, transport and gathered bytes of each unit that holds one of `tensors`.
std::tuple<Names, Names, std::vector<int64_t>> units_of(at::TensorList tensors) {
  std::tuple<Names, Names, std::vector<int64_t>> units;
  std::unordered_set<const Unit*> seen{nullptr};
  for (const at::Tensor& tensor : tensors) {
    const ShardedStorage* storage = source_of(tensor);
    if (const Unit* unit = storage != nullptr ? storage->shard().unit : nullptr;
        seen.insert(unit).second) {
      std::get<0>(units).push_back(unit->name);
      std::get<1>(units).emplace_back(unit->counters->transport);
      std::get<2>(units).push_back(unit->parcel.bytes);
    }
  }
  return units;
}

std::tuple<std::string, std::optional<std::string>, std::optional<int64_t>,
           std::optional<c10::Device>>
parse_remote_device(const std::string& text) {
  const RemoteDevice parsed = RemoteDevice::parse(text);
  return {parsed.str(), parsed.worker_name, parsed.rank, parsed.device};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lazyshard, m) {
  m.def("_are_seated", [](at::TensorList parameters) {
    // Nothing more can be done for the model of a job that has failed.
    return std::ranges::all_of(parameters, is_seated) ||
           std::ranges::any_of(parameters, has_failed);
  });
  m.def("_parse_remote_device", &parse_remote_device);
  m.def("_is_parameter_or_cast", [](const at::Tensor& tensor) {
    const ShardedStorage* storage = source_of(tensor);
    return storage != nullptr && storage->shard().unit != nullptr;
  });
  m.def("_line_up", [](at::TensorList tensors) {
    return std::ranges::all_of(tensors, [&](const at::Tensor& tensor) {
      return lines_up(tensor, tensors.front()) && !ShardedStorage::of(tensor)->shard().offloaded;
    });
  });
  m.def("_local_place", &local_place);
  m.def("_is_first_rank", [](const at::Tensor& tensor) {
    return Team::of(sharded_storage(tensor, "a query")).mesh().is_first();
  });
  m.def("_count_ranks", [](const at::Tensor& tensor) -> int64_t {
    return Team::of(sharded_storage(tensor, "a query")).mesh().size();
  });
  m.def("_fingerprint",
        [](const at::Tensor& plain) { return static_cast<int64_t>(fingerprint(as_dense(plain))); });
  m.def("_name_of",
        [](const at::Tensor& tensor) { return sharded_storage(tensor, "a query").shard().name; });
  m.def("_row_of", &row_of);
  m.def("_units_of", &units_of);
  m.def("_key_bits",
        [] { return static_cast<int64_t>(c10::DispatchKeySet(kShardedKey).raw_repr()); });
}

}  // namespace lazyshard
