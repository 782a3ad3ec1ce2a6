#include "csrc/device/fast_paths.h"

#if __has_include(<torch/csrc/distributed/c10d/NCCLCommon.hpp>)
#include <torch/csrc/distributed/c10d/NCCLCommon.hpp>
using NcclOptions = c10d::NCCLOptions;
#else  // torch 2.15
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using NcclOptions = c10d::ProcessGroupNCCL::Options;
#endif

namespace lazyshard {

// ncclAvg scales each contribution before it adds, so float16 sums do not overflow.
bool can_average(c10d::Backend& backend) { return backend.getBackendName().starts_with("nccl"); }

void prefer_high_priority(c10d::Backend::Options& options) {
  if (auto* nccl = dynamic_cast<NcclOptions*>(&options)) {
    nccl->is_high_priority_stream = true;
  }
}

}  // namespace lazyshard
