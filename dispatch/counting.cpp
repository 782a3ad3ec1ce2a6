#include "dispatch/counting.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "csrc/runtime/scopes.h"
#include "dispatch/call.h"

namespace lazyshard {
namespace {

// Whether a blocking call's work tells when it ends. On a device only gloo's does: NCCL's newer
// backend completes the future as soon as the collective is on a stream.
bool waits_on_host(c10d::ProcessGroup& group, c10::DispatchKeySet keys) {
  return std::ranges::all_of(group.getDeviceTypes(), [&](c10::Device device) {
    const c10::DispatchKey key = at::TensorOptions(device).computeDispatchKey();
    return device.is_cpu() || !keys.has_backend(c10::toBackendComponent(key)) ||
           group.getBackend(device.type())->getBackendName() == "gloo";
  });
}

class CountingKernel final : public c10::OperatorKernel {
 public:
  CountingKernel(const Rule& rule, size_t group, std::optional<size_t> async)
      : rule_(rule), group_(group), async_(async) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const auto arguments = torch::jit::last(*stack, rule_.schema->arguments().size());
    const auto group = arguments[group_].toCustomClass<c10d::ProcessGroup>();
    const bool blocks = async_ && !arguments[*async_].toBool();
    const bool is_real =
        !keys.has_backend(c10::BackendComponent::MetaBit) && !group->getDeviceTypes().empty();
    std::optional<ProgramsCall> call;
    if (is_real) {
      call.emplace(*group, rule_.name,
                   async_ ? ProgramsCall::Kind::kCollective : ProgramsCall::Kind::kPointToPoint,
                   keys.highestBackendKey() != c10::BackendComponent::CPUBit);
    }
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kCountingKey),
                       stack);
    call.reset();
    if (is_real && async_) {
      after_collective(*group, rule_.name, blocks,
                       waits_on_host(*group, keys) ? work_in(stack->back()) : nullptr);
    }
  }

 private:
  Rule rule_;
  size_t group_;
  std::optional<size_t>
      async_;  // Sends and receives have no such flag, and rightly differ by rank.
};

}  // namespace

std::optional<c10::KernelFunction> counting_kernel(const c10::OperatorHandle& op) {
  if (!op.schema().name().starts_with("c10d::") || op.schema().returns().empty()) {
    return std::nullopt;
  }
  const Rule rule(op);
  const auto group = rule.find("process_group");
  if (!group) {
    return std::nullopt;
  }
  return c10::KernelFunction::makeFromBoxedFunctor(
      std::make_unique<CountingKernel>(rule, *group, rule.find("async_op")));
}

}  // namespace lazyshard
