#include "csrc/transport/gloo_backend.h"

#include <ATen/ops/full.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <numeric>
#include <random>

namespace lazyshard {
namespace {

BackendPtr backend_for(c10d::ProcessGroup& group, c10::Device device) {
  const auto types = group.getDeviceTypes();
  const bool served = std::any_of(types.begin(), types.end(),
                                  [&](c10::Device type) { return type.type() == device.type(); });
  return served ? group.getBackend(device.type()) : BackendPtr();
}

}  // namespace

GroupPtr make_gloo_group(const StorePtr& store, int rank, int size) {
  auto group = c10::make_intrusive<c10d::ProcessGroup>(store, rank, size);
  const BackendPtr backend = c10::make_intrusive<c10d::ProcessGroupGloo>(
      store, rank, size, c10d::ProcessGroupGloo::Options::create_default());
  group->setDefaultBackend(c10d::ProcessGroup::BackendType::GLOO);
  group->setBackend(c10::DeviceType::CPU, c10d::ProcessGroup::BackendType::GLOO, backend);
  return group;
}

StorePtr fresh_store(c10d::ProcessGroup& group, c10::Device device) {
  BackendPtr backend = backend_for(group, at::kCPU);
  if (backend) {
    device = at::kCPU;
  } else {
    backend = backend_for(group, device);
  }
  TORCH_CHECK(backend, "lazyshard: the tensors of rank ", group.getRank(), " are on ", device,
              ", which the process group does not serve. Move them to its device first.");
  std::random_device random;
  const int64_t mine = (int64_t{random()} << 30U) ^ random();
  std::vector<at::Tensor> nonce{at::full({1}, mine, at::TensorOptions(device).dtype(at::kLong))};
  backend->broadcast(nonce)->wait();
  return c10::make_intrusive<c10d::PrefixStore>(c10::str("lazyshard/", nonce[0].item<int64_t>()),
                                                group.getStore());
}

BackendPtr private_gloo(c10d::ProcessGroup& group, const StorePtr& store) {
  using Options = c10d::ProcessGroupGloo::Options;
  const BackendPtr theirs = backend_for(group, at::kCPU);
  auto options = Options::create(timeout_of(group));
  if (auto* gloo = dynamic_cast<c10d::ProcessGroupGloo*>(theirs.get())) {
    options->devices = {gloo->getOptions()->devices.front()};
  } else {
    options->devices = {Options::create_default()->devices.front()};
  }
  options->threads = 1;
  return c10::make_intrusive<c10d::ProcessGroupGloo>(store, group.getRank(), group.getSize(),
                                                     options);
}

BackendPtr private_backend(c10d::ProcessGroup& group, c10::Device device, const StorePtr& store) {
  const BackendPtr backend = backend_for(group, device);
  TORCH_CHECK(backend && backend->supportsSplitting(),
              "lazyshard: the process group has no backend for ", device,
              " that can be split. Use one that can, such as nccl or gloo.");
  if (!device.is_cpu() && !backend->getBoundDeviceId()) {
    backend->setBoundDeviceId(device);  // NCCL splits only a communicator that knows its device.
    backend->eagerConnectSingleDevice(device);
  }
  std::vector<int> everyone(group.getSize());
  std::iota(everyone.begin(), everyone.end(), 0);
  return backend->split(store, everyone, backend->getBackendOptions()->clone());
}

std::chrono::milliseconds timeout_of(c10d::ProcessGroup& group) {
  try {
    return group.getDefaultBackend()->getBackendOptions()->timeout;
  } catch (const c10::Error&) {  // Backends need not tell.
    return kProcessGroupDefaultTimeout;
  }
}

}  // namespace lazyshard
