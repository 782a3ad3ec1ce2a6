#include "dispatch/operand_hashes.h"

#include <bit>

#include "csrc/util/hash.h"
#include "dispatch/lists.h"

namespace lazyshard {
namespace {

// Nothing for a tensor, and for what rightly differs between ranks, such as a device.
std::optional<uint64_t> hash_of_number(const c10::IValue& value) {
  if (value.isDouble()) {
    return std::bit_cast<uint64_t>(value.toDouble());
  }
  if (value.isInt() || value.isBool()) {
    return value.isInt() ? value.toInt() : static_cast<int64_t>(value.toBool());
  }
  if (value.isComplexDouble()) {
    const c10::complex<double> number = value.toComplexDouble();
    return mix(std::bit_cast<uint64_t>(number.real()), std::bit_cast<uint64_t>(number.imag()));
  }
  return value.isString() ? std::optional(hash_text(value.toStringRef())) : std::nullopt;
}

}  // namespace

void add_numbers(const Call& call, OperandHashes& operands) {
  const size_t items = item_count(call);
  for (size_t index = 0; index < call.rule.schema->arguments().size(); ++index) {
    const c10::IValue& value = call.argument(index);
    if (const auto hash = hash_of_number(value)) {
      operands.add_to_all(mix(index, *hash));
    } else if (value.isList() && !value.isTensorList()) {
      size_t item = 0;
      for (const c10::IValue& entry : value.toListRef()) {
        operands.add(item++ % items, hash_of_number(entry).value_or(0));
      }
    }
  }
}

void add_sharded(const at::Tensor& tensor, OperandHashes& operands, size_t item) {
  operands.add(item, ShardedStorage::of(tensor)->value_hash());
}

}  // namespace lazyshard
