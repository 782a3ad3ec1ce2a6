#pragma once

#include <ATen/core/Tensor.h>

#include "csrc/tensor/chunk_layout.h"

namespace lazyshard {

struct Runtime;

// Collective, with the context's lock held. The flat whole, on an accelerator, of which this rank's
// part is `mine`. If that is on the host, nothing may write to it again. `doing` is as for
// Watchdog::await.
at::Tensor gather_to_all(Runtime& runtime, c10::Device device, const ChunkLayout& layout,
                         const at::Tensor& mine, std::string_view doing);

}  // namespace lazyshard
