#include "dispatch/lookup_backward.h"

#include <ATen/ops/searchsorted.h>

#include "csrc/runtime/cast_storage.h"
#include "csrc/runtime/reduce/grad_hook.h"
#include "csrc/tensor/geometry.h"
#include "dispatch/rows.h"

namespace lazyshard {
namespace {

// The rest of the backward may write to both.
RowSum copy_rows(const at::Tensor& indices, const at::Tensor& grad) {
  return {indices.to(at::kLong, false, /*copy=*/true).reshape(-1),
          grad.clone(at::MemoryFormat::Contiguous).view({-1, grad.size(-1)})};
}

// Runs the op's own kernel for a table that has a row for each index, in the same order as the real
// one. Of equal indices the first gets the sum. Nothing here waits for a device.
RowSum sum_in_small_table(const Call& call) {
  Stack arguments = call.arguments();
  const auto argument = [&](std::string_view name) -> c10::IValue& {
    return arguments[call.rule.find(name).value()];
  };
  const at::Tensor numbers = std::get<0>(argument("indices").toTensor().reshape(-1).sort());
  const auto renumber = [&](c10::IValue& value) {
    const at::Tensor old = value.toTensor().contiguous();
    value = at::searchsorted(numbers, old, /*out_int32=*/old.scalar_type() == at::kInt)
                .masked_fill_(old.lt(0), -1);  // CUDA's mark for an empty bag.
  };
  renumber(argument("indices"));
  if (takes_maxima(call)) {
    renumber(argument("maximum_indices"));
  }
  argument("num_weights") = numbers.numel();
  argument("padding_idx") = -1;
  argument("sparse") = false;
  call.run_on(arguments);
  return {numbers.to(at::kLong), arguments.back().toTensor()};
}

RowSum without_padding(const Call& call, RowSum rows) {
  if (const int64_t padding = call.named("padding_idx").toInt(); padding >= 0) {
    rows.values.masked_fill_(rows.numbers.eq(padding).unsqueeze(1), 0);
  }
  return rows;
}

void run_as_rows(const Call& call, bool may, c10::function_ref<RowSum()> make) {
  call.for_each_tensor([&](const TensorArgument& /*argument*/, const at::Tensor& tensor) {
    may = may && (!tensor.defined() || is_ordinary(tensor));
  });
  if (may && GradHook::hand_over_rows(make)) {
    call.finish({at::Tensor()});
  } else {
    call.run();
  }
}

void run_embedding_backward(const Call& call) {
  run_as_rows(call, true, [&] {
    return without_padding(
        call, call.named("scale_grad_by_freq").toBool()
                  ? sum_in_small_table(call)
                  : copy_rows(call.named("indices").toTensor(), call.named("grad").toTensor()));
  });
}

void run_embedding_bag_backward(const Call& call) {
  const std::optional<int64_t> count = call.named("indices").toTensor().sym_numel().maybe_as_int();
  const std::optional<int64_t> rows = call.named("num_weights").toSymInt().maybe_as_int();
  const bool is_smaller = count && rows && *count < *rows;
  run_as_rows(call, is_smaller, [&] { return without_padding(call, sum_in_small_table(call)); });
}

void run_index_select_backward(const Call& call) {
  const at::Tensor grad = call.named("grad").toTensor();
  run_as_rows(call, grad.dim() == 2 && call.named("dim").toInt() % 2 == 0,
              [&] { return copy_rows(call.named("index").toTensor(), grad); });
}

}  // namespace

LookupBackward lookup_backward(std::string_view op) {
  return op == "aten::embedding_backward"        ? run_embedding_backward
         : op == "aten::_embedding_bag_backward" ? run_embedding_bag_backward
         : op == "aten::index_select_backward"   ? run_index_select_backward
                                                 : nullptr;
}

void note_bags(const Call& call) {
  if (call.rule.name == "aten::_embedding_bag" && c10::GradMode::is_enabled()) {
    if (ShardedStorage* table = source_of(call.argument(0).toTensor())) {
      table->note_bag(call.argument(1).toTensor().numel());
    }
  }
}

}  // namespace lazyshard
