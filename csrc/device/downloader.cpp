#include "csrc/device/downloader.h"

#include "csrc/device/memory.h"

namespace lazyshard {
namespace {

constexpr int64_t kStagingBytes = int64_t{4} << 20U;

}  // namespace

void Downloader::prepare(c10::Device device) {
  std::call_once(prepared_, [&] {
    const OnSideStream on_side(Side::kService, device, nullptr);
    staging_ = allocate_pinned(kStagingBytes);
  });
}

at::Tensor Downloader::to_host(const at::Tensor& data, const StreamPoint& written,
                               c10::ScalarType dtype) {
  if (data.is_cpu()) {
    return data.to(dtype);
  }
  at::Tensor host = allocate_elements(data.numel(), dtype, at::kCPU, /*offloaded=*/false);
  const std::lock_guard lock(mutex_);
  const OnSideStream on_side(Side::kService, data.device(), written);
  const at::Tensor staging = staging_.view(data.scalar_type());
  for (int64_t begin = 0; begin < data.numel(); begin += staging.numel()) {
    const int64_t count = std::min(staging.numel(), data.numel() - begin);
    host.narrow(0, begin, count)
        .copy_(staging.narrow(0, 0, count).copy_(data.narrow(0, begin, count)));
  }
  return host;
}

}  // namespace lazyshard
