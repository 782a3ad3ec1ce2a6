#include "csrc/transport/replica_averager.h"

#include <c10/util/accumulate.h>

#include "csrc/control/device_transfer.h"
#include "csrc/control/groups.h"
#include "csrc/control/work_transfer.h"

namespace lazyshard {
namespace {

// The ranges, side by side in one buffer.
struct ColumnExchange {
  std::vector<at::Tensor> ranges;
  at::Tensor memory;
  std::vector<at::Tensor> buffer;
  std::vector<at::Tensor> parts;
  bool averages;

  void fill(int rows) const {
    for (size_t index = 0; index < ranges.size(); ++index) {
      if (averages) {
        scale_into(parts[index], ranges[index], 1.0 / rows);
      } else {
        parts[index].copy_(ranges[index]);
      }
    }
  }

  WorkPtr launch(c10d::Backend& backend) const {
    std::vector<at::Tensor> operands = buffer;
    c10d::AllreduceOptions options;
    if (memory.is_cpu()) {
      options.timeout = kNoTimeout;
    }
    return averages ? backend.allreduce(operands, options) : backend.broadcast(operands);
  }

  void hand_back() const {
    for (size_t index = 0; index < ranges.size(); ++index) {
      ranges[index].copy_(parts[index]);
    }
  }
};

}  // namespace

TransferPtr ReplicaAverager::average(const std::vector<at::Tensor>& ranges,
                                     c10::ScalarType sent_as) {
  return exchange(ranges, sent_as, /*averages=*/true);
}

TransferPtr ReplicaAverager::copy_from_first(const std::vector<at::Tensor>& ranges) {
  std::vector<at::Tensor> bytes;
  bytes.reserve(ranges.size());
  for (const at::Tensor& range : ranges) {
    bytes.push_back(range.view(at::kByte));
  }
  return exchange(bytes, at::kByte, /*averages=*/false);
}

TransferPtr ReplicaAverager::exchange(const std::vector<at::Tensor>& ranges,
                                      c10::ScalarType sent_as, bool averages) {
  std::vector<int64_t> lengths;
  std::ranges::transform(ranges, std::back_inserter(lengths), &at::Tensor::numel);
  const int64_t bytes = c10::sum_integers(lengths) * size_of(sent_as);
  if (bytes == 0) {  // The other columns may have some.
    return device_.is_cpu() ? std::make_unique<WorkTransfer>(nullptr)
                            : offers_.require(Among::kMesh, device_, [] { return nullptr; });
  }
  const at::Tensor memory = device_.is_cpu() ? on_host_.take(bytes) : on_device_.take(bytes);
  const at::Tensor buffer = memory.narrow(0, 0, bytes).view(sent_as);
  const ColumnExchange column{ranges,
                              memory,
                              {buffer.view(c10::toRealValueType(sent_as))},
                              buffer.split_with_sizes(lengths),
                              averages};
  if (device_.is_cpu()) {
    column.fill(communicator_->size());
    return std::make_unique<WorkTransfer>(
        communicator_->launch([&](c10d::Backend& backend) { return column.launch(backend); }),
        [column] { column.hand_back(); });
  }
  const auto launch = [column, communicator = communicator_, device = device_,
                       origin = current_stream(device_), ready = mark_stream(device_)] {
    const OnSideStream on_side(Side::kColumn, device, ready);
    column.fill(communicator->size());
    communicator->run([&](c10d::Backend& backend) { return column.launch(backend); });
    column.hand_back();
    return std::make_unique<DeviceTransfer>(origin, mark_stream(device));
  };
  return offers_.require(Among::kMesh, device_, launch);
}

}  // namespace lazyshard
