#include "csrc/transport/c10d/c10d_transport.h"

#include "csrc/compat/c10d.h"
#include "csrc/control/exchange.h"
#include "csrc/control/work_transfer.h"
#include "csrc/transport/c10d/bucket_packing.h"

namespace lazyshard {
namespace {

// gloo's coalesced all-gather reads its operands from the host, wherever they are, and its
// reduce-scatter cannot be polled. That one is an all-reduce underneath.
bool is_gloo(const CommunicatorPtr& communicator) {
  return communicator && communicator->is_gloo();
}

// Joining takes the slot from this rank, which may be merely late.
constexpr int kTicksBeforeCostlyNudge = 100;

}  // namespace

C10dTransport::C10dTransport(Channel& channel, Transport& reads, int id, c10::Device device,
                             CommunicatorPtr gathers, CommunicatorPtr reductions)
    : SlotTransport({"c10d", int64_t{256} << 20U, false}, {1, kTicksBeforeCostlyNudge}, channel,
                    id),
      reads_(reads),
      device_(device),
      gathers_(std::move(gathers)),
      reductions_(std::move(reductions)),
      rank_(gathers_ ? gathers_->rank() : 0),
      ranks_(gathers_ ? gathers_->size() : 1),
      chunks_(device),
      buckets_(device) {}

// A communicator's collectives must come in the same order on every rank.
TransferPtr C10dTransport::claim(int slot, const at::Tensor& out) {
  join_before(slot);
  TransferPtr transfer = all_gather(*plan_[slot], out);
  ++joined_;
  return transfer;
}

TransferPtr C10dTransport::discard(int slot) {
  const GatherLayout& unit = *plan_[slot];
  // The training stream may be behind a collective that waits for the very peer that asks for this.
  const OnSideStream on_side(Side::kService, device_, ready_);
  // A broadcast sends from the buffer, so the next gather must not write to it meanwhile.
  const bool broadcasts = std::ranges::any_of(unit.members, [](const GatherLayout::Member& member) {
    return !member.shard->layout.is_in_rank_order();
  });
  taken_[slot] = true;
  return all_gather(unit, broadcasts ? allocate_bytes(unit.bytes, device_) : waste_for(unit));
}

// Ends the collectives that are reading the homes.
void C10dTransport::pause(int furthest) {
  std::unique_lock lock(mutex_);
  join_before(furthest);
  const std::vector<TransferPtr> transfers = std::exchange(joins_, {});
  lock.unlock();
  await_all(transfers);
}

// Orders later ones after the pause's writes.
void C10dTransport::resume() {
  const std::lock_guard lock(mutex_);
  on_new_plan();
}

TransferPtr C10dTransport::all_gather(const GatherLayout& unit, const at::Tensor& buffer) {
  const OnSideStream on_side(Side::kGather, device_, mark_stream(device_));
  auto transfer = std::make_unique<WorkTransfer>(device_);
  transfer->keep(buffer);
  at::Tensor staging;
  if (gathers_ && unit.is_offloaded()) {
    staging = transfer->keep(chunks_.take(unit.sent_bytes()));
  }
  std::vector<at::Tensor> wholes;
  std::vector<at::Tensor> chunks;
  for (const GatherLayout::Member& member : unit.members) {
    const ChunkLayout& layout = member.shard->layout;
    at::Tensor chunk = transfer->keep(member.sent).view(at::kByte);
    const auto place_of = [&](int rank) {
      const Span place = member.chunk_in(buffer, rank);
      return buffer.narrow(0, place.data - span_of(buffer).data, place.size);
    };
    if (layout.numel() == 0) {
      continue;
    }
    if (gathers_ && layout.is_in_rank_order()) {
      if (staging.defined()) {
        const int64_t size = chunk.numel();
        chunk = staging.narrow(0, 0, size).copy_(chunk, /*non_blocking=*/true);
        staging = staging.slice(0, round_up(size, kPackAlignment));
      }
      wholes.push_back(buffer.narrow(0, member.whole_offset, chunk.numel() * ranks_));
      chunks.push_back(std::move(chunk));
      continue;
    }
    // An all-gather knows no other order, so each owner broadcasts its chunk.
    place_of(rank_).copy_(chunk, /*non_blocking=*/true);
    for (int owner = 0; gathers_ && owner < ranks_; ++owner) {
      if (layout.length(owner) > 0) {
        std::vector<at::Tensor> place{place_of(owner)};
        transfer->launch(gathers_, [&](c10d::Backend& backend) {
          return backend.broadcast(place, {.rootRank = owner});
        });
      }
    }
  }
  if (is_gloo(gathers_)) {
    for (size_t index = 0; index < chunks.size(); ++index) {
      transfer->launch(gathers_, [&](c10d::Backend& backend) {
        return compat::all_gather_single(backend, wholes[index], chunks[index]);
      });
    }
  } else if (!chunks.empty()) {
    transfer->launch(gathers_, [&](c10d::Backend& backend) {
      return compat::all_gather_single_coalesced(backend, wholes, chunks);
    });
  }
  transfer->then([copied = mark_stream(device_)] { return copied; });
  return transfer;
}

TransferPtr C10dTransport::reduce_scatter(std::vector<GradSlice> slices) {
  channel_.watchdog().check();
  const OnSideStream on_side(Side::kPack, device_, mark_stream(device_));
  auto transfer = std::make_unique<WorkTransfer>(device_);
  const c10::ScalarType dtype = slices.front().sent_as;
  int64_t width = 0;
  for (const GradSlice& slice : slices) {
    width += slice.length;
  }
  width = round_up(width, kPackAlignment);  // So that each row starts aligned.
  const int64_t row_bytes = width * size_of(dtype);
  const bool in_place = !reductions_ || is_gloo(reductions_);
  const int64_t rows = in_place ? ranks_ : ranks_ + 1;
  const at::Tensor memory = transfer->keep(buckets_.take(rows * row_bytes))
                                .narrow(0, 0, rows * row_bytes)
                                .view(dtype)
                                .view({rows, width});
  const at::Tensor bucket = memory.narrow(0, 0, ranks_);
  const at::Tensor sums = memory[in_place ? rank_ : ranks_];

  // Not ReduceOp::AVG: NCCL rounds 1/N to the dtype, which makes a bfloat16 mean of three ranks
  // 0.2% too large. Scaling first also keeps a float16 sum from overflowing.
  pack(slices, bucket, 1.0 / ranks_);
  for (GradSlice& slice : slices) {
    record_current_stream(std::exchange(slice.dense, {}));
  }
  if (reductions_) {
    const c10::ScalarType real = c10::toRealValueType(dtype);
    std::vector<at::Tensor> input{bucket.view(-1).view(real)};
    at::Tensor output = sums.view(real);
    transfer->launch(reductions_, [&](c10d::Backend& backend) {
      return in_place ? backend.allreduce(input)
                      : compat::reduce_scatter_single(backend, output, input[0]);
    });
  }

  const auto is_staged = [&](const GradSlice& slice) {
    return slice.out.defined() && slice.out.device() != device_ &&
           (slice.accumulate || slice.out.scalar_type() != dtype);
  };
  at::Tensor landing;
  if (std::ranges::any_of(slices, is_staged)) {
    landing = transfer->keep(landings_.take(row_bytes)).narrow(0, 0, row_bytes).view(dtype);
  }
  transfer->then([this, slices, sums, landing, packed = mark_stream(device_)] {
    const OnSideStream on_side(Side::kUnpack, device_, packed);
    if (landing.defined()) {
      landing.copy_(sums, /*non_blocking=*/true);
    } else {
      unpack(slices, sums, rank_);
    }
    return mark_stream(device_);
  });
  if (landing.defined()) {
    transfer->then([this, slices, landing] {
      unpack(slices, landing, rank_);
      return StreamPoint();
    });
  }
  return transfer;
}

}  // namespace lazyshard
