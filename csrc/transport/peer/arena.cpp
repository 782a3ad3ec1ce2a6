#include "csrc/transport/peer/arena.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "csrc/control/agreement.h"
#include "csrc/transport/peer/descriptors.h"

namespace lazyshard {

Arena::~Arena() {
  *own_bytes_ -= own_size_;
  if (addresses_.size == 0 || fork_depth() != fork_depth_) {
    return;
  }
  try {
    // Not the whole device, where a receive of the program's may be waiting for this rank. The last
    // fence has joined the writers into the current stream.
    current_stream(device_)->synchronize();
    for (const Side side : {Side::kPull, Side::kRing}) {
      const OnSideStream on_side(side, device_, nullptr);
      current_stream(device_)->synchronize();
    }
    for (const Span segment : segments_) {
      driver_.unmap(device_, segment);
    }
    driver_.unreserve(device_, addresses_);
  } catch (const std::exception&) {  // The device has failed, or its driver has shut down.
  }
}

// What the allocator has cached is likely to be the parameters that have just been sharded.
int Arena::create(Span place) {
  try {
    return driver_.create(device_, place);
  } catch (const c10::OutOfMemoryError&) {
    c10::getDeviceAllocator(device_.type())->emptyCache();
    return driver_.create(device_, place);
  }
}

std::string Arena::grow(Channel& channel, std::span<const int64_t> sizes) {
  std::string error;
  if (sizes_.empty()) {
    sizes_.resize(sizes.size());
    std::array granularity{int64_t{1}};
    error = first_error(channel, "use its device's driver",
                        [&] { granularity[0] = driver_.granularity(device_); });
    all_reduce<int64_t>(channel, granularity, std::ranges::max, "to share device memory");
    granularity_ = granularity[0];
    capacity_ = round_up(capacity_ + 1, granularity_);
  }
  std::vector<int64_t> added;
  for (size_t rank = 0; rank < sizes.size(); ++rank) {
    TORCH_INTERNAL_ASSERT(sizes[rank] <= capacity_);
    added.push_back(std::max<int64_t>(0, round_up(sizes[rank], granularity_) - sizes_[rank]));
  }
  if (!error.empty() || (addresses_.size > 0 && std::ranges::max(added) == 0)) {
    return error;
  }

  const auto segment_of = [&](int rank) { return Span{run_of(rank) + sizes_[rank], added[rank]}; };
  Descriptor mine;
  error = first_error(channel, "make shareable device memory", [&] {
    if (addresses_.size == 0) {
      addresses_ = driver_.reserve(device_, capacity_ * channel.size());
    }
    if (const Span segment = segment_of(channel.rank()); segment.size > 0) {
      mine = Descriptor(create(segment));
      segments_.push_back(segment);
      own_size_ += segment.size;
      *own_bytes_ += segment.size;
    }
  });
  std::vector<Descriptor> theirs;
  if (error.empty()) {
    theirs = exchange_descriptors(channel, mine, error);
  }
  if (error.empty()) {
    error = first_error(channel, "map a peer's device memory", [&] {
      for (const int peer : channel.peers()) {
        if (const Span segment = segment_of(peer); segment.size > 0) {
          TORCH_CHECK(theirs[peer], "nothing came from rank ", channel.global_rank(peer));
          driver_.map(device_, segment, theirs[peer].get());
          segments_.push_back(segment);
        }
      }
    });
  }
  std::ranges::transform(sizes_, added, sizes_.begin(), std::plus());
  return error;
}

at::Tensor Arena::own(int rank, int64_t offset, int64_t size) {
  return at::for_blob(run_of(rank) + offset, {size})
      .deleter([arena = shared_from_this()](void*) {})
      .options(at::TensorOptions(device_).dtype(at::kByte))
      .target_device(device_)
      .make_tensor();
}

}  // namespace lazyshard
