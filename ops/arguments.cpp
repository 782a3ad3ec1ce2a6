#include "ops/arguments.h"

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

namespace lazyshard {

Arguments::Arguments(const c10::OperatorHandle& op, torch::jit::Stack& stack)
    : schema_(op.schema()), values_(torch::jit::pop(stack, schema_.arguments().size())) {}

const c10::IValue& Arguments::operator[](std::string_view name) const {
  return values_.at(schema_.argumentIndexWithName(name).value_or(-1));
}

Options Arguments::options() const {
  const Arguments& self = *this;
  Options options{.transport = self["transport"].toStringRef(),
                  .max_gathered_bytes = self["max_gathered_bytes"].toOptional<int64_t>(),
                  .strategy = self["strategy"].toStringRef(),
                  .param_dtype = self["param_dtype"].toOptional<c10::ScalarType>(),
                  .reduce_dtype = self["reduce_dtype"].toOptional<c10::ScalarType>(),
                  .cpu_offload = self["cpu_offload"].toBool(),
                  .device = self["device"].toOptional<c10::Device>()};
  if (!self["timeout_ms"].isNone()) {
    options.timeout = std::chrono::milliseconds(self["timeout_ms"].toInt());
  }
  if (!self["specs"].isNone()) {
    for (const auto& entry : self["specs"].toGenericDict()) {
      const auto& spec = entry.value().toTupleRef().elements();
      options.specs.emplace_back(entry.key().toStringRef(),
                                 ChunkShardingSpec{spec[0].toInt(), spec[1].to<Names>()});
    }
  }
  return options;
}

std::vector<NamedTensor> Arguments::named(std::string_view tensors, std::string_view names) const {
  const c10::ArrayRef<c10::IValue> values = (*this)[tensors].toListRef();
  const c10::ArrayRef<c10::IValue> keys = (*this)[names].toListRef();
  TORCH_CHECK_VALUE(keys.size() == values.size(), "lazyshard: got ", keys.size(), " names for ",
                    values.size(), " tensors.");
  std::vector<NamedTensor> named;
  named.reserve(keys.size());
  for (size_t index = 0; index < keys.size(); ++index) {
    named.push_back({keys[index].toStringRef(), values[index].toTensor()});
  }
  return named;
}

Group group_named(const std::string& name) {
  return name.empty() ? Group() : c10d::resolve_process_group(name);
}

Groups groups_named(const GroupNames& names) {
  const auto& [row, row_ranks, column, column_ranks] = names;
  return Groups(MeshDimension(group_named(row), {row_ranks.begin(), row_ranks.end()}),
                MeshDimension(group_named(column), {column_ranks.begin(), column_ranks.end()}));
}

std::optional<ChunkShardingSpec> spec_from(std::optional<int64_t> dim,
                                           std::optional<Names> placements, const Groups& groups) {
  if (!dim && !placements) {
    return std::nullopt;
  }
  if (!placements) {
    placements.emplace();
    for (const int rank : groups.shard_dim.global_ranks) {
      placements->push_back(c10::str("rank:", rank));
    }
  }
  return ChunkShardingSpec{dim.value_or(0), std::move(*placements)};
}

}  // namespace lazyshard
