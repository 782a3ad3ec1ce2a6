#pragma once

namespace lazyshard {

// Throws to end a wait. `signalled` says whether SIGINT has come since the last call, for a host
// language that handles signals on its main thread alone.
using InterruptCheck = void (*)(bool signalled);

// Without one, SIGINT does whatever the program has arranged, by default ending the process.
void set_interrupt_check(InterruptCheck check);

// Long waits call this a few times a second.
void throw_if_interrupted();
// Whether a SIGINT has come that should not wait for the next of those calls.
bool was_signalled();

// True while this thread runs the program's signal handlers, in the middle of a wait.
bool is_in_signal_handler();

}  // namespace lazyshard
