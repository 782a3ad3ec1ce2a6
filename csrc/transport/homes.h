#pragma once

#include <span>

#include "csrc/tensor/shard_meta.h"

namespace lazyshard {

// What a whole tensor takes up in a buffer of gathered ones.
inline int64_t gathered_size(const ChunkLayout& layout, c10::ScalarType dtype, c10::Device device) {
  return round_up(layout.padded_numel() * size_of(dtype), alignment_on(device));
}

// The fixed place of one shard.
struct Home {
  at::Tensor chunk;  // This rank's, padding included.
  // Only if peers copy from there: the chunk in mixed precision's dtype, if it has one, and where
  // each rank's two are. The addresses last as long as `chunk`.
  at::Tensor cast{};
  std::vector<std::byte*> chunks{};
  std::vector<std::byte*> casts{};
};

// The memory in which one model's shards live. It is handed out a unit at a time.
class Homes {
 public:
  struct Request {
    int rank;
    c10::Device device;
    bool offloaded;
    int64_t whole_bytes;  // Of the whole model, as gathered_size() counts them.
  };
  struct Member {
    const ChunkLayout* layout;
    c10::ScalarType dtype;
    c10::ScalarType gather_dtype;
  };
  struct OfUnit {
    std::vector<Home> homes;
    at::Tensor view{};  // See GatherLayout::view.
  };
  using Place = std::function<OfUnit(std::span<const Member>)>;

  // Each unit gets a slab that only this rank sees.
  explicit Homes(const Request& request) : request_(request) {}
  // Every rank's chunks lie side by side in one block, so that a read needs no copy.
  Homes(const Request& request, at::Tensor writable, at::Tensor readable)
      : request_(request), writable_(std::move(writable)), readable_(std::move(readable)) {}
  // The transport places each unit, and that is collective.
  Homes(const Request& request, Place place) : request_(request), place_(std::move(place)) {}

  bool has_views() const { return readable_.defined(); }
  OfUnit take(std::span<const Member> members);

  // Why the transport could not reserve any; the same on every rank of the row.
  std::string error;
  // If set, worth calling once every rank has filled its own, to speed up the first read.
  std::function<void()> prefault;

 private:
  Request request_;
  Place place_;
  at::Tensor writable_;
  at::Tensor readable_;
  int64_t taken_ = 0;
};

}  // namespace lazyshard
