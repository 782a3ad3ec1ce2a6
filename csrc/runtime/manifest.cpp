#include "csrc/runtime/manifest.h"

#include <map>

#include "csrc/tensor/geometry.h"
#include "csrc/transport/agreement.h"
#include "csrc/transport/meeting.h"

namespace lazyshard {
namespace {

constexpr int64_t kGatheredAlignment = 64;

// A manifest line is a name and its facts. Two lines differ first in one fact.
constexpr char kSeparator = '\t';

std::vector<std::string> split_facts(const std::string& line) {
  std::vector<std::string> facts;
  std::istringstream stream(line);
  for (std::string fact; std::getline(stream, fact, kSeparator);) {
    facts.push_back(fact);
  }
  return facts;
}

std::string describe_difference(const std::string& first, const std::string& mine, int rank) {
  const std::vector<std::string> a = split_facts(first);
  const std::vector<std::string> b = split_facts(mine);
  constexpr const char* kFix =
      ". Build the same model, and pass the same arguments, on every rank.";
  if (a.empty() || b.empty() || a[0] != b[0]) {
    return c10::str("rank 0 has ", a.empty() ? "nothing" : a[0], " where rank ", rank, " has ",
                    b.empty() ? "nothing" : b[0], kFix);
  }
  const auto [theirs, ours] = std::mismatch(a.begin(), a.end() - 1, b.begin(), b.end() - 1);
  return c10::str(a[0], " is ", *theirs, " on rank 0 but ", *ours, " on rank ", rank, kFix);
}

std::vector<std::string> manifest_lines(const Manifest& manifest) {
  constexpr std::array kTransports{"'auto'", "'c10d'", "'shm'", "'backend'"};
  const auto& window = manifest.max_gathered_bytes;
  std::vector<std::string> lines{
      c10::str("transport", kSeparator, kTransports.at(static_cast<size_t>(manifest.transport))),
      c10::str("max_gathered_bytes", kSeparator, window ? std::to_string(*window) : "None")};
  const auto basics = [](const NamedTensor& named) {
    return c10::str(named.name, kSeparator, named.tensor.sizes(), kSeparator,
                    named.tensor.scalar_type(), kSeparator, "a ", named.tensor.device().type(),
                    " tensor");
  };
  const std::vector<size_t> ties = find_ties(manifest.parameters);
  for (size_t index = 0; index < ties.size(); ++index) {
    const at::Tensor& tensor = manifest.parameters[index].tensor;
    lines.push_back(c10::str(
        basics(manifest.parameters[index]), kSeparator, "laid out with strides ", tensor.strides(),
        kSeparator,
        ties[index] == index ? "on its own" : "tied to " + manifest.parameters[ties[index]].name,
        kSeparator, ShardedStorage::of(tensor) != nullptr ? "sharded" : "whole"));
  }
  std::ranges::transform(manifest.replicas, std::back_inserter(lines), basics);
  std::ranges::transform(manifest.buffers, std::back_inserter(lines), basics);
  return lines;
}

std::string find_overlap(const std::vector<NamedTensor>& parameters) {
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

std::string find_problem(const Team& team, const Manifest& manifest) {
  for (const auto& [name, tensor] : manifest.parameters) {
    const NamedTensor& first = manifest.parameters.front();
    const ShardedStorage* storage = ShardedStorage::of(tensor);
    if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized() ||
        tensor.key_set().has(c10::DispatchKey::Python)) {
      return name + " is not an ordinary dense tensor. Pass it in `ignore`";
    }
    if (tensor.is_meta()) {
      return name + " is on the meta device. Give the model real values first";
    }
    if (tensor.device() != first.tensor.device()) {
      return c10::str(first.name, " is on ", first.tensor.device(), " but ", name, " is on ",
                      tensor.device(), ". Move the model to one device");
    }
    if (storage != nullptr && &Team::of(*storage) != &team) {
      return name + " is already sharded over another group. Call lazyshard.unshard first";
    }
    if (manifest.transport == Transport::kShm && !tensor.is_cpu()) {
      return c10::str(name, " is on ", tensor.device(),
                      ", but transport='shm' serves the CPU only. Use 'c10d'");
    }
    if (const int64_t size = gathered_size(tensor, team.size());
        size > manifest.max_gathered_bytes.value_or(size)) {
      return c10::str(name, " takes ", size, " bytes when gathered. Raise max_gathered_bytes (",
                      *manifest.max_gathered_bytes, ") to at least that");
    }
  }
  return find_overlap(manifest.parameters);
}

}  // namespace

std::vector<size_t> find_ties(const std::vector<NamedTensor>& parameters) {
  std::map<std::tuple<const void*, int64_t, int64_t, c10::ScalarType>, size_t> firsts;
  std::vector<size_t> ties;
  for (const auto& [name, tensor] : parameters) {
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

int64_t gathered_size(const at::Tensor& tensor, int ranks) {
  return round_up(round_up(tensor.numel(), ranks) * tensor.element_size(), kGatheredAlignment);
}

void check_manifest(Team& team, const Manifest& manifest) {
  const std::string mine = find_problem(team, manifest);
  std::string problem = first_text(
      team.channel(), mine.empty() ? "" : c10::str("on rank ", team.rank(), ", ", mine, "."));
  if (problem.empty()) {
    problem = first_difference(
        team.channel(), manifest_lines(manifest),
        [&](auto& first, auto& own) { return describe_difference(first, own, team.rank()); });
  }
  TORCH_CHECK_VALUE(problem.empty(), "lazyshard: ", problem);
}

}  // namespace lazyshard
