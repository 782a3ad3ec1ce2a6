#pragma once

#include <c10/util/FunctionRef.h>

#include "csrc/runtime/pin.h"
#include "dispatch/rule.h"

namespace lazyshard {

using torch::jit::Stack;

// One call of an op, with its arguments on top of the stack.
class Call {
 public:
  // Runs the op's own kernel on whatever is on top of a stack.
  using Kernel = c10::function_ref<void(Stack&)>;

  Call(const Rule& rule, Stack& stack, Kernel kernel)
      : rule(rule),
        stack_(stack),
        kernel_(kernel),
        base_(stack.size() - rule.schema->arguments().size()) {}

  const Rule& rule;

  c10::IValue& argument(size_t index) const { return stack_[base_ + index]; }
  // None if the op has no such argument.
  c10::IValue named(std::string_view name) const;
  Stack arguments() const {
    return {stack_.begin() + static_cast<std::ptrdiff_t>(base_), stack_.end()};
  }
  bool writes(const TensorArgument& argument) const;

  // Calls `visit(argument, tensor)` for every tensor operand, inside lists too.
  template <typename Visit>
  void for_each_tensor(Visit visit) const {
    for (const TensorArgument& spec : rule.tensors) {
      for_each_in(argument(spec.index), [&](const at::Tensor& tensor) { visit(spec, tensor); });
    }
  }

  // _foreach kernels count their own writes, so call this if one is given stand-ins.
  void count_writes() const;

  // Runs the kernel on the arguments as they are, which leaves the results on the stack.
  void run() const { kernel_(stack_); }
  // Runs the kernel on other arguments, which it replaces with the results.
  void run_on(Stack& arguments) const { kernel_(arguments); }
  // The same op on other arguments.
  Call with(Stack& arguments) const { return {rule, arguments, kernel_}; }

  // Ends the call. A result that the schema declares to be a written argument becomes that
  // argument.
  void finish(Stack results) const;
  // After run().
  std::span<c10::IValue> results() const { return std::span(stack_).subspan(base_); }

  template <typename Visit>
  static void for_each_in(const c10::IValue& value, const Visit& visit) {
    if (value.isTensor()) {
      visit(value.toTensor());
    } else if (value.isList()) {
      for (const c10::IValue& item : value.toListRef()) {
        for_each_in(item, visit);
      }
    }
  }

 private:
  Stack& stack_;
  Kernel kernel_;
  size_t base_;
};

// Null unless `value` is the work of a collective.
c10::intrusive_ptr<c10d::Work> work_in(const c10::IValue& value);

// `value` with each tensor in it replaced. Lists are copied, since the caller may share them.
c10::IValue map_tensors(const c10::IValue& value,
                        c10::function_ref<at::Tensor(const at::Tensor&)> replace);

}  // namespace lazyshard
