#pragma once

namespace lazyshard {

// Lets go of Python's GIL for as long as it lives, if this thread has it. Ops come without it, but
// torch keeps it where it takes a tensor for a number, as in torch.full(size, tensor).
class WithoutGil {
 public:
  WithoutGil();
  ~WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  void* thread_state_ = nullptr;
};

}  // namespace lazyshard
