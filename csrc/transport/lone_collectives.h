#pragma once

#include "csrc/transport/collectives.h"

namespace lazyshard {

// A world of one on an accelerator, which needs no backend: every collective is a copy.
class LoneCollectives : public Collectives {
 public:
  bool separates_offers() const override { return true; }

  TransferPtr offer(const Parcel& /*parcel*/, int /*slot*/) override {
    return std::make_unique<Done>();
  }

  TransferPtr gather(const Parcel& parcel, int /*slot*/, const at::Tensor& buffer) override {
    for (const Parcel::Member& member : parcel.members) {
      copy_bytes(member.chunk_in(buffer, 0).data, span_of(member.sent), buffer.device());
    }
    return std::make_unique<Done>();
  }

  TransferPtr reduce(std::vector<Piece> pieces) override {
    for (const Piece& piece : pieces) {
      const at::Tensor out = piece.out.narrow(0, piece.begin, piece.length);
      if (!piece.accumulate) {
        out.zero_();
      }
      if (piece.dense.defined()) {
        out.add_(piece.dense.narrow(0, piece.begin, piece.length));
      }
    }
    return std::make_unique<Done>();
  }

  int64_t max_reduction_bytes() const override { return int64_t{256} << 20U; }

 private:
  struct Done : Transfer {
    bool poll() override { return true; }
  };
};

}  // namespace lazyshard
