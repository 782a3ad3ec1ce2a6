// Stands in for nccl.cpp where NCCL's and CUDA's headers are missing, or torch has no CUDA.

#include "csrc/device/backend_options.h"

namespace lazyshard {

compat::OptionsPtr high_priority_copy(const c10d::Backend::Options& /*options*/) { return {}; }

}  // namespace lazyshard
