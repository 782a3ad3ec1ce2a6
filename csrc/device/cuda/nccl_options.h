#pragma once

#if __has_include(<torch/csrc/distributed/c10d/NCCLCommon.hpp>)
#include <torch/csrc/distributed/c10d/NCCLCommon.hpp>
namespace lazyshard {
using NcclOptions = c10d::NCCLOptions;
}
#else  // Up to torch 2.15.
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
namespace lazyshard {
using NcclOptions = c10d::ProcessGroupNCCL::Options;
}
#endif
