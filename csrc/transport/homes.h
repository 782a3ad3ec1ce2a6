#pragma once

#include <span>

#include "csrc/tensor/shard_meta.h"

namespace lazyshard {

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
  };
  struct OfUnit {
    std::vector<at::Tensor> chunks;  // This rank's of each member, padding included.
    at::Tensor view;                 // See GatherLayout::view.
  };

  // Each unit gets a slab that only this rank sees.
  explicit Homes(const Request& request) : request_(request) {}
  // Every rank's chunks lie side by side in one block, so that a read needs no copy.
  Homes(const Request& request, at::Tensor writable, at::Tensor readable)
      : request_(request), writable_(std::move(writable)), readable_(std::move(readable)) {}

  bool has_views() const { return readable_.defined(); }
  OfUnit take(std::span<const Member> members);

  // Why the transport could not reserve any; the same on every rank of the row.
  std::string error;
  // If set, worth calling once every rank has filled its own, to speed up the first read.
  std::function<void()> prefault;

 private:
  Request request_;
  at::Tensor writable_;
  at::Tensor readable_;
  int64_t taken_ = 0;
};

}  // namespace lazyshard
