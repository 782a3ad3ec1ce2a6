#include "dispatch/run.h"

#include "dispatch/casts.h"
#include "dispatch/handlers/handlers.h"
#include "dispatch/lookup_backward.h"
#include "dispatch/rows.h"
#include "dispatch/whole_tensors.h"

namespace lazyshard {
namespace {

// Refuses a read of what was never initialized, and remembers what the op is about to overwrite.
class InitCheck {
 public:
  InitCheck(const Call& call, const Operands& operands) {
    if (!operands.may_be_uninitialized || !call.rule.handler.uses_values) {
      return;
    }
    call.for_each_tensor([&](const TensorArgument& argument, const at::Tensor& tensor) {
      if (ShardedStorage::of(tensor) == nullptr) {
        return;
      }
      if (call.rule.overwrites && call.writes(argument)) {
        confirm_start(*ShardedStorage::of(tensor));
        overwritten_.push_back(tensor);
      } else {
        check_initialized(tensor);
      }
    });
  }

  void mark_written() const { std::ranges::for_each(overwritten_, mark_initialized); }

 private:
  std::vector<at::Tensor> overwritten_;
};

void run_handler(const Call& call, const Operands& operands) {
  const Handler& handler = call.rule.handler;
  const bool resolves = operands.casts && handler.casts != Handler::Casts::kLeftLazy;
  const std::vector<Pin> casts =
      resolves ? resolve_casts(call, /*may_keep=*/handler.casts == Handler::Casts::kMadePlain)
               : std::vector<Pin>();
  if (operands.sharded > 0 || (operands.casts && !resolves)) {
    handler.run(call, operands);
  } else {  // Every operand has its data.
    run_view(call, operands);
  }
  std::ranges::for_each(casts, &Pin::confirm);
}

void run_on_rows(const Call& call) {
  note_bags(call);
  const auto contexts = replace_with_rows(call);
  run_handler(call, Operands(call));
  for (const auto& context : contexts) {
    context->confirm_reads(/*had_failed=*/false);
  }
}

}  // namespace

void run_sharded(const Call& call) {
  const Operands operands(call);
  const InitCheck init(call, operands);
  if (operands.in_part && call.rule.may_read_rows && !operands.writes) {
    run_on_rows(call);
  } else {
    run_handler(call, operands);
  }
  init.mark_written();
}

void run_above_key(const Call& call) {
  resolve_casts(call, /*may_keep=*/true);
  if (const Operands operands(call); operands.sharded > 0) {
    const InitCheck init(call, operands);
    run_on_copies(call, Copy::kAll);
    init.mark_written();
  } else {
    call.run();
  }
}

}  // namespace lazyshard
