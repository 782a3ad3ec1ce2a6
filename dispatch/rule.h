#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "csrc/runtime/context.h"

// Note [Which ops run on shards]
// An op is a write only if an operand that it writes is sharded. Reads may happen on one rank
// alone, so outside a collective scope they gather and give plain results.
//
//                  outside a scope                     inside one
//   view           lazy                                lazy
//   *_like         plain, nothing gathered             sharded
//   pointwise      gathered                            on shards, if no operand is a plain array
//   norm           from the owners' partial results    partial, then all-reduce (sum, max... too)
//   other read     gathered, or the rows that it needs  gathered
//   pointwise write  on shards; plain operands are sliced. See Note [Fingerprints]
//   other write      on a gathered copy, of which each rank keeps its part
//
// What writes or makes a shard needs every rank. Without them the op runs on whole tensors, and
// what it writes becomes private. See Note [Private tensors].

namespace lazyshard {

enum class Kind {
  kView,       // Shares the storage, and never sees the fallback.
  kMetadata,   // Looks at shapes and options only.
  kPointwise,  // _foreach and fused optimizer ops too.
  kCast,       // Pointwise, or lazy under autocast.
  kReduction,
  kConcatenation,
  kSet,
  kResize,
  kRecordStream,
  kCommunication,  // Keeps using its operands after it returns.
  kOther,
};

// An op that picks rows of one operand by the values of another. See Note [Row reads].
struct Lookup {
  enum class By : uint8_t { kIndices, kGroupEnds };

  size_t table;
  size_t picks;
  By by;
};

class Call;
struct Operands;

// What runs an op when an operand is sharded, and what must be done first.
struct Handler {
  // What becomes of lazy casts among the operands. See Note [Lazy casts].
  enum class Casts { kLeftLazy, kPinned, kMadePlain };

  void (*run)(const Call&, const Operands&);
  Casts casts = Casts::kPinned;
  bool uses_values = true;  // If so, it may not read what was never initialized.
};

// A tensor, optional tensor or list of either in an op's schema.
struct TensorArgument {
  size_t index;
  bool written;
  bool elementwise;  // Its elements line up with those of the other elementwise operands.
};

// How one op treats sharded operands. It is worked out once, from the schema and a few tables.
struct Rule {
  explicit Rule(const c10::OperatorHandle& op);

  std::optional<size_t> find(std::string_view argument) const;

  c10::OperatorHandle op;
  std::string_view name;  // Lasts as long as the process.
  const c10::FunctionSchema* schema;
  Kind kind = Kind::kOther;
  Handler handler{};
  Reduction reduction = Reduction::kNone;
  std::vector<TensorArgument> tensors;
  bool is_aten = false;
  bool per_item = false;       // Item i of each list depends only on item i of the others.
  bool ignores_input = false;  // A fill, or a *_like: the old values of `self` do not matter.
  bool overwrites = false;     // The old values of what it writes do not matter.
  bool zeroes = false;
  bool may_read_rows = false;  // It sees nothing of its operands' storages but their elements.
  std::optional<Lookup> lookup;
  std::optional<size_t> writes_only_if;  // A flag without which nothing is written.
  std::optional<size_t> overflow_flag;   // A plain tensor that any rank may raise for all.
};

// Composite ops that read their operands' memory without dispatching first.
bool reads_before_dispatch(const c10::OperatorHandle& op);

}  // namespace lazyshard
