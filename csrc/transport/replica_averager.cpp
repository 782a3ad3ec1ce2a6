#include "csrc/transport/replica_averager.h"

#include <c10/util/accumulate.h>

#include "csrc/control/groups.h"
#include "csrc/control/work_transfer.h"

namespace lazyshard {

TransferPtr ReplicaAverager::average(std::vector<at::Tensor> ranges, c10::ScalarType sent_as) {
  auto transfer = std::make_unique<WorkTransfer>(device_);
  std::vector<int64_t> lengths;
  std::ranges::transform(ranges, std::back_inserter(lengths), &at::Tensor::numel);
  const int64_t bytes = c10::sum_integers(lengths) * size_of(sent_as);
  if (bytes == 0) {
    return transfer;
  }
  const OnSideStream on_side(Side::kUnpack, device_, nullptr);
  const at::Tensor sums = transfer->keep(buffers_.take(bytes)).narrow(0, 0, bytes).view(sent_as);
  std::vector<at::Tensor> parts = sums.split_with_sizes(lengths);
  for (size_t index = 0; index < ranges.size(); ++index) {
    scale_into(parts[index], ranges[index], 1.0 / communicator_->size());
  }
  std::vector<at::Tensor> operands{sums.view(c10::toRealValueType(sent_as))};
  c10d::AllreduceOptions options;
  if (device_.is_cpu()) {
    options.timeout = kNoTimeout;
  }
  transfer->launch(communicator_,
                   [&](c10d::Backend& backend) { return backend.allreduce(operands, options); });
  transfer->then([this, ranges = std::move(ranges), parts = std::move(parts)] {
    const OnSideStream on_side(Side::kUnpack, device_, nullptr);
    for (size_t index = 0; index < ranges.size(); ++index) {
      ranges[index].copy_(parts[index]);
    }
    return mark_stream(device_);
  });
  return transfer;
}

}  // namespace lazyshard
