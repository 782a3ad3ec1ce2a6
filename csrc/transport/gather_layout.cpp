#include "csrc/transport/gather_layout.h"

#include "csrc/control/exchange.h"

namespace lazyshard {

void GatherLayout::send_as(std::span<const c10::ScalarType> dtypes) {
  const auto sent_dtype = [](const Member& member) { return member.sent.scalar_type(); };
  if (std::ranges::equal(members, dtypes, {}, sent_dtype)) {
    return;
  }
  const bool any_narrow = !std::ranges::equal(
      members, dtypes, {}, [](const Member& member) { return member.shard->dtype; });
  // Short members travel packed with the narrow ones, so they are copied too.
  std::vector<int64_t> sizes;
  for (size_t index = 0; index < members.size(); ++index) {
    const StoredShard& shard = *members[index].shard;
    const bool copied =
        any_narrow && (dtypes[index] != shard.dtype || shard.chunk_bytes() < kPackBelow);
    sizes.push_back(copied ? members[index].home.numel() * size_of(dtypes[index]) : 0);
  }
  const std::vector<int64_t> offsets = packed_offsets(sizes);
  const at::Tensor copies =
      is_offloaded() ? allocate_pinned(offsets.back()) : allocate_bytes(offsets.back(), device());
  for (size_t index = 0; index < members.size(); ++index) {
    Member& member = members[index];
    const bool at_home = sizes[index] == 0 && dtypes[index] == member.shard->dtype;
    member.sent =
        at_home ? member.home : copies.narrow(0, offsets[index], sizes[index]).view(dtypes[index]);
    member.sent_generation = -1;
  }
}

int64_t GatherLayout::sent_bytes() const {
  int64_t total = 0;
  for (const Member& member : members) {
    total += round_up(static_cast<int64_t>(member.sent.nbytes()), kPackAlignment);
  }
  return total;
}

void GatherLayout::refresh() {
  for (Member& member : members) {
    const int64_t generation = member.shard->generation();
    if (std::exchange(member.sent_generation, generation) != generation &&
        !member.sent.is_same(member.home)) {
      member.sent.copy_(member.home);
    }
  }
}

}  // namespace lazyshard
