#include "ops/entry.h"

#include <c10/util/env.h>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "csrc/runtime/teams.h"
#include "dispatch/registration.h"

namespace lazyshard {
namespace {

Transport parse_transport(const std::string& argument) {
  const std::string variable = c10::utils::get_env("LAZYSHARD_TRANSPORT").value_or("");
  const bool from_variable = argument == "auto" && !variable.empty();
  const std::string& name = from_variable ? variable : argument;
  if (from_variable && name == "_backend") {
    return Transport::kBackend;
  }
  TORCH_CHECK_VALUE(name == "auto" || name == "c10d" || name == "shm",
                    "lazyshard: ", from_variable ? "LAZYSHARD_TRANSPORT" : "transport",
                    " must be 'auto', 'c10d' or 'shm', not '", name, "'.");
  if (name == "auto") {
    return Transport::kAuto;
  }
  return name == "shm" ? Transport::kShm : Transport::kC10d;
}

// Even if it has just failed. This rank would wait alone for a new one.
std::shared_ptr<Team> team_of_model(const Manifest& manifest, int64_t model) {
  for (const NamedTensor& named : manifest.parameters) {
    const ShardedStorage* storage = ShardedStorage::of(named.tensor);
    if (storage != nullptr && storage->shard().counters->model == model) {
      return Team::of(*storage).shared_from_this();
    }
  }
  return nullptr;
}

}  // namespace

ShardResult shard_named(Manifest manifest, const Groups& groups, const Options& options,
                        std::optional<int64_t> model) {
  TORCH_CHECK_VALUE(options.max_gathered_bytes.value_or(1) > 0,
                    "lazyshard: max_gathered_bytes must be positive, not ",
                    *options.max_gathered_bytes, ".");
  TORCH_CHECK_VALUE(!options.timeout || options.timeout->count() > 0,
                    "lazyshard: timeout must be positive.");
  manifest.transport = parse_transport(options.transport);
  manifest.max_gathered_bytes = options.max_gathered_bytes;
  for (auto* list : {&manifest.parameters, &manifest.replicas, &manifest.buffers}) {
    for (NamedTensor& named : *list) {
      named.name = "'" + named.name + "'";
    }
  }
  register_kernels();
  std::shared_ptr<Team> team = model ? team_of_model(manifest, *model) : nullptr;
  team = team ? team : team_for(groups, manifest.target_device());
  for (Channel* channel : team->mesh().channels()) {
    if (options.timeout) {
      channel->set_timeout(*options.timeout);
    }
  }
  return shard_model(*team, std::move(manifest), model);
}

ShardedStorage& sharded_storage(const at::Tensor& tensor, const char* function) {
  ShardedStorage* storage = ShardedStorage::of(tensor);
  TORCH_CHECK_VALUE(storage != nullptr, "lazyshard: ", function,
                    " takes a sharded tensor. Check with is_sharded first.");
  return *storage;
}

Group group_named(const std::string& name) {
  return name.empty() ? Group() : c10d::resolve_process_group(name);
}

std::vector<NamedTensor> zip_names(const Names& names, at::TensorList tensors) {
  TORCH_CHECK_VALUE(names.size() == tensors.size(), "lazyshard: got ", names.size(), " names for ",
                    tensors.size(), " tensors.");
  std::vector<NamedTensor> named;
  named.reserve(names.size());
  for (size_t index = 0; index < names.size(); ++index) {
    named.push_back({names[index], tensors[index]});
  }
  return named;
}

}  // namespace lazyshard
