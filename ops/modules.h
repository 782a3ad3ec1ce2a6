#pragma once

#include "csrc/runtime/setup/model_spec.h"

namespace torch::nn {
class Module;
}
namespace torch::optim {
class Optimizer;
}

// The tensors of LibTorch's modules and optimizers.

namespace lazyshard {

// Each once, with its name in the module tree.
std::vector<NamedTensor> parameters_of(const torch::nn::Module& module);
std::vector<NamedTensor> buffers_of(const torch::nn::Module& module);

std::vector<at::Tensor> tensors_of(const std::vector<NamedTensor>& named);

struct OptimizerTensors {
  std::vector<at::Tensor> parameters;
  std::vector<at::Tensor> states;  // Those of torch::optim's own optimizers.
  std::vector<int64_t> owners;     // Of each state, among the parameters.
};
OptimizerTensors tensors_of(const torch::optim::Optimizer& optimizer);

}  // namespace lazyshard
