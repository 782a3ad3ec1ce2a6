#include "csrc/transport/gloo_backend.h"

#include <ATen/ops/full.h>
#include <pthread.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <future>
#include <numeric>
#include <random>

#include "csrc/compat/c10d.h"
#include "csrc/device/fast_paths.h"
#include "csrc/transport/unshared_sockets.h"

namespace lazyshard {
namespace {

BackendPtr backend_for(c10d::ProcessGroup& group, c10::Device device) {
  const auto types = group.getDeviceTypes();
  const bool served = std::any_of(types.begin(), types.end(),
                                  [&](c10::Device type) { return type.type() == device.type(); });
  return served ? group.getBackend(device.type()) : BackendPtr();
}

// A copy, since split() writes to the options that it is given and the new backend keeps them.
compat::OptionsPtr options_for_split(c10d::Backend& backend) {
  using GlooOptions = c10d::ProcessGroupGloo::Options;
  const compat::OptionsPtr parents = backend.getBackendOptions();
  compat::OptionsPtr options = high_priority_copy(*parents);
  options = options ? options : compat::clone_options<GlooOptions>(*parents);
  TORCH_CHECK(options, "lazyshard: this build cannot copy the options of the backend '",
              backend.getBackendName(),
              "'. Use torch 2.14 or later. For NCCL, a build with CUDA will do: "
              "`python -m lazyshard.build --force` says what it lacks.");
  if (auto* gloo = dynamic_cast<GlooOptions*>(options.get())) {
    gloo->threads = 1;  // Up to torch 2.15, workers that finish together race on a status string.
  }
  return options;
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
  if (backend_for(group, at::kCPU)) {
    device = at::kCPU;
  } else if (!backend_for(group, device) && !group.getDeviceTypes().empty()) {
    device = group.getBoundDeviceId().value_or(group.getDeviceTypes().front());
  }
  const BackendPtr backend = backend_for(group, device);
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
  // gloo's socket thread spins while another thread holds a connection's lock. If it has preempted
  // that thread, it spins for a whole time slice: a third of a small model's step where each rank
  // has one core. A thread that inherits the batch policy does not preempt when it wakes.
  const auto make_device = [timeout = timeout_of(group)] {
    const sched_param priority{};
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &priority);
    return c10d::ProcessGroupGloo::Options::create_default(timeout);
  };
  const auto options = std::async(std::launch::async, make_device).get();
  options->devices.resize(1);
  options->threads = 1;
  BackendPtr backend;
  with_unshared_sockets([&] {
    backend = c10::make_intrusive<c10d::ProcessGroupGloo>(store, group.getRank(), group.getSize(),
                                                          options);
  });
  return backend;
}

BackendPtr private_backend(c10d::ProcessGroup& group, c10::Device device, const StorePtr& store) {
  const BackendPtr backend = backend_for(group, device);
  TORCH_CHECK(backend && backend->supportsSplitting(),
              "lazyshard: the process group has no backend for ", device,
              " that can be split. Use one that can, such as nccl or gloo.");
  const compat::OptionsPtr options = options_for_split(*backend);
  if (!device.is_cpu() && !backend->getBoundDeviceId()) {
    backend->setBoundDeviceId(device);  // NCCL splits only a communicator that knows its device.
    // It must exist, too. eagerConnectSingleDevice would make a second if it does, and leak that.
    std::vector<at::Tensor> one{at::full({1}, 0, at::TensorOptions(device).dtype(at::kFloat))};
    backend->allreduce(one)->wait();
  }
  std::vector<int> everyone(group.getSize());
  std::iota(everyone.begin(), everyone.end(), 0);
  compat::list_ranks(*backend);
  return backend->split(store, everyone, options);
}

std::vector<int> job_ranks_of(c10d::ProcessGroup& group) {
  std::vector<int> ranks(group.getSize());
  std::iota(ranks.begin(), ranks.end(), 0);
  try {
    const auto listed = group.getDefaultBackend()->getBackendOptions()->global_ranks_in_group;
    if (listed.size() == ranks.size()) {  // The default group lists none.
      ranks.assign(listed.begin(), listed.end());
    }
  } catch (const c10::Error&) {  // Backends need not tell.
  }
  return ranks;
}

std::chrono::milliseconds timeout_of(c10d::ProcessGroup& group) {
  try {
    return group.getDefaultBackend()->getBackendOptions()->timeout;
  } catch (const c10::Error&) {  // Backends need not tell.
    return kProcessGroupDefaultTimeout;
  }
}

}  // namespace lazyshard
