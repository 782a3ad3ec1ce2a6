#include "csrc/process/interrupts.h"

#include <c10/util/ScopeExit.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <mutex>

namespace lazyshard {
namespace {

using SignalHandler = void (*)(int);

std::atomic<InterruptCheck> interrupt_check = nullptr;
std::atomic<SignalHandler> programs_handler = nullptr;
std::atomic<std::chrono::steady_clock::time_point> last_signal;
thread_local int handler_depth = 0;

void note_signal(int number) {
  last_signal = std::chrono::steady_clock::now();
  programs_handler.load()(number);
}

// Stands in front of the program's handler, again if the program has installed another since.
void watch_for_signals() {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  struct sigaction action {};
  sigaction(SIGINT, nullptr, &action);
  const SignalHandler handler = action.sa_handler;
  const bool is_known = programs_handler == nullptr || programs_handler == handler;
  // A handler that is not the first one seen may itself lead back to ours.
  if ((action.sa_flags & SA_SIGINFO) == 0 && handler != SIG_DFL && handler != SIG_IGN && is_known) {
    programs_handler = handler;
    action.sa_handler = note_signal;
    sigaction(SIGINT, &action, nullptr);
  }
}

}  // namespace

void set_interrupt_check(InterruptCheck check) { interrupt_check = check; }

bool was_signalled() {
  if (interrupt_check == nullptr) {
    return false;
  }
  watch_for_signals();
  return last_signal.load() != std::chrono::steady_clock::time_point();
}

bool is_in_signal_handler() { return handler_depth > 0; }

void throw_if_interrupted() {
  if (const InterruptCheck check = interrupt_check) {
    watch_for_signals();
    // An older signal was meant for something else, which has dealt with it.
    constexpr std::chrono::milliseconds kRecent{500};
    ++handler_depth;
    const auto done = c10::make_scope_exit([] { --handler_depth; });
    check(std::chrono::steady_clock::now() - last_signal.exchange({}) < kRecent);
  }
}

}  // namespace lazyshard
