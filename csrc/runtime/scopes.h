#pragma once

#include <unordered_set>

#include "csrc/compat/c10d_fwd.h"
#include "csrc/runtime/context.h"
#include "csrc/runtime/steps.h"

// Parts of a program that all ranks run together, across every context of the process. They are
// pairs of calls, not guards, so that Python can open and close them.

namespace lazyshard {

constexpr std::string_view kCollectiveTopic = "lazyshard.collective()";
constexpr std::string_view kLoadTopic = "a load or a similar write";

// A collective scope on the contexts of the sharded tensors among `tensors`.
void enter_scope(std::string_view topic, c10::ArrayRef<at::Tensor> tensors);
// A collective scope on every context.
void enter_scope(std::string_view topic);
// The scope of an optimizer's step. Returns whether it is in lockstep on every context.
bool enter_step(Step step);
// Closes this thread's innermost scope.
void leave_scope(bool completed);

// Steps out of all of this thread's scopes, as for an optimizer's closure, and back in.
void suspend_scopes();
void resume_scopes(bool completed);

// Runs `body`, then `close` with whether it completed.
void run_then_close(c10::function_ref<void()> body, void (*close)(bool));

// Collective. A fence, and then the text of the lowest rank that has one.
std::string first_text_at(ShardingContext& context, const std::string& topic,
                          const std::string& text);

// A call of one of the program's own collectives, or a send or a receive, for as long as it lives.
// See Note [The program's own collectives] and Note [Offers].
class ProgramsCall {
 public:
  enum class Kind : uint8_t { kCollective, kPointToPoint };

  ProgramsCall(c10d::ProcessGroup& group, std::string_view op, Kind kind, bool on_device);
  ~ProgramsCall();
  ProgramsCall(const ProgramsCall&) = delete;
  ProgramsCall& operator=(const ProgramsCall&) = delete;

  static bool is_running();  // On this thread.

 private:
  ProgramsCall();

  std::vector<std::shared_ptr<ShardingContext>> suspended_;
};

void after_collective(const c10d::ProcessGroup& group, std::string_view op, bool blocks,
                      const c10::intrusive_ptr<c10d::Work>& work);

// One outermost backward(), as the program describes it.
struct Backward {
  using Set = std::unordered_set<const c10::TensorImpl*>;
  using Visit = std::function<void(const std::vector<at::Tensor>& parameters)>;
  using Unwrap = std::function<at::Tensor(const at::Tensor& wrapper, const at::Tensor& grad)>;

  c10::ArrayRef<at::Tensor> roots;
  Set local{};    // Parameters under no_sync, whose gradients stay dense and this rank's own.
  Set stepped{};  // Parameters that `step` may update, and free the gradients of, along the way.
  Visit step{};
  bool is_alone = false;   // It averages nothing, and waits for nobody.
  bool is_uneven = false;  // Some ranks have joined, and will neither clip nor step.
  Unwrap unwrap{};         // A wrapper's gradient as its carrier's. See Note [Wrappers].
  Visit wrap{};            // Moves the carriers' `.grad` to these wrappers.
};

// A BackwardPass on every context that has parameters, unless it is alone. One thread at a time.
void begin_backward(Backward backward);
void end_backward(bool completed);
// How many of this thread's have begun and not ended.
int64_t count_open_backwards();

}  // namespace lazyshard
