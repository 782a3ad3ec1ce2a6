#include "csrc/runtime/setup/options.h"

#include <ATen/ops/empty.h>
#include <fnmatch.h>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/tensor/remote_device.h"
#include "csrc/transport/factory.h"

namespace lazyshard {
namespace {

// FSDP's names count too, in any letter case.
std::string parse_strategy(const std::string& text, bool has_replicas) {
  std::string name;
  std::istringstream(text) >> name;
  const bool is_one_word = std::ranges::count_if(text, isgraph) == std::ssize(name);
  std::ranges::transform(name, name.begin(), tolower);
  if (is_one_word && (name == "hybrid_shard" || name == "_hybrid_shard_zero2")) {
    TORCH_CHECK_VALUE(has_replicas, "lazyshard: strategy '", text,
                      "' needs a 2-D DeviceMesh (replicate by shard), or natively a "
                      "replicate_group.");
    return name == "hybrid_shard" ? "full_shard" : "shard_grad_op";
  }
  TORCH_CHECK_VALUE(
      is_one_word && (name == "full_shard" || name == "shard_grad_op" || name == "no_shard"),
      "lazyshard: strategy must be 'full_shard', 'shard_grad_op' or 'no_shard', not '", text, "'.");
  return name;
}

void check_floating(const char* name, std::optional<c10::ScalarType> dtype) {
  TORCH_CHECK_VALUE(!dtype || c10::isFloatingType(*dtype), "lazyshard: ", name,
                    " must be a floating-point dtype, not ", *dtype, ".");
}

template <typename Value>
std::string line_of(const char* name, const std::optional<Value>& value) {
  return value ? c10::str(name, '\t', *value) : c10::str(name, "\tNone");
}

// The index of the entry of `options.specs` that decides for each parameter, or -1.
std::vector<int> match_specs(const std::vector<NamedTensor>& parameters, const Options& options,
                             bool regroups) {
  std::vector<int> matches(parameters.size(), -1);
  std::unordered_map<std::string_view, size_t> by_name;
  for (size_t index = 0; index < parameters.size(); ++index) {
    by_name.emplace(parameters[index].name, index);
  }
  for (int entry = 0; entry < std::ssize(options.specs); ++entry) {
    const std::string& pattern = options.specs[entry].first;
    if (const auto named = by_name.find(pattern); named != by_name.end()) {
      matches[named->second] = entry;
      continue;
    }
    bool used = false;
    for (size_t index = 0; index < parameters.size(); ++index) {
      if (fnmatch(pattern.c_str(), parameters[index].name.c_str(), FNM_NOESCAPE) == 0) {
        used = true;
        matches[index] = matches[index] < 0 ? entry : matches[index];
      }
    }
    TORCH_CHECK_VALUE(used || regroups, "lazyshard: '", pattern,
                      "' in specs matches no parameter. Use names such as '",
                      parameters.empty() ? "weight" : parameters.front().name,
                      "', or globs of them.");
  }
  return matches;
}

}  // namespace

std::string check_options(const Options& options, bool has_replicas) {
  TransportFactory::resolve(options.transport);
  TORCH_CHECK_VALUE(options.max_gathered_bytes.value_or(1) > 0,
                    "lazyshard: max_gathered_bytes must be positive, not ",
                    *options.max_gathered_bytes, ".");
  TORCH_CHECK_VALUE(!options.timeout || options.timeout->count() > 0,
                    "lazyshard: timeout must be positive.");
  check_floating("param_dtype", options.param_dtype);
  check_floating("reduce_dtype", options.reduce_dtype);
  if (options.device) {
    resolve_device(*options.device);
  }
  std::string strategy = parse_strategy(options.strategy, has_replicas);
  TORCH_CHECK_VALUE(strategy != "no_shard" || options.specs.empty(),
                    "lazyshard: strategy 'no_shard' splits nothing, so it takes no specs.");
  return strategy;
}

std::vector<std::string> option_lines(const Options& options, const std::string& strategy) {
  return {"strategy\t'" + strategy + "'",
          line_of("device", options.device ? std::optional(options.device->type()) : std::nullopt),
          line_of("param_dtype", options.param_dtype),
          line_of("reduce_dtype", options.reduce_dtype),
          options.cpu_offload ? "cpu_offload\tTrue" : "cpu_offload\tFalse"};
}

Groups mesh_for(const std::string& strategy, const Groups& groups) {
  if (strategy != "no_shard") {
    return groups;
  }
  TORCH_CHECK_VALUE(!groups.replicate_dim.group,
                    "lazyshard: under strategy 'no_shard' every rank is a replica. Pass one group "
                    "of them all, and no replicate_group.");
  return Groups(MeshDimension({}, {groups.global_rank()}), groups.shard_dim);
}

c10::Device resolve_device(c10::Device device) {
  TORCH_CHECK_VALUE(!device.is_meta(),
                    "lazyshard: device must be a real one, such as 'cpu' or 'cuda', not 'meta'.");
  std::string reason;
  try {
    const NoDispatchGuard hidden;
    return device.is_cpu() ? c10::Device(at::kCPU) : at::empty({0}, device).device();
  } catch (const c10::Error& error) {
    reason = error.msg();
  }
  C10_THROW_ERROR(ValueError, c10::str("lazyshard: the device '", device,
                                       "' cannot be used: ", reason.substr(0, reason.find('\n'))));
}

ResolvedSpec resolve_spec(const ChunkShardingSpec& spec, const MeshRanks& ranks,
                          const std::string& what) {
  const std::string subject = "lazyshard: the spec of " + what;
  ResolvedSpec resolved{{spec.dim, {}}, std::nullopt};
  for (const std::string& text : spec.placements) {
    const auto [worker, rank, device] = RemoteDevice::parse(text);
    TORCH_CHECK_VALUE(!worker, subject, " names the worker '", *worker,
                      "', whom no RPC agent knows. Use ranks, as in 'rank:0/cpu'.");
    TORCH_CHECK_VALUE(rank, subject, " has the placement '", text,
                      "', which names no rank. Write it as 'rank:0/", text, "'.");
    const auto found = std::ranges::find(ranks.all, *rank);
    TORCH_CHECK_VALUE(found != ranks.all.end(), subject, " names rank ", *rank,
                      ", which is not in the group. Its ranks are ", c10::IntArrayRef(ranks.all),
                      ".");
    const int64_t place = (found - ranks.all.begin()) % ranks.row_size;
    std::vector<int64_t>& owners = resolved.chunks.owners;
    TORCH_CHECK_VALUE(std::ranges::count(owners, place) == 0, subject, " gives rank ", *rank,
                      " two chunks. Name each rank once.");
    owners.push_back(place);
    if (device) {
      TORCH_CHECK_VALUE(resolved.device.value_or(*device).type() == device->type(), subject,
                        " mixes kinds of device. Use one kind.");
      resolved.device = *rank == ranks.own ? *device : resolved.device.value_or(device->type());
    }
  }
  if (resolved.device) {
    resolved.device = resolve_device(*resolved.device);
  }
  return resolved;
}

void apply_options(ModelSpec& spec, const Options& options, const MeshRanks& ranks, bool regroups) {
  spec.transport = TransportFactory::resolve(options.transport);
  spec.max_gathered_bytes = options.max_gathered_bytes;
  spec.device = options.device ? std::optional(resolve_device(*options.device)) : std::nullopt;
  spec.reduce_dtype = options.reduce_dtype;
  spec.offload = options.cpu_offload;
  spec.keep_gathered = parse_strategy(options.strategy, true) == "shard_grad_op";
  const std::vector<int> matches = match_specs(spec.parameters, options, regroups);
  for (auto* list : {&spec.parameters, &spec.replicas, &spec.buffers}) {
    for (NamedTensor& named : *list) {
      named.name = "'" + named.name + "'";
    }
  }
  for (size_t index = 0; index < matches.size(); ++index) {
    NamedTensor& named = spec.parameters[index];
    if (named.tensor.is_floating_point() && !named.keeps_dtype) {
      named.param_dtype = options.param_dtype;
    }
    if (matches[index] >= 0) {
      auto [chunks, device] = resolve_spec(options.specs[matches[index]].second, ranks, named.name);
      const c10::Device target = spec.target_device();
      TORCH_CHECK_VALUE(device.value_or(target) == target || target.is_meta() || regroups,
                        "lazyshard: the spec of ", named.name, " names the device ", *device,
                        ", but the model is to be on ", target,
                        ". Make them agree, with device= or with placements such as 'rank:0'.");
      named.chunks = std::move(chunks);
    }
  }
}

}  // namespace lazyshard
