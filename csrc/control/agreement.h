#pragma once

#include <c10/util/FunctionRef.h>

#include <span>

#include "csrc/control/channel.h"

// Small collectives over the channel. They climb and descend binary trees, so a rank handles at
// most six messages for each, however many ranks there are, and all ranks get the same bits.

namespace lazyshard {

// Each rank has up to three neighbours, so the first has three children and the others two.
int tree_parent(int rank);
std::vector<int> tree_children(int rank, int size);

using Combine = c10::function_ref<void(std::byte* mine, const std::byte* theirs)>;

// Every rank must pass as many bytes. `doing` is as for Watchdog::await.
void all_reduce_bytes(Channel& channel, std::span<std::byte> bytes, Combine combine,
                      std::string_view doing);

template <typename T, typename Op>
void all_reduce(Channel& channel, std::span<T> values, Op op, std::string_view doing) {
  const auto combine = [&](std::byte* mine, const std::byte* theirs) {
    const auto* others = reinterpret_cast<const T*>(theirs);
    std::transform(values.begin(), values.end(), others, reinterpret_cast<T*>(mine), op);
  };
  all_reduce_bytes(channel, std::as_writable_bytes(values), combine, doing);
}

// Overwrites host memory with rank 0's.
void broadcast(Channel& channel, Span bytes, std::string_view doing);

// The text of the lowest rank that has one; empty if none has.
std::string first_text(Channel& channel, const std::string& text);
// The same for one thread of each rank that keeps no order with the others, and for short texts.
// Its wait is no sign of a deadlock, and its timeout does not fail the job. So each series of calls
// has a new `series`, and does not meet what an earlier one has left behind.
std::string first_text_aside(Channel& channel, int64_t series, std::string text);
// Runs `step`, and says which rank could not do `what`, and why. Empty if all could.
std::string first_error(Channel& channel, std::string_view what, c10::function_ref<void()> step);

}  // namespace lazyshard
