#pragma once

#include "csrc/runtime/gather/prefetcher.h"
#include "csrc/runtime/private_values.h"
#include "csrc/runtime/sharded_storage.h"
#include "csrc/store/release_vote.h"

namespace lazyshard {

// Gives lazy storages their data while ops read them: in place, in the gather cache, or in a copy
// of their own. The context's lock guards it.
class Pins {
 public:
  Pins(const Channel& channel, Gathers& gathers, Prefetcher& prefetcher, ReleaseVote& release_vote,
       const PrivateValues& privates)
      : channel_(channel),
        gathers_(gathers),
        prefetcher_(prefetcher),
        release_vote_(release_vote),
        privates_(privates) {}

  // Gives `storage` the elements of `shard`, as `dtype`, until the matching unpin. A `writable` pin
  // is a scratch copy, which follows writes for the sake of raw pointers into it.
  void pin(PinnableStorage& storage, Shard& shard, c10::ScalarType dtype, bool writable);
  static void unpin(PinnableStorage& storage, Shard& shard);
  // The generation and a hash of a writable pin's copy.
  static std::pair<int64_t, uint64_t> state_of_copy(const PinnableStorage& storage);

  // The whole tensor in a new flat buffer, in memory order.
  at::Tensor copy_of(Shard& shard);

  // See Note [Row reads]. The second gives nothing if a pin of the whole should follow.
  bool may_read_rows(const Shard& shard) const;
  at::Tensor read_rows(Shard& shard, c10::ArrayRef<ElementRange> ranges, c10::ScalarType dtype);

  // Whether a read finds all of `shard` on this rank, at an address that it keeps.
  bool stays_in_place(const Shard& shard) const {
    return channel_.size() == 1 && gathers_.can_view(shard) && !shard.is_private;
  }
  // The same for a pin of `storage`.
  bool keeps_address(const PinnableStorage& storage, const Shard& shard) const {
    return storage.is_plain() || (!storage.copy_.defined() && stays_in_place(shard));
  }

  // Brings a writable pin up to date. In a scope no rank may read alone, so there another thread's
  // waits until the scope's end, which takes the list and calls this again.
  void after_write(ShardedStorage& storage, bool in_scope);
  std::vector<c10::intrusive_ptr<ShardedStorage>> take_written_while_held() {
    return std::exchange(written_while_held_, {});
  }

  void end_epoch();

 private:
  // Where a whole tensor is, in shard order.
  struct Source {
    std::byte* data;
    c10::ScalarType dtype;
    Unit* unit = nullptr;  // Acquired, if it is in the cache.
    at::Tensor own{};      // Defined if it is in a buffer of its own.
  };

  void note_use(Shard& shard);
  int64_t visit_of(const Shard& shard);
  Source find(Shard& shard, c10::ScalarType dtype);
  Source read_alone(Shard& shard, bool keeps);
  static Source in_view(const Shard& shard);
  static at::Tensor copy_from(const Source& source, const Shard& shard, c10::ScalarType dtype);
  void attach(PinnableStorage& storage, Shard& shard, c10::ScalarType dtype, bool writable);
  void refresh(PinnableStorage& storage, Shard& shard, c10::ScalarType dtype);
  void count_view(Unit* unit);

  const Channel& channel_;
  Gathers& gathers_;
  Prefetcher& prefetcher_;
  ReleaseVote& release_vote_;
  const PrivateValues& privates_;
  Unit* viewed_ = nullptr;
  int64_t epochs_ = 0;
  bool has_voted_ = false;
  std::vector<c10::intrusive_ptr<ShardedStorage>> written_while_held_;
};

}  // namespace lazyshard
