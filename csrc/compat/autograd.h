#pragma once

#include <torch/csrc/autograd/function.h>

namespace lazyshard::compat {

// A shared_ptr up to torch 2.12, and an intrusive_ptr from 2.13.
using NodePtr = decltype(torch::autograd::Edge::function);

template <typename Node, typename... Args>
auto make_node(Args&&... args) {
  if constexpr (std::is_same_v<NodePtr, std::shared_ptr<torch::autograd::Node>>) {
    return std::make_shared<Node>(std::forward<Args>(args)...);
  } else {
    return c10::make_intrusive<Node>(std::forward<Args>(args)...);
  }
}

}  // namespace lazyshard::compat
