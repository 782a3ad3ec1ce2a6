#include "csrc/control/groups.h"

#include <ATen/ops/full.h>
#include <pthread.h>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <future>
#include <numeric>
#include <random>

#include "csrc/compat/c10d.h"
#include "csrc/device/backend_options.h"

namespace lazyshard {
namespace {

BackendPtr backend_for(c10d::ProcessGroup& group, c10::Device device) {
  const auto types = group.getDeviceTypes();
  const bool served = std::any_of(types.begin(), types.end(),
                                  [&](c10::Device type) { return type.type() == device.type(); });
  return served ? group.getBackend(device.type()) : BackendPtr();
}

// Collective. The same on every rank, and new.
std::string fresh_name(c10d::Backend& backend, c10::Device device) {
  std::random_device random;
  const int64_t mine = (int64_t{random()} << 30U) ^ random();
  std::vector<at::Tensor> nonce{at::full({1}, mine, at::TensorOptions(device).dtype(at::kLong))};
  backend.broadcast(nonce)->wait();
  return c10::str("lazyshard/", nonce[0].item<int64_t>());
}

// Collective. Does whatever the backend puts off until it is first used.
void warm_up(c10d::Backend& backend, c10::Device device) {
  std::vector<at::Tensor> one{at::full({1}, 0, at::TensorOptions(device).dtype(at::kFloat))};
  backend.allreduce(one)->wait();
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

MeshDimension::MeshDimension(GroupPtr group, std::vector<int> ranks)
    : group(std::move(group)), global_ranks(std::move(ranks)) {
  if (global_ranks.empty()) {
    global_ranks = this->group ? global_ranks_of(*this->group) : std::vector{0};
  }
}

Groups::Groups(MeshDimension shard_dim, MeshDimension replicate_dim)
    : shard_dim(std::move(shard_dim)), replicate_dim(std::move(replicate_dim)) {
  if (this->replicate_dim.group && !this->shard_dim.group) {
    this->shard_dim.global_ranks = {this->replicate_dim.global_rank()};
  } else if (!this->replicate_dim.group) {
    this->replicate_dim.global_ranks = {global_rank()};
  }
}

GroupPtr make_gloo_group(const StorePtr& store, int rank, int size,
                         const std::vector<int>& global_ranks) {
  const auto options = c10d::ProcessGroupGloo::Options::create_default();
  options->global_ranks_in_group.assign(global_ranks.begin(), global_ranks.end());
  auto group = c10::make_intrusive<c10d::ProcessGroup>(store, rank, size);
  const BackendPtr backend =
      c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, size, options);
  group->setDefaultBackend(c10d::ProcessGroup::BackendType::GLOO);
  group->setBackend(c10::DeviceType::CPU, c10d::ProcessGroup::BackendType::GLOO, backend);
  // CollectiveOrder knows a group, and who is in it, by its registered name.
  group->setGroupName(fresh_name(*backend, at::kCPU));
  try {
    c10d::register_process_group(group->getGroupName(), group);
  } catch (const c10::Error&) {  // Another rank is a thread of this process, and has done it.
  }
  return group;
}

std::string fresh_name(c10d::ProcessGroup& group, c10::Device device) {
  if (backend_for(group, at::kCPU)) {
    device = at::kCPU;
  } else if (!backend_for(group, device) && !group.getDeviceTypes().empty()) {
    device = group.getBoundDeviceId().value_or(group.getDeviceTypes().front());
  }
  const BackendPtr backend = backend_for(group, device);
  TORCH_CHECK(backend, "lazyshard: the tensors of rank ", group.getRank(), " are on ", device,
              ", which the process group does not serve. Move them to its device first.");
  return fresh_name(*backend, device);
}

BackendPtr private_gloo(const StorePtr& store, int rank, int size,
                        std::chrono::milliseconds timeout) {
  // gloo's socket thread spins on a lock that a sender holds. As a batch thread, which it inherits
  // from the one that makes it, it does not preempt that sender.
  const auto options = std::async(std::launch::async, [&] {
                         const sched_param priority{};
                         pthread_setschedparam(pthread_self(), SCHED_BATCH, &priority);
                         return c10d::ProcessGroupGloo::Options::create_default(timeout);
                       }).get();
  options->devices.resize(1);
  options->threads = 1;
  return c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, size, options);
}

CommunicatorPtr private_communicator(c10d::ProcessGroup& group, c10::Device device,
                                     const std::string& name) {
  const BackendPtr backend = backend_for(group, device);
  TORCH_CHECK(backend && backend->supportsSplitting(),
              "lazyshard: the process group has no backend for ", device,
              " that can be split. Use one that can, such as nccl or gloo.");
  const compat::OptionsPtr options = options_for_split(*backend);
  options->group_name = name;
  if (!device.is_cpu() && !backend->getBoundDeviceId()) {
    backend->setBoundDeviceId(device);  // NCCL splits only a communicator that knows its device.
    // It must exist, too. eagerConnectSingleDevice would make a second if it does, and leak that.
    warm_up(*backend, device);
  }
  std::vector<int> everyone(group.getSize());
  std::iota(everyone.begin(), everyone.end(), 0);
  compat::list_ranks(*backend);
  BackendPtr split = backend->split(c10::make_intrusive<c10d::PrefixStore>(name, group.getStore()),
                                    everyone, options);
  if (compat::kFirstCollectivesRace) {
    warm_up(*split, device);  // Or the service thread may issue its first collective.
  }
  return std::make_shared<Communicator>(std::move(split), device,
                                        !shares_abort_with_splits(*backend->getBackendOptions()));
}

std::vector<int> global_ranks_of(c10d::ProcessGroup& group) {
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
