// Stands in for nccl.cpp where NCCL's and CUDA's headers are missing, or torch has no CUDA.

#include "csrc/device/backend_options.h"
#include "csrc/device/cuda/nccl_variables.h"

namespace lazyshard {

compat::OptionsPtr high_priority_copy(const c10d::Backend::Options& /*options*/) { return {}; }

bool shares_abort_with_splits(const c10d::Backend::Options& options) {
  return options.backend.starts_with("nccl") && split_share_variable().value_or(false);
}

}  // namespace lazyshard
