#pragma once

#include <c10/core/Allocator.h>
#include <c10/util/FunctionRef.h>

#include "timeline.h"

namespace sim {

c10::Allocator& pinned_allocator();
bool is_pinned(const void* pointer);

// Runs `copy`, which makes `access` to pinned memory, as if it ran only when the host synchronizes
// past `launch`. Until then a destination holds poison, and a source must not change.
void copy_with_pinned(const Launch& launch, const Access& access, c10::function_ref<void()> copy);

// Completes the copies that the host clock has passed.
void settle_pinned_copies();

}  // namespace sim
