#include "csrc/transport/homes.h"

#include "csrc/device/memory.h"

namespace lazyshard {

Homes::OfUnit Homes::take(std::span<const Member> members) {
  if (place_) {
    return place_(members);
  }
  std::vector<int64_t> sizes;
  for (const auto& [layout, dtype, gather_dtype] : members) {
    sizes.push_back(layout->padded_length(request_.rank) * size_of(dtype));
  }
  OfUnit unit;
  at::Tensor memory = writable_;
  std::vector<int64_t> offsets;
  if (has_views()) {
    const int64_t start = taken_;
    for (const auto& [layout, dtype, gather_dtype] : members) {
      offsets.push_back(taken_ + layout->place(request_.rank) * sizes[offsets.size()]);
      taken_ += gathered_size(*layout, dtype, request_.device);
    }
    unit.view = readable_.narrow(0, start, taken_ - start);
  } else {
    offsets = packed_offsets(sizes);
    memory = request_.offloaded ? allocate_pinned(offsets.back())
                                : allocate_lasting(offsets.back(), request_.device);
  }
  for (size_t index = 0; index < members.size(); ++index) {
    unit.homes.push_back(
        {memory.narrow(0, offsets[index], sizes[index]).view(members[index].dtype)});
  }
  return unit;
}

}  // namespace lazyshard
