#include "csrc/runtime/gather/gather_to_all.h"

#include "csrc/runtime/runtime.h"

namespace lazyshard {

at::Tensor gather_to_all(Runtime& runtime, c10::Device device, const ChunkLayout& layout,
                         const at::Tensor& mine, std::string_view doing) {
  const c10::ScalarType dtype = mine.scalar_type();
  const at::Tensor part = mine.to(device, dtype, /*non_blocking=*/true);
  const at::Tensor whole = allocate_bytes(layout.padded_numel() * size_of(dtype), device);
  const TransferPtr transfer =
      runtime.transports.find(device)->all_gather({{layout, part, 0, dtype}}, whole);
  runtime.lock.while_waiting([&] { runtime.channel.await(*transfer, doing); });
  return whole.view(dtype).narrow(0, 0, layout.numel());
}

}  // namespace lazyshard
