#include "csrc/runtime/scopes.h"

#include "csrc/runtime/reduce/backward_pass.h"
#include "csrc/runtime/reduce/reach.h"
#include "csrc/runtime/registry.h"

namespace lazyshard {
namespace {

struct Scope {
  std::string_view topic;
  std::vector<std::shared_ptr<ShardingContext>> contexts;
  std::shared_ptr<const Step> step{};
};

thread_local int running_calls = 0;
thread_local std::vector<Scope> open_scopes;
thread_local std::vector<std::vector<Scope>> suspended_scopes;
thread_local std::vector<std::vector<std::unique_ptr<BackwardPass>>> open_passes;

// Calls `step` on every item even if one throws, then throws the first error.
template <typename Items, typename Step>
void for_all(Items& items, Step step) {
  std::exception_ptr first;
  for (auto& item : items) {
    try {
      step(item);
    } catch (...) {
      first = first ? first : std::current_exception();
    }
  }
  if (first) {
    std::rethrow_exception(first);
  }
}

void open_scope(const Scope& scope) {
  open_scopes.push_back({scope.topic, {}, scope.step});
  try {
    for (const auto& context : scope.contexts) {
      if (!scope.step) {
        context->runtime().fences.enter_scope(scope.topic);
      } else if (!open_step(context->runtime(), *scope.step)) {
        continue;
      }
      open_scopes.back().contexts.push_back(context);
    }
  } catch (...) {
    leave_scope(false);
    throw;
  }
}

Scope scope_over(std::string_view topic, c10::ArrayRef<at::Tensor> tensors) {
  Scope scope{topic, {}};
  for (const at::Tensor& tensor : tensors) {
    const ShardedStorage* storage = ShardedStorage::of(tensor);
    if (storage != nullptr &&
        std::ranges::find(scope.contexts, &storage->context(),
                          &std::shared_ptr<ShardingContext>::get) == scope.contexts.end()) {
      scope.contexts.push_back(storage->context().shared_from_this());
    }
  }
  return scope;
}

}  // namespace

void enter_scope(std::string_view topic, c10::ArrayRef<at::Tensor> tensors) {
  open_scope(scope_over(topic, tensors));
}

bool enter_step(Step step) {
  release_plain_state(step);
  Scope scope = scope_over(Fences::kStep, step.parameters);
  scope.step = std::make_shared<Step>(std::move(step));
  open_scope(scope);
  return std::ranges::all_of(scope.contexts, &ShardingContext::in_lockstep);
}

void enter_scope(std::string_view topic) {
  Scope scope{topic, working_contexts()};
  check_for_broken_rules();
  std::erase_if(scope.contexts,
                [](const auto& context) { return context->runtime().store.empty(); });
  open_scope(scope);
}

void leave_scope(bool completed) {
  TORCH_CHECK(!open_scopes.empty(), "lazyshard: there is no collective scope to leave.");
  const Scope scope = std::move(open_scopes.back());
  open_scopes.pop_back();
  for_all(scope.contexts,
          [&](const auto& context) { context->runtime().fences.leave_scope(completed); });
}

void run_then_close(c10::function_ref<void()> body, void (*close)(bool)) {
  try {
    body();
  } catch (...) {
    close(false);
    throw;
  }
  close(true);
}

std::string first_text_at(ShardingContext& context, const std::string& topic,
                          const std::string& text) {
  Runtime& runtime = context.runtime();
  const auto held = runtime.lock_to_write();
  runtime.fences.check_in(topic);
  return runtime.mesh.first_text(text);
}

ProgramsCall::ProgramsCall() { ++running_calls; }

bool ProgramsCall::is_running() { return running_calls > 0; }

// It delegates, so that the destructor runs if this throws.
ProgramsCall::ProgramsCall(c10d::ProcessGroup& group, std::string_view op, Kind kind,
                           bool on_device)
    : ProgramsCall() {
  const bool is_collective = kind == Kind::kCollective;
  const auto ranks = [&] { return global_ranks_of(group); };
  for (const auto& context : working_contexts(kReadable)) {  // A failed one may have offers open.
    Runtime& runtime = context->runtime();
    if (is_collective && !runtime.watchdog.failed()) {
      runtime.fences.before_collective(op, ranks);
    }
    if (group.getSize() == 1) {
      continue;
    }
    const bool is_of_all =
        is_collective && group.getSize() >= runtime.mesh.size() && runtime.mesh.is_within(ranks());
    if (is_of_all && runtime.mesh.order().is_fence_thread()) {
      runtime.mesh.write_offers().count_collective();
    } else if (!is_collective) {
      runtime.mesh.write_offers().note_point_to_point();
    }
    if (on_device) {
      suspended_.push_back(context);
      runtime.mesh.offers().suspend(is_of_all);
    } else if (is_collective && runtime.mesh.order().is_fence_thread()) {
      runtime.mesh.offers().count_progress(is_of_all);  // Another thread's keep their own time.
    }
  }
}

ProgramsCall::~ProgramsCall() {
  --running_calls;
  for (const auto& context : suspended_) {
    context->runtime().mesh.offers().end_suspension();
  }
}

void after_collective(const c10d::ProcessGroup& group, std::string_view op, bool blocks,
                      const c10::intrusive_ptr<c10d::Work>& work) {
  CollectiveOrder::note(group.getGroupName(), op, blocks, work);
}

void suspend_scopes() {
  std::vector<Scope> scopes = open_scopes;
  try {
    for_all(scopes, [](const Scope&) { leave_scope(true); });
  } catch (...) {
    open_scopes.resize(scopes.size());
    throw;
  }
  suspended_scopes.push_back(std::move(scopes));
}

void resume_scopes(bool completed) {
  const std::vector<Scope> scopes = std::move(suspended_scopes.back());
  suspended_scopes.pop_back();
  try {
    for (size_t index = 0; completed && index < scopes.size(); ++index) {
      open_scope(scopes[index]);
    }
  } catch (...) {
    open_scopes.resize(scopes.size());
    throw;
  }
  open_scopes.resize(scopes.size());  // Empty ones, for the callers that are unwinding to close.
}

int64_t count_open_backwards() { return std::ssize(open_passes); }

void begin_backward(Backward backward) {
  add_unsynced(backward.local);
  suspend_scopes();
  std::vector<std::unique_ptr<BackwardPass>> passes;
  try {
    const auto contexts = working_contexts();
    check_for_broken_rules();
    for (const auto& context : contexts) {
      const Runtime& runtime = context->runtime();
      if (backward.is_alone) {
        begin_alone(context->runtime(), backward);
      } else if (!runtime.parameters.entries().empty() || !runtime.replicas.entries().empty()) {
        passes.push_back(std::make_unique<BackwardPass>(context, backward));
      }
    }
  } catch (...) {
    resume_scopes(false);
    throw;
  }
  open_passes.push_back(std::move(passes));
}

void end_backward(bool completed) {
  const std::vector<std::unique_ptr<BackwardPass>> passes = std::move(open_passes.back());
  open_passes.pop_back();
  try {
    for_all(passes, [&](const auto& pass) { pass->finish(completed); });
    std::ranges::for_each(passes, &BackwardPass::wrap_gradients);
    std::ranges::for_each(passes, &BackwardPass::run_hooks);
  } catch (...) {
    resume_scopes(false);
    if (completed) {  // Otherwise the backward's own error says more.
      throw;
    }
    return;
  }
  resume_scopes(completed);
}

}  // namespace lazyshard
