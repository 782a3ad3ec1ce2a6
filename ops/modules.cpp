#include "ops/modules.h"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

namespace lazyshard {
namespace {

namespace optim = torch::optim;

std::vector<NamedTensor> distinct(const torch::OrderedDict<std::string, at::Tensor>& tensors) {
  std::vector<NamedTensor> named;
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const auto& item : tensors) {
    if (item.value().defined() && seen.insert(item.value().unsafeGetTensorImpl()).second) {
      named.push_back({item.key(), item.value()});
    }
  }
  return named;
}

// OptimizerParamState has no way to list them. LBFGS keeps flat, plain ones.
std::vector<at::Tensor> tensors_in(const optim::OptimizerParamState* state) {
  if (const auto* adam = dynamic_cast<const optim::AdamParamState*>(state)) {
    return {adam->exp_avg(), adam->exp_avg_sq(), adam->max_exp_avg_sq()};
  }
  if (const auto* adamw = dynamic_cast<const optim::AdamWParamState*>(state)) {
    return {adamw->exp_avg(), adamw->exp_avg_sq(), adamw->max_exp_avg_sq()};
  }
  if (const auto* sgd = dynamic_cast<const optim::SGDParamState*>(state)) {
    return {sgd->momentum_buffer()};
  }
  if (const auto* rmsprop = dynamic_cast<const optim::RMSpropParamState*>(state)) {
    return {rmsprop->square_avg(), rmsprop->momentum_buffer(), rmsprop->grad_avg()};
  }
  if (const auto* adagrad = dynamic_cast<const optim::AdagradParamState*>(state)) {
    return {adagrad->sum()};
  }
  return {};
}

}  // namespace

std::vector<NamedTensor> parameters_of(const torch::nn::Module& module) {
  return distinct(module.named_parameters());
}

std::vector<NamedTensor> buffers_of(const torch::nn::Module& module) {
  return distinct(module.named_buffers());
}

std::vector<at::Tensor> tensors_of(const std::vector<NamedTensor>& named) {
  std::vector<at::Tensor> tensors;
  std::ranges::transform(named, std::back_inserter(tensors), &NamedTensor::tensor);
  return tensors;
}

OptimizerTensors tensors_of(const optim::Optimizer& optimizer) {
  OptimizerTensors tensors;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    tensors.parameters.insert(tensors.parameters.end(), group.params().begin(),
                              group.params().end());
  }
  for (int64_t index = 0; index < std::ssize(tensors.parameters); ++index) {
    const auto entry = optimizer.state().find(tensors.parameters[index].unsafeGetTensorImpl());
    for (at::Tensor& state :
         tensors_in(entry != optimizer.state().end() ? entry->second.get() : nullptr)) {
      if (state.defined()) {
        tensors.states.push_back(std::move(state));
        tensors.owners.push_back(index);
      }
    }
  }
  return tensors;
}

}  // namespace lazyshard
