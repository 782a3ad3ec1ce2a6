#include "csrc/runtime/setup/spec_checks.h"

#include <map>
#include <set>
#include <unordered_set>

#include "csrc/tensor/geometry.h"
#include "csrc/transport/factory.h"

namespace lazyshard {
namespace {

// A line is a name and its facts. Two lines differ first in one fact.
constexpr char kSeparator = '\t';

std::vector<std::string> split_facts(const std::string& line) {
  std::vector<std::string> facts;
  std::istringstream stream(line);
  for (std::string fact; std::getline(stream, fact, kSeparator);) {
    facts.push_back(fact);
  }
  return facts;
}

std::string describe_difference(const std::string& first, int leader, const std::string& mine,
                                int rank) {
  const std::vector<std::string> a = split_facts(first);
  const std::vector<std::string> b = split_facts(mine);
  constexpr const char* kFix =
      ". Build the same model, and pass the same arguments, on every rank.";
  if (a.empty() || b.empty() || a[0] != b[0]) {
    return c10::str("rank ", leader, " has ", a.empty() ? "nothing" : a[0], " where rank ", rank,
                    " has ", b.empty() ? "nothing" : b[0], kFix);
  }
  const auto [theirs, ours] = std::mismatch(a.begin(), a.end() - 1, b.begin(), b.end() - 1);
  return c10::str(a[0], " is ", *theirs, " on rank ", leader, " but ", *ours, " on rank ", rank,
                  kFix);
}

std::vector<std::string> spec_lines(const ModelSpec& spec) {
  const auto& window = spec.max_gathered_bytes;
  std::vector<std::string> lines{
      c10::str("transport", kSeparator, "'", spec.transport, "'"),
      c10::str("max_gathered_bytes", kSeparator, window ? std::to_string(*window) : "None")};
  const auto basics = [&](const NamedTensor& named) {
    return c10::str(named.name, kSeparator, named.tensor.sizes(), kSeparator,
                    named.tensor.scalar_type(), kSeparator, "a ",
                    spec.device.value_or(named.tensor.device()).type(), " tensor");
  };
  const std::vector<size_t> ties = find_ties(spec.parameters);
  for (size_t index = 0; index < ties.size(); ++index) {
    const at::Tensor& tensor = spec.parameters[index].tensor;
    const std::optional<ChunkSpec>& chunks = spec.parameters[index].chunks;
    lines.push_back(c10::str(
        basics(spec.parameters[index]), kSeparator, "laid out with strides ", tensor.strides(),
        kSeparator,
        ties[index] == index ? "on its own" : "tied to " + spec.parameters[ties[index]].name,
        kSeparator, ShardedStorage::of(tensor) != nullptr ? "sharded" : "whole", kSeparator,
        chunks ? c10::str("split on dimension ", chunks->dim, " over ",
                          c10::IntArrayRef(chunks->owners))
               : "split evenly"));
  }
  std::ranges::transform(spec.replicas, std::back_inserter(lines), basics);
  std::ranges::transform(spec.buffers, std::back_inserter(lines), basics);
  return lines;
}

std::string find_overlap(const std::vector<NamedTensor>& parameters) {
  std::unordered_set<const void*> storages(parameters.size());
  for (const NamedTensor& named : parameters) {
    storages.insert(named.tensor.storage().unsafeGetStorageImpl());
  }
  if (storages.size() == parameters.size()) {
    return "";
  }
  const std::vector<size_t> ties = find_ties(parameters);
  std::map<std::pair<const void*, int64_t>, const NamedTensor*> by_start;
  const auto start_of = [](const at::Tensor& tensor) {
    return tensor.storage_offset() * tensor.element_size();
  };
  const auto overlap = [](const NamedTensor& a, const NamedTensor& b) {
    return c10::str(a.name, " and ", b.name,
                    " share part of their memory. Tie them whole, or give each its own");
  };
  for (size_t index = 0; index < ties.size(); ++index) {
    const NamedTensor& named = parameters[index];
    if (ties[index] == index && named.tensor.numel() > 0) {
      const auto [place, added] = by_start.try_emplace(
          {named.tensor.storage().unsafeGetStorageImpl(), start_of(named.tensor)}, &named);
      if (!added) {
        return overlap(*place->second, named);
      }
    }
  }
  const NamedTensor* previous = nullptr;
  for (const auto& [key, named] : by_start) {
    if (previous != nullptr && same_storage(previous->tensor, named->tensor) &&
        previous->tensor.is_non_overlapping_and_dense() &&
        start_of(previous->tensor) + static_cast<int64_t>(previous->tensor.nbytes()) > key.second) {
      return overlap(*previous, *named);
    }
    previous = named;
  }
  return "";
}

std::string find_fault_in_spec(const NamedTensor& named, int ranks) {
  const auto& [dim, owners] = *named.chunks;
  const int64_t dims = named.tensor.dim();
  if (dim < -dims || dim >= dims) {
    return c10::str(named.name, " has ", dims, " dimensions, so it cannot be split on dimension ",
                    dim, ". Change its spec");
  }
  const std::set<int64_t> distinct(owners.begin(), owners.end());
  if (owners.empty() || distinct.size() < owners.size() || *distinct.begin() < 0 ||
      *distinct.rbegin() >= ranks) {
    return c10::str("the spec of ", named.name,
                    " must place each chunk on a different rank of the group");
  }
  return "";
}

std::string find_problem(const ShardingContext& context, const ModelSpec& spec) {
  for (const NamedTensor& named : spec.parameters) {
    const std::string& name = named.name;
    const at::Tensor& tensor = named.tensor;
    const NamedTensor& first = spec.parameters.front();
    const ShardedStorage* storage = ShardedStorage::of(tensor);
    if (!is_ordinary(tensor)) {
      return name + " is not an ordinary dense tensor. Pass it in `ignore`";
    }
    if (tensor.is_meta() && !spec.device) {
      return name + " is on the meta device. Pass device= to shard(), then initialize or load it";
    }
    if (std::string fault = named.chunks ? find_fault_in_spec(named, context.size()) : "";
        !fault.empty()) {
      return fault;
    }
    if (tensor.device() != first.tensor.device() && !spec.device) {
      return c10::str(first.name, " is on ", first.tensor.device(), " but ", name, " is on ",
                      tensor.device(), ". Move the model to one device, or pass device=");
    }
    if (storage != nullptr && &storage->context() != &context) {
      return name + " is already sharded over another group. Call lazyshard.unshard first";
    }
    if (const std::string fault =
            TransportFactory::check_device(spec.transport, spec.target_device(), spec.offload);
        !fault.empty()) {
      return c10::str(name, " is on ", spec.target_device(), ", but ", fault);
    }
    if (const int64_t size = gathered_size(layout_of(named, context.size()), gather_dtype_of(named),
                                           spec.target_device());
        size > spec.max_gathered_bytes.value_or(size)) {
      return c10::str(name, " takes ", size, " bytes when gathered. Raise max_gathered_bytes (",
                      *spec.max_gathered_bytes, ") to at least that");
    }
  }
  for (const NamedTensor& named : spec.replicas) {
    if (!is_ordinary(named.tensor)) {
      return named.name + " is not an ordinary dense tensor. Pass it in `ignore`";
    }
  }
  for (const NamedTensor& named : spec.buffers) {
    if (named.tensor.is_meta() && spec.device) {
      return named.name + " is a buffer on the meta device. Give it its values first";
    }
  }
  return find_overlap(spec.parameters);
}

}  // namespace

void check_alike(Mesh& mesh, const std::string& problem, const std::vector<std::string>& lines) {
  const int rank = mesh.shard_dim().global_rank();
  std::string first =
      mesh.first_text(problem.empty() ? "" : c10::str("on rank ", rank, ", ", problem));
  if (first.empty()) {
    first = mesh.first_difference(lines, [&](auto& theirs, int leader, auto& own) {
      return describe_difference(theirs, leader, own, rank);
    });
  }
  TORCH_CHECK_VALUE(first.empty(), "lazyshard: ", first);
}

void check_alike(Mesh& mesh, c10::function_ref<std::vector<std::string>()> check) {
  constexpr std::string_view kPrefix = "lazyshard: ";
  std::string problem;
  std::vector<std::string> lines;
  try {
    lines = check();
  } catch (const c10::ValueError& error) {
    problem = error.msg().substr(error.msg().starts_with(kPrefix) ? kPrefix.size() : 0);
  }
  check_alike(mesh, problem, lines);
}

std::vector<std::string> check_spec(const ShardingContext& context, const ModelSpec& spec) {
  const std::string problem = find_problem(context, spec);
  TORCH_CHECK_VALUE(problem.empty(), problem, ".");
  return spec_lines(spec);
}

}  // namespace lazyshard
