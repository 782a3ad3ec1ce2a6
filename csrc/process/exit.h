#pragma once

namespace lazyshard {

// `failing` says that the exit status is an error. Returning false makes it one.
using ExitHandler = bool (*)(bool failing);

// Runs `handler` when the process calls exit(), on a thread of its own.
void run_at_exit(ExitHandler handler);

}  // namespace lazyshard
