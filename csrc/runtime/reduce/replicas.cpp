#include "csrc/runtime/reduce/replicas.h"

#include <ATen/ops/_sparse_coo_tensor_with_dims.h>
#include <ATen/ops/zeros.h>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/reduce/bucket_plan.h"
#include "csrc/runtime/runtime.h"

namespace lazyshard {
namespace {

enum ReplicaFlag {
  kReplicaAlive,
  kReplicaMissing,
  kDenseGrad,
  kSparseGrad,
  kOffDevice,
  kReplicaFlags
};

// A host tensor that the all-reduce may overwrite.
at::Tensor contribution(const at::Tensor& parameter, bool sparse) {
  const at::Tensor& grad = parameter.grad();
  const at::TensorOptions options = parameter.options().device(at::kCPU).dtype(
      parameter.grad_dtype().value_or(parameter.scalar_type()));
  if (!sparse) {
    at::Tensor sum = at::zeros(parameter.sizes(), options);
    return grad.defined() ? sum.add_(grad.cpu()) : sum;
  }
  return grad.defined()
             ? grad.cpu().clone()
             : at::_sparse_coo_tensor_with_dims(1, parameter.dim() - 1, parameter.sizes(),
                                                options.layout(at::kSparse));
}

// By the device's own transport: a reduce-scatter, the columns' average, and an all-gather.
at::Tensor mean_on_device(Runtime& runtime, const at::Tensor& parameter) {
  const c10::Device device = parameter.device();
  const c10::ScalarType dtype = parameter.grad_dtype().value_or(parameter.scalar_type());
  const at::Tensor& grad = parameter.grad();
  Channel& row = runtime.channel;
  const auto await = [&](const TransferPtr& transfer) {
    transfer->insist();
    row.await(*transfer, "for the other ranks' gradients");
  };
  Transport& transport = runtime.transports.for_device(device);
  const ChunkLayout layout(parameter.numel(), row.size());
  const at::Tensor dense = grad.defined() ? grad.contiguous().view(-1) : at::Tensor();
  const at::Tensor mine = allocate_elements(layout.length(row.rank()), dtype, device, false);
  const std::array item{
      BucketItem{layout.chunk(), size_of(dtype), transport.max_bucket_bytes() / row.size(), false}};
  for (const std::vector<BucketRange>& bucket : plan_buckets(item)) {
    await(transport.reduce_scatter(
        {{dense, mine, dtype, layout, bucket[0].begin, bucket[0].length, false}}));
  }
  if (runtime.mesh.is_replicated()) {
    await(runtime.transports.averager(device).average({mine}, dtype));
  }
  const at::Tensor whole = allocate_bytes(layout.padded_numel() * size_of(dtype), device);
  await(transport.all_gather({{layout, mine, 0, dtype}}, whole));
  return whole.view(dtype).narrow(0, 0, layout.numel()).view(parameter.sizes());
}

at::Tensor mean_on_host(Mesh& mesh, const at::Tensor& parameter, bool sparse) {
  return mesh.sum(contribution(parameter, sparse)).div(mesh.size()).to(parameter.device());
}

}  // namespace

void average_replicas(Runtime& runtime, const Backward::Set& local) {
  const auto held = runtime.lock_to_write();
  const NoDispatchGuard hidden;
  std::vector<at::Tensor> replicas;
  std::vector<bool> flags;
  for (const Parameters::Entry& entry : runtime.replicas.entries()) {
    const at::Tensor& tensor = replicas.emplace_back(entry.lock());
    const at::Tensor grad = tensor.defined() && !local.contains(tensor.unsafeGetTensorImpl())
                                ? tensor.grad()
                                : at::Tensor();
    TORCH_CHECK(!grad.key_set().has(c10::DispatchKey::Python) || runtime.mesh.size() == 1,
                "lazyshard: on rank ", runtime.channel.global_rank(),
                ", the .grad of a whole parameter of shape ", tensor.sizes(),
                " is a tensor subclass, which cannot be averaged. Use torch.autograd.grad.");
    flags.insert(flags.end(),
                 {tensor.defined(), !tensor.defined(), grad.defined() && !grad.is_sparse(),
                  grad.defined() && grad.is_sparse(),
                  !tensor.defined() || tensor.is_cpu() || tensor.device() != runtime.accelerator});
  }
  if (replicas.empty() || runtime.mesh.size() == 1) {
    return;
  }
  flags = runtime.mesh.vote("the averaging of whole parameters", 0, {flags}).flags;

  std::vector<int32_t> alive;
  for (int32_t index = 0; index < std::ssize(replicas); ++index) {
    const auto any = [&](ReplicaFlag flag) -> bool { return flags[index * kReplicaFlags + flag]; };
    if (any(kReplicaAlive)) {
      alive.push_back(index);
    }
    if (!any(kReplicaMissing) && (any(kDenseGrad) || any(kSparseGrad))) {
      const at::Tensor& parameter = replicas[index];
      const at::Tensor mean = any(kSparseGrad) || any(kOffDevice) || parameter.numel() == 0
                                  ? mean_on_host(runtime.mesh, parameter, !any(kDenseGrad))
                                  : mean_on_device(runtime, parameter);
      if (parameter.grad().defined() && parameter.grad().layout() == mean.layout()) {
        parameter.grad().copy_(mean);
      } else {
        parameter.mutable_grad() = mean;
      }
    }
  }
  runtime.replicas.rearrange(alive);
}

}  // namespace lazyshard
