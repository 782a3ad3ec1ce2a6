#include "csrc/device/backend_options.h"
#include "csrc/device/cuda/nccl_options.h"
#include "csrc/device/cuda/nccl_variables.h"

namespace lazyshard {

compat::OptionsPtr high_priority_copy(const c10d::Backend::Options& options) {
  const auto* nccl = dynamic_cast<const NcclOptions*>(&options);
  if (nccl == nullptr) {
    return {};
  }
  compat::OptionsPtr copy = compat::virtual_clone(options);
  if (!copy) {
    // The options embed NCCL's configuration, which grows from one release of NCCL to the next.
    TORCH_CHECK(
        nccl->config.size == sizeof(ncclConfig_t),
        "lazyshard: it was compiled with the nccl.h of another NCCL release than torch was. "
        "Install the NCCL that this torch asks for and run `python -m lazyshard.build --force`, "
        "or use torch 2.14 or later.");
    copy = c10::make_intrusive<NcclOptions>(*nccl);
  }
  static_cast<NcclOptions&>(*copy).is_high_priority_stream = true;
  return copy;
}

bool shares_abort_with_splits(const c10d::Backend::Options& options) {
  const auto* nccl = dynamic_cast<const NcclOptions*>(&options);
  return nccl != nullptr && split_share_variable().value_or(nccl->config.splitShare == 1);
}

}  // namespace lazyshard
