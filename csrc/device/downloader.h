#pragma once

#include <mutex>

#include "csrc/device/streams.h"

namespace lazyshard {

// Brings tensors to the host with copies alone. Loading a kernel or allocating memory can wait for
// every collective that is running, and one of those may be waiting for whoever wants the tensor.
// Safe to use from any thread.
class Downloader {
 public:
  // Makes the buffer and the stream. Call it before `device` holds anything to download.
  void prepare(c10::Device device);

  // The flat tensor `data` as `dtype`, once `written` is reached.
  at::Tensor to_host(const at::Tensor& data, const StreamPoint& written, c10::ScalarType dtype);

 private:
  std::once_flag prepared_;
  std::mutex mutex_;
  at::Tensor staging_;
};

}  // namespace lazyshard
