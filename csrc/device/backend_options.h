#pragma once

#include "csrc/compat/c10d.h"

namespace lazyshard {

// A copy of `options` for a communicator whose kernels run ahead of the training's. Null if there
// is no such setting for their backend. cuda/ has it for NCCL.
compat::OptionsPtr high_priority_copy(const c10d::Backend::Options& options);

// Whether aborting a split of a backend with these options aborts that backend too.
bool shares_abort_with_splits(const c10d::Backend::Options& options);

}  // namespace lazyshard
