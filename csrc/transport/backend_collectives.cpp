#include "csrc/transport/backend_collectives.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/mul.h>
#include <c10/core/DeviceGuard.h>

#include "csrc/transport/work_transfer.h"

namespace lazyshard {
namespace {

// Scales and copies each rank's range of a gradient to that rank's row of `columns`.
void pack_piece(const Piece& piece, const at::Tensor& columns) {
  const int ranks = piece.layout.ranks();
  int full = 0;  // How many leading ranks have the whole range.
  while (piece.dense.defined() && full < ranks && piece.length_on(full) == piece.length) {
    ++full;
  }
  const auto scale_into = [&](at::Tensor to, int first_rank) {
    const int64_t offset =
        piece.dense.storage_offset() + piece.layout.begin(first_rank) + piece.begin;
    at::mul_out(to, piece.dense.as_strided(to.sizes(), {piece.layout.chunk(), 1}, offset),
                1.0 / ranks);
  };
  if (full > 0) {
    scale_into(columns.narrow(0, 0, full), 0);
  }
  if (full < ranks) {
    columns.narrow(0, full, ranks - full).zero_();
    if (piece.dense.defined() && piece.length_on(full) > 0) {
      scale_into(columns.narrow(0, full, 1).narrow(1, 0, piece.length_on(full)), full);
    }
  }
}

}  // namespace

TransferPtr BackendCollectives::offer(const Parcel& /*parcel*/, int /*slot*/) {
  TORCH_INTERNAL_ASSERT(false, "a backend's all-gather has no separate offer");
}

TransferPtr BackendCollectives::gather(const Parcel& parcel, int /*slot*/,
                                       const at::Tensor& buffer) {
  const c10::DeviceGuard on_device(buffer.device());
  std::vector<at::Tensor> wholes;
  std::vector<at::Tensor> chunks;
  for (const Parcel::Member& member : parcel.members) {
    chunks.push_back(member.sent.view(at::kByte));
    wholes.push_back(
        buffer.narrow(0, member.whole_offset, chunks.back().numel() * gathers_->getSize()));
  }
  return std::make_unique<WorkTransfer>(gathers_->all_gather_single_coalesced(wholes, chunks),
                                        [buffer] {});
}

TransferPtr BackendCollectives::reduce(std::vector<Piece> pieces) {
  const at::TensorOptions options = pieces.front().out.options();
  const c10::DeviceGuard on_device(options.device());
  int64_t width = 0;
  for (const Piece& piece : pieces) {
    width += piece.length;
  }
  const at::Tensor rows = at::empty({reductions_->getSize(), width}, options);
  int64_t column = 0;
  for (Piece& piece : pieces) {
    pack_piece(piece, rows.narrow(1, column, piece.length));
    piece.dense.reset();
    column += piece.length;
  }
  at::Tensor packed = rows.view(-1);
  at::Tensor sums = at::empty({width}, options);
  auto work = reductions_->reduce_scatter_single(sums, packed);
  if (options.device().is_cpu()) {
    work->wait();  // gloo's reduce-scatter does its last step in wait(), and cannot be polled.
    work.reset();
  }
  auto unpack = [pieces = std::move(pieces), sums, packed, rank = reductions_->getRank()] {
    int64_t start = 0;
    for (const Piece& piece : pieces) {
      if (const int64_t length = piece.length_on(rank); length > 0) {
        const at::Tensor out = piece.out.narrow(0, piece.begin, length);
        const at::Tensor mean = sums.narrow(0, start, length);
        piece.accumulate ? out.add_(mean) : out.copy_(mean);
      }
      start += piece.length;
    }
  };
  return std::make_unique<WorkTransfer>(std::move(work), std::move(unpack));
}

}  // namespace lazyshard
