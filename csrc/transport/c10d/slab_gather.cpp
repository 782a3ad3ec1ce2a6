#include "csrc/transport/c10d/slab_gather.h"

#include <ATen/ops/split_with_sizes_copy.h>
#include <c10/util/accumulate.h>

#include "csrc/compat/c10d.h"
#include "csrc/compat/foreach.h"

namespace lazyshard {

SlabGather::SlabGather(const std::vector<GatherPart>& parts, at::Tensor out,
                       CommunicatorPtr communicator, Scratch& scratch)
    : out_(std::move(out)), communicator_(std::move(communicator)) {
  for (const GatherPart& part : parts) {
    if (part.layout.numel() > 0) {
      (communicator_ && part.layout.is_in_rank_order() ? in_slab_ : in_place_).push_back(part);
      reads_host_memory_ = reads_host_memory_ || part.mine.device() != out_.device();
    }
  }
  if (in_slab_.size() == 1) {
    in_place_.push_back(in_slab_.front());
    in_slab_.clear();
  }
  if (in_slab_.empty()) {
    return;
  }
  // With the widest dtypes first, each chunk is aligned and the slab needs no padding.
  std::ranges::stable_sort(in_slab_, std::greater(),
                           [](const GatherPart& part) { return size_of(part.dtype); });
  for (const GatherPart& part : in_slab_) {
    sizes_.push_back(part.layout.chunk() * size_of(part.dtype));
  }
  const int64_t size = c10::sum_integers(sizes_);
  const int64_t first = round_up(size, alignment_on(out_.device()));
  const at::Tensor memory = scratch.take(first + size * communicator_->size());
  slab_ = memory.narrow(0, 0, size);
  slabs_ = memory.slice(0, first);
}

void SlabGather::run() const {
  if (!in_slab_.empty()) {
    run_through_slab();
  }
  for (const GatherPart& part : in_place_) {
    run_in_place(part);
  }
}

// A row for each rank.
at::Tensor SlabGather::whole_of(const GatherPart& part) const {
  return out_.narrow(0, part.offset, part.layout.padded_numel() * size_of(part.dtype))
      .view({communicator_->size(), -1});
}

void SlabGather::all_gather(at::Tensor all, at::Tensor mine) const {
  communicator_->run(
      [&](c10d::Backend& backend) { return compat::all_gather_single(backend, all, mine); });
}

void SlabGather::run_through_slab() const {
  // A list of one kind takes one kernel, so all that needs no cast goes as bytes.
  std::vector<at::Tensor> targets;
  std::vector<at::Tensor> sources;
  std::vector<at::Tensor> wholes;
  const std::vector<at::Tensor> chunks = slab_.split_with_sizes(sizes_);
  for (const GatherPart& part : in_slab_) {
    const at::Tensor place =
        chunks[wholes.size()].narrow(0, 0, part.mine.numel() * size_of(part.dtype));
    wholes.push_back(whole_of(part));
    if (part.mine.numel() > 0) {
      const bool casts = part.mine.scalar_type() != part.dtype;
      targets.push_back(casts ? place.view(part.dtype) : place);
      sources.push_back(casts ? part.mine : part.mine.view(at::kByte));
    }
  }
  compat::copy_each(targets, sources);
  all_gather(slabs_, slab_);
  at::split_with_sizes_copy_out(wholes, slabs_.view({communicator_->size(), -1}), sizes_, 1);
}

void SlabGather::run_in_place(const GatherPart& part) const {
  const int rank = communicator_ ? communicator_->rank() : 0;
  part.place_in(out_, rank).copy_(part.mine, /*non_blocking=*/true);
  if (!communicator_) {
    return;
  }
  if (part.layout.is_in_rank_order()) {
    const at::Tensor whole = whole_of(part);
    all_gather(whole.view(-1), whole[rank]);
    return;
  }
  for (int owner = 0; owner < communicator_->size(); ++owner) {
    if (part.layout.length(owner) > 0) {
      std::vector<at::Tensor> place{part.place_in(out_, owner).view(at::kByte)};
      communicator_->run(
          [&](c10d::Backend& backend) { return backend.broadcast(place, {.rootRank = owner}); });
    }
  }
}

}  // namespace lazyshard
