#include "csrc/runtime/steps.h"

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/runtime.h"
#include "csrc/runtime/tensors.h"
#include "csrc/tensor/geometry.h"
#include "csrc/util/hash.h"

namespace lazyshard {
namespace {

// Null unless it is sharded on that context.
Shard* shard_on(const Runtime& runtime, const at::Tensor& tensor) {
  const ShardedStorage* storage = ShardedStorage::of(tensor);
  return storage != nullptr && &Runtime::of(*storage) == &runtime ? &storage->shard() : nullptr;
}

// Calls `visit(parameter, state)` for each state that is still there.
template <typename Visit>
void for_each_state(const Step& step, Visit visit) {
  for (size_t index = 0; index < step.states.size(); ++index) {
    if (const at::Tensor state(step.states[index].lock()); state.defined()) {
      visit(step.parameters.at(step.owners.at(index)), state);
    }
  }
}

// The same for each tensor that it uses for that context's parameters. A gradient may be undefined.
template <typename Visit>
void for_each_operand(const Runtime& runtime, const Step& step, Visit visit) {
  for (const at::Tensor& parameter : step.parameters) {
    if (shard_on(runtime, parameter) != nullptr) {
      visit(parameter, /*is_state=*/false);
      visit(parameter.is_leaf() ? parameter.grad() : at::Tensor(), /*is_state=*/false);
    }
  }
  for_each_state(step, [&](const at::Tensor& parameter, const at::Tensor& state) {
    if (shard_on(runtime, parameter) != nullptr) {
      visit(state, /*is_state=*/true);
    }
  });
}

// Of which tensors it uses, and of the step counts.
uint64_t hash_of_step(const Runtime& runtime, const Step& step) {
  uint64_t hash = mix(step.settings, static_cast<uint64_t>(step.keeps_lockstep));
  for_each_operand(runtime, step, [&](const at::Tensor& tensor, bool /*is_state*/) {
    if (const ShardedStorage* storage = ShardedStorage::of(tensor)) {
      hash = mix(hash, storage->shard().id() + 2);
    } else if (tensor.defined() && is_ordinary(tensor) && tensor.dim() == 0 && tensor.is_cpu() &&
               source_of(tensor) == nullptr) {
      hash = mix(hash, fingerprint(tensor));
    } else {
      hash = mix(hash, static_cast<uint64_t>(tensor.defined()));
    }
  });
  return hash;
}

bool may_use_own_values(const Runtime& runtime, const Step& step, bool has_diverged) {
  bool may = false;
  for_each_operand(runtime, step, [&](const at::Tensor& tensor, bool is_state) {
    if (const ShardedStorage* storage = ShardedStorage::of(tensor)) {
      may = may || storage->is_private();
    } else if (tensor.defined()) {
      may = may || !is_state || (has_diverged && tensor.dim() > 0);
    }
  });
  return may;
}

// Whether its gradients are this rank's own: no backward has averaged any since the last step.
bool is_local_step(const Runtime& runtime, const Step& step) {
  bool is_fresh = false;
  bool has_own = false;
  for (const at::Tensor& parameter : step.parameters) {
    if (Shard* shard = shard_on(runtime, parameter)) {
      const int64_t averages = shard->counters->averages;
      is_fresh = std::exchange(shard->grad.stepped_at, averages) != averages || is_fresh;
      has_own = has_own || shard->grad.unsynced || shard->counters->is_uneven ||
                (parameter.is_leaf() && parameter.grad().defined() &&
                 ShardedStorage::of(parameter.grad()) == nullptr);
    }
  }
  return has_own && !is_fresh && !step.has_closure;
}

void warn_of_private(Runtime& runtime, const Step& step) {
  for (const at::Tensor& parameter : step.parameters) {
    if (const Shard* shard = shard_on(runtime, parameter); shard != nullptr && shard->is_private) {
      runtime.privates.warn_of_step(*shard);
      return;
    }
  }
}

}  // namespace

Step::Step(c10::ArrayRef<at::Tensor> parameters, c10::ArrayRef<at::Tensor> states,
           c10::IntArrayRef owners)
    : parameters(parameters.vec()), owners(owners.vec()) {
  for (const at::Tensor& state : states) {
    this->states.emplace_back(state.getIntrusivePtr());
  }
}

bool open_step(Runtime& runtime, const Step& step) {
  const auto held = runtime.lock_to_write();
  const NoDispatchGuard hidden;
  Fences& fences = runtime.fences;
  const bool is_outermost = !fences.in_scope();
  std::vector<bool> flags;
  if (is_outermost) {
    runtime.refuse_capture(runtime.accelerator, "is at", Fences::kStep);
    if (is_local_step(runtime, step) && !runtime.agree_on_write(hash_text(Fences::kStep))) {
      warn_of_private(runtime, step);
      return false;
    }
    append_value(flags, hash_of_step(runtime, step));
    flags.push_back(runtime.privates.has_diverged());
  }
  flags = fences.enter_step(std::move(flags));
  try {
    for (const at::Tensor& parameter : step.parameters) {
      if (Shard* shard = shard_on(runtime, parameter)) {
        shard->init.end_start();
      }
    }
    bool is_refused = false;  // Some state differs between the ranks.
    for_each_state(step, [&](const at::Tensor& parameter, const at::Tensor& state) {
      if (shard_on(runtime, parameter) != nullptr) {
        is_refused = !match_state(parameter, state) || is_refused;
      }
    });
    if (is_outermost) {
      warn_of_private(runtime, step);
      if (step.keeps_lockstep && is_one_value(flags) && !is_refused &&
          !may_use_own_values(runtime, step, flags.back())) {
        fences.begin_lockstep();
      }
    }
  } catch (...) {
    fences.leave_scope(false);
    throw;
  }
  return true;
}

void release_plain_state(const Step& step) {
  for_each_state(step, [](const at::Tensor& parameter, const at::Tensor& state) {
    if (ShardedStorage::of(parameter) == nullptr) {
      unshard_in_place(state);
    }
  });
}

void note_whole_state(const Step& step) {
  for_each_state(step, [](const at::Tensor& parameter, const at::Tensor& state) {
    const ShardedStorage* storage = ShardedStorage::of(parameter);
    if (storage != nullptr && is_ordinary(state) && state.dim() > 0 &&
        state.sizes() == parameter.sizes() && ShardedStorage::of(state) == nullptr) {
      Runtime::of(*storage).privates.note_whole_state(state, storage->shard());
    }
  });
}

}  // namespace lazyshard
