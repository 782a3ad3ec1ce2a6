#pragma once

#include <c10/util/FunctionRef.h>

#include <span>

#include "csrc/runtime/cast_storage.h"
#include "csrc/tensor/fingerprint.h"

namespace lazyshard {

struct Groups;
struct Runtime;

enum class Reduction { kNone, kNorm, kSum, kMean, kMax, kMin };

// What an op can ask of one rank's runtime for one process group or mesh. Everything sharded over
// that group shares it, with its channels, ids and fences. Each method takes the locks that it
// needs.
class ShardingContext final : public std::enable_shared_from_this<ShardingContext> {
 public:
  using Storages = std::span<ShardedStorage* const>;

  // Collective. With no group, a world of one.
  ShardingContext(const Groups& groups, c10::Device device);
  ~ShardingContext();

  // Among the ranks that split each tensor. See Note [Shards and replicas].
  int rank() const;
  int size() const;
  // This rank's number in the whole job, for errors.
  int global_rank() const;
  // Whether this thread is in a collective scope, and in one where all ranks run the same ops.
  bool in_scope() const;
  bool in_lockstep() const;

  // Reads. Any rank may make them alone, on any thread.
  void pin(PinnableStorage& storage, ShardedStorage& source, c10::ScalarType dtype, bool writable);
  void unpin(PinnableStorage& storage, ShardedStorage& source);
  // After an op on a device, which may have shown the host what it read. Throws if a failure may
  // have left that stale. `had_failed` is what has_failed() said before the pin.
  void confirm_reads(bool had_failed) const;
  bool has_failed() const;
  c10::intrusive_ptr<CastStorage> cast(ShardedStorage& source, c10::ScalarType dtype, bool follows);
  void make_plain(CastStorage& cast);
  // The whole tensor in a new flat buffer, in memory order.
  at::Tensor copy_of(ShardedStorage& storage);
  // Some ranges of it, end to end and as `dtype`, or nothing if it is better pinned. The first is a
  // quick test of whether to ask. See Note [Row reads].
  bool may_read_rows(ShardedStorage& storage);
  at::Tensor read_rows(ShardedStorage& storage, c10::ArrayRef<ElementRange> ranges,
                       c10::ScalarType dtype);
  std::vector<Statistic> norms(Storages storages, double order);
  // Throws unless every owner has made the same writes to `storages`.
  void verify(Storages storages);
  void record_stream(ShardedStorage& storage, c10::Stream stream);

  // Whether every rank is about to run `op` on `storages` with these operands. It may wait for them
  // a while. One that `scales` gradients is trusted to be alike. See Note [Private tensors].
  bool agrees_on(Storages storages, std::string_view op, OperandHashes& operands,
                 bool scales = false);
  // A write by this rank alone. `value` is whole, flat and not used again; undefined for zeros.
  void write_privately(ShardedStorage& target, at::Tensor value, bool was_offered);

  // Writes. Every rank must make the same; `op` must be a lasting string. A private target stays
  // so.
  at::Tensor create(std::shared_ptr<Shard> shard, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                    std::string_view op, const OperandHashes& operands = OperandHashes(),
                    size_t item = 0);
  void write(Storages targets, std::string_view op, const OperandHashes& operands,
             c10::function_ref<void()> body);

  // Before a write to a private gradient. If all ranks have just zeroed it, the shards get that.
  void share_zeros(ShardedStorage* target);
  // After a write that has replaced all its values.
  void end_privacy(ShardedStorage& target);
  // After `create` in a scope. Out of lockstep, only a fence can free what is made there.
  void count_temporaries(int64_t bytes);

  // Collective, inside a scope. Each whole tensor reduced to a number. `order` is for a norm.
  std::vector<Statistic> reduce(std::string_view op, Storages storages, Reduction reduction,
                                double order);
  // Collective. The largest `value` of any rank that splits these tensors.
  float max_over_ranks(std::string_view op, float value);

  // The parts behind all that. Only the runtime's own files can see inside.
  Runtime& runtime() const { return *runtime_; }

 private:
  const std::unique_ptr<Runtime> runtime_;
};

}  // namespace lazyshard
