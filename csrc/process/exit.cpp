#include "csrc/process/exit.h"

#include <cstdlib>
#include <system_error>
#include <thread>

namespace lazyshard {
namespace {

// exit() has already destroyed this thread's thread-locals, and CUDA's current stream is one.
void run_on_new_thread(int status, void* handler) {
  bool clean = true;
  try {
    std::thread([&] { clean = reinterpret_cast<ExitHandler>(handler)(status != 0); }).join();
  } catch (const std::system_error&) {  // No thread is to be had. The peers will find us gone.
  }
  if (!clean) {
    std::exit(EXIT_FAILURE);  // glibc runs the remaining handlers, with the new status.
  }
}

}  // namespace

// Unlike atexit, on_exit learns the status.
void run_at_exit(ExitHandler handler) {
  on_exit(run_on_new_thread, reinterpret_cast<void*>(handler));
}

}  // namespace lazyshard
