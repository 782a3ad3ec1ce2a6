#pragma once

// LibTorch's modules and optimizers name the archives, whose header brings in all of TorchScript.
// See ATen/ATen.h in this folder.

namespace torch::serialize {
class InputArchive;
class OutputArchive;
}  // namespace torch::serialize
