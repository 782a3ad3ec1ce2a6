#include "csrc/transport/c10d/c10d_transport.h"

#include "csrc/compat/c10d.h"
#include "csrc/transport/bucket_packing.h"
#include "csrc/transport/bucket_sizes.h"
#include "csrc/transport/c10d/slab_gather.h"

namespace lazyshard {

C10dTransport::C10dTransport(Offers& offers, c10::Device device, CommunicatorPtr communicator)
    : Transport({"c10d", false}),
      offers_(offers),
      device_(device),
      communicator_(std::move(communicator)),
      rank_(communicator_ ? communicator_->rank() : 0),
      ranks_(communicator_ ? communicator_->size() : 1),
      buffers_(new Buffers{{Side::kRow, device}, {{{Side::kRow, device}, {Side::kRow, device}}}}),
      max_bucket_bytes_(collective_bucket_bytes(0, ranks_)) {}

void C10dTransport::prepare(const Demand& demand) {
  max_bucket_bytes_ =
      std::max(max_bucket_bytes_, collective_bucket_bytes(demand.block_bytes, ranks_));
}

void C10dTransport::trim() {
  buffers_->slab.release();
  std::ranges::for_each(buffers_->buckets, &Scratch::release);
}

TransferPtr C10dTransport::require(Offers::Launch launch) {
  return communicator_ ? offers_.require(Among::kRow, device_, std::move(launch)) : launch();
}

Offers::Launch C10dTransport::prepare_gather(const std::vector<GatherPart>& parts,
                                             const at::Tensor& out) {
  return [gather = SlabGather(parts, out, communicator_, buffers_->slab), device = device_,
          origin = current_stream(device_), ready = mark_stream(device_)] {
    const OnSideStream on_side(Side::kRow, device, ready);
    gather.run();
    auto transfer = std::make_unique<DeviceTransfer>(origin, mark_stream(device));
    if (gather.reads_host_memory()) {
      transfer->end_on_host();
    }
    return transfer;
  };
}

TransferPtr C10dTransport::offer_gather(Proposal proposal, const std::vector<GatherPart>& parts,
                                        const at::Tensor& out) {
  Offers::Launch launch = prepare_gather(parts, out);
  return communicator_ ? offers_.propose(proposal, kPatienceOnDevice, device_, std::move(launch))
                       : launch();
}

TransferPtr C10dTransport::all_gather(const std::vector<GatherPart>& parts, const at::Tensor& out) {
  TransferPtr transfer = require(prepare_gather(parts, out));
  transfer->insist();
  return transfer;
}

TransferPtr C10dTransport::reduce_scatter(std::vector<GradSlice> slices) {
  const c10::ScalarType dtype = slices.front().sent_as;
  const int64_t width = bucket_width(slices);
  // gloo's reduce-scatter cannot be polled, and is an all-reduce underneath.
  const bool in_place = !communicator_ || communicator_->is_gloo();
  const int64_t rows = in_place ? ranks_ : ranks_ + 1;
  Scratch& scratch = buffers_->buckets[reductions_ % kReductionsInFlight];
  const at::Tensor memory =
      scratch.take(rows * width * size_of(dtype)).view(dtype).view({rows, width});
  const at::Tensor bucket = memory.narrow(0, 0, ranks_);
  const at::Tensor sums = memory[in_place ? rank_ : ranks_];

  // Not ReduceOp::AVG: NCCL rounds 1/N to the dtype, which makes a bfloat16 mean of three ranks
  // 0.2% too large. Scaling first also keeps a float16 sum from overflowing.
  wait_for(scratch.free);
  pack(slices, bucket, 1.0 / ranks_);
  ++reductions_;
  return require([slices = std::move(slices), bucket, sums, in_place, &scratch, buffers = buffers_,
                  communicator = communicator_, rank = rank_, origin = current_stream(device_),
                  packed = mark_stream(device_)] {
    const OnSideStream on_side(Side::kRow, bucket.device(), packed);
    if (communicator) {
      const c10::ScalarType real = c10::toRealValueType(bucket.scalar_type());
      std::vector<at::Tensor> input{bucket.view(-1).view(real)};
      at::Tensor output = sums.view(real);
      communicator->run([&](c10d::Backend& backend) {
        return in_place ? backend.allreduce(input)
                        : compat::reduce_scatter_single(backend, output, input[0]);
      });
    }
    TransferPtr transfer = unpack(slices, sums, rank, origin, buffers->landings);
    scratch.free = transfer->end();
    return transfer;
  });
}

}  // namespace lazyshard
