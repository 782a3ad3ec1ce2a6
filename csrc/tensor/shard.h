#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "csrc/device/memory.h"
#include "csrc/device/streams.h"
#include "csrc/tensor/chunk_layout.h"
#include "csrc/tensor/counters.h"

namespace lazyshard {

struct Unit;  // Opaque here: only the runtime looks inside.

// A shard's place in its history of writes. `history` hashes which writes those were and their
// operands, so ranks that made different ones do not read each other's data. See Note
// [Fingerprints].
struct Stamp {
  int64_t version = 0;
  uint64_t history = 0;
  bool operator==(const Stamp&) const = default;
};

struct Content {
  Stamp stamp;
  at::Tensor data;  // This rank's elements, flat.
  StreamPoint written;
  int64_t device_hashes = 0;  // How many the Ledger had been given when it was written.
};

// One rank's part of one sharded tensor. It outlives the tensor, since peers may still read it.
// The Ledger changes it; see Note [Versions and fences].
struct Shard {
  // `data` is on the tensor's `device`, or on the host if it is offloaded.
  Shard(std::string name, ChunkLayout layout, at::Tensor data, c10::Device device,
        std::shared_ptr<Counters> counters)
      : name(std::move(name)),
        layout(std::move(layout)),
        dtype(data.scalar_type()),
        device(device),
        offloaded(data.device() != device),
        itemsize(data.element_size()),
        counters(std::move(counters)),
        now{{}, std::move(data), nullptr} {}

  int64_t whole_bytes() const { return layout.numel() * itemsize; }
  int64_t chunk_bytes() const { return layout.chunk() * itemsize; }
  // Where `rank`'s elements lie in a whole tensor of dtype `as`.
  Span part_of(std::byte* whole, int rank, c10::ScalarType as) const {
    return {whole + layout.begin(rank) * size_of(as), layout.length(rank) * size_of(as)};
  }
  // True if no rank has written it since the last fence, so that every `home` is current.
  bool is_settled() const { return now.stamp.version == settled_version; }

  // Training has begun.
  void end_start() { starting = starting && unfilled; }

  const std::string name;
  const ChunkLayout layout;
  const c10::ScalarType dtype;
  const c10::Device device;
  const bool offloaded;
  const int64_t itemsize;
  std::shared_ptr<Counters> counters;

  int64_t id = -1;
  Content now;
  std::vector<Content> retired;
  at::Tensor home;  // Where the data returns at each fence, if a unit keeps a place for it.
  int64_t settled_version = 0;
  uint64_t history_before = 0;  // Before the write that is going on.
  int64_t edition = 0;          // This rank's own count. A copy from another edition is stale.
  bool writing = false;
  bool read = false;       // A peer may still be reading `now`, even inside a collective scope.
  bool temporary = false;  // Made in the current collective scope.
  std::atomic<bool> freed = false;  // This rank's tensor is gone.

  bool unfilled = false;   // See filling.h.
  at::Tensor filled;       // Marks, while it is partly filled.
  bool starting = false;   // It came from the meta device, and training has not begun.
  bool has_run = false;    // A forward has begun since.
  bool overruled = false;  // Meanwhile it got the first rank's values in place of this one's.
  std::atomic<bool> follows_origin = false;  // Each read checks it. See origins.h.

  Unit* unit = nullptr;       // What it is gathered with, if anything.
  size_t seat = 0;            // Its index among that unit's members.
  bool used = false;          // An op has read it since the last backward,
  int64_t first_use = 0;      // and when the first did.
  bool read_in_full = false;  // An op has read it, and not a cast of it, since the last backward.
  c10::ScalarType wanted_as = dtype;   // The dtype that serves its readers.
  c10::ScalarType reduced_as = dtype;  // The dtype in which its gradient travels.
  bool unsynced = false;  // A backward under no_sync has left it a gradient of this rank alone.
  std::optional<bool> comes_late;  // Whether its gradient has ever come in several parts.
  bool tied = false;               // Several parameters are views of it.
  bool grad_is_aliased = false;    // Its `.grad` is plain, and another tensor shows that memory.
  bool is_gradient = false;
  std::optional<double> norm;  // The whole tensor's 2-norm, while it is known.
};

using ShardPtr = std::shared_ptr<Shard>;

}  // namespace lazyshard
