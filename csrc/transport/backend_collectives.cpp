#include "csrc/transport/backend_collectives.h"

#include "csrc/compat/c10d.h"
#include "csrc/device/fast_paths.h"
#include "csrc/transport/exchange.h"
#include "csrc/transport/work_transfer.h"

namespace lazyshard {
namespace {

// A backend can use memory of its own without copying it, as NCCL does over NVLink.
at::Tensor allocate_for(const BackendPtr& backend, int64_t size, c10::Device device) {
  return backend && backend->supportsTensorAlloc(device.index())
             ? backend->allocateTensor(size, at::TensorOptions(device).dtype(at::kByte))
             : allocate_bytes(size, device);
}

// gloo's coalesced all-gather reads its operands from the host, wherever they are, and its
// reduce-scatter cannot be polled. That one is an all-reduce underneath.
bool is_gloo(const BackendPtr& backend) { return backend && backend->getBackendName() == "gloo"; }

void pack_piece(const Piece& piece, const at::Tensor& columns, double scale) {
  const ChunkLayout& layout = piece.layout;
  const auto pack_rows = [&](const at::Tensor& to, int first_rank) {
    const int64_t offset = piece.dense.storage_offset() + layout.begin(first_rank) + piece.begin;
    scale_into(to, piece.dense.as_strided(to.sizes(), {layout.chunk(), 1}, offset), scale);
  };
  int full = 0;  // How many leading ranks have the whole range, in order.
  while (piece.dense.defined() && full < layout.ranks() && layout.place(full) == full &&
         piece.length_on(full) == piece.length) {
    ++full;
  }
  if (full > 0) {
    pack_rows(columns.narrow(0, 0, full), 0);
  }
  if (full < layout.ranks()) {
    columns.narrow(0, full, layout.ranks() - full).zero_();
  }
  for (int rank = full; piece.dense.defined() && rank < layout.ranks(); ++rank) {
    if (const int64_t length = piece.length_on(rank); length > 0) {
      pack_rows(columns.narrow(0, rank, 1).narrow(1, 0, length), rank);
    }
  }
}

// Moves this rank's sums to the gradients, which widens them if they traveled narrow.
void unpack(std::span<const Piece> pieces, const at::Tensor& sums, int rank) {
  int64_t column = 0;
  for (const Piece& piece : pieces) {
    if (piece.out.defined()) {
      const at::Tensor mean = sums.narrow(0, column, piece.length_on(rank));
      const at::Tensor out = piece.out_on(rank);
      piece.accumulate ? out.add_(mean) : out.copy_(mean, /*non_blocking=*/true);
    }
    column += piece.length;
  }
}

}  // namespace

PackedRange packed_range(const Piece& piece, int64_t column) {
  const int64_t numel = piece.dense.defined() ? piece.layout.numel() : 0;
  return {numel, piece.layout.chunk(), piece.begin, piece.length, column};
}

void pack(std::span<const Piece> pieces, const at::Tensor& bucket, double scale) {
  std::vector<PackedGradient> gradients;
  int64_t column = 0;
  for (const Piece& piece : pieces) {
    gradients.push_back({piece.dense, packed_range(piece, column)});
    column += piece.length;
  }
  const auto is_regular = [](const Piece& piece) { return piece.layout.is_in_rank_order(); };
  if (!std::ranges::all_of(pieces, is_regular) || !try_fused_pack(gradients, bucket, scale)) {
    for (size_t index = 0; index < pieces.size(); ++index) {
      const PackedRange& range = gradients[index].range;
      pack_piece(pieces[index], bucket.narrow(1, range.column, range.length), scale);
    }
  }
}

BackendCollectives::BackendCollectives(c10::Device device, BackendPtr gathers,
                                       BackendPtr reductions)
    : device_(device),
      gathers_(std::move(gathers)),
      reductions_(std::move(reductions)),
      rank_(gathers_ ? gathers_->getRank() : 0),
      ranks_(gathers_ ? gathers_->getSize() : 1),
      chunks_([this](int64_t size) { return allocate_for(gathers_, size, device_); }),
      buckets_([this](int64_t size) { return allocate_for(reductions_, size, device_); }) {}

at::Tensor BackendCollectives::allocate(int64_t size) {
  return allocate_for(gathers_, size, device_);
}

TransferPtr BackendCollectives::offer(const Parcel& /*parcel*/, int /*slot*/) {
  TORCH_INTERNAL_ASSERT(false, "a backend's all-gather has no separate offer");
}

TransferPtr BackendCollectives::gather(const Parcel& parcel, int /*slot*/,
                                       const at::Tensor& buffer) {
  const OnSideStream on_side(Side::kGather, device_, mark_stream(device_));
  auto transfer = std::make_unique<WorkTransfer>(device_);
  transfer->keep(buffer);
  at::Tensor staging;
  if (gathers_ && parcel.is_offloaded()) {
    staging = transfer->keep(chunks_.take(parcel.sent_bytes()));
  }
  std::vector<at::Tensor> wholes;
  std::vector<at::Tensor> chunks;
  for (const Parcel::Member& member : parcel.members) {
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
        transfer->add(gathers_->broadcast(place, {.rootRank = owner}));
      }
    }
  }
  if (is_gloo(gathers_)) {
    for (size_t index = 0; index < chunks.size(); ++index) {
      transfer->add(compat::all_gather_single(*gathers_, wholes[index], chunks[index]));
    }
  } else if (!chunks.empty()) {
    transfer->add(compat::all_gather_single_coalesced(*gathers_, wholes, chunks));
  }
  transfer->then([copied = mark_stream(device_)] { return copied; });
  return transfer;
}

TransferPtr BackendCollectives::reduce(std::vector<Piece> pieces) {
  const OnSideStream on_side(Side::kPack, device_, mark_stream(device_));
  auto transfer = std::make_unique<WorkTransfer>(device_);
  const c10::ScalarType dtype = pieces.front().sent_as;
  int64_t width = 0;
  for (const Piece& piece : pieces) {
    width += piece.length;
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
  pack(pieces, bucket, 1.0 / ranks_);
  for (Piece& piece : pieces) {
    record_current_stream(std::exchange(piece.dense, {}));
  }
  if (reductions_) {
    const c10::ScalarType real = c10::toRealValueType(dtype);
    std::vector<at::Tensor> input{bucket.view(-1).view(real)};
    at::Tensor output = sums.view(real);
    transfer->add(in_place ? reductions_->allreduce(input)
                           : compat::reduce_scatter_single(*reductions_, output, input[0]));
  }

  const auto is_staged = [&](const Piece& piece) {
    return piece.out.defined() && piece.out.device() != device_ &&
           (piece.accumulate || piece.out.scalar_type() != dtype);
  };
  at::Tensor landing;
  if (std::ranges::any_of(pieces, is_staged)) {
    landing = transfer->keep(landings_.take(row_bytes)).narrow(0, 0, row_bytes).view(dtype);
  }
  transfer->then([this, pieces, sums, landing, packed = mark_stream(device_)] {
    const OnSideStream on_side(Side::kUnpack, device_, packed);
    landing.defined() ? static_cast<void>(landing.copy_(sums, /*non_blocking=*/true))
                      : unpack(pieces, sums, rank_);
    return mark_stream(device_);
  });
  if (landing.defined()) {
    transfer->then([this, pieces, landing] {
      unpack(pieces, landing, rank_);
      return StreamPoint();
    });
  }
  return transfer;
}

}  // namespace lazyshard
