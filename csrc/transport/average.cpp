#include "csrc/transport/average.h"

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>

#include "csrc/device/memory.h"

namespace lazyshard {
namespace {

// Each pass reads two sources, since a peer's bytes come from another core's cache and two streams
// of misses overlap. The last pass also writes, so two ranks need only that one. A branch inside a
// loop would keep it from being vectorized.
template <typename Sent, typename T>
void average_elements(T* out, int64_t count, std::span<const std::byte* const> sources,
                      bool accumulate) {
  using Sum = std::common_type_t<at::opmath_type<Sent>, at::opmath_type<T>>;
  constexpr int64_t kBlock = 512;  // The sums stay in the first-level cache.
  static const std::array<Sent, kBlock> zeros{};
  static const std::array<Sum, kBlock> no_sums{};
  const Sum scale = Sum(1) / static_cast<Sum>(sources.size());
  std::array<Sum, kBlock> sums;
  for (int64_t first = 0; first < count; first += kBlock) {
    const int64_t length = std::min(kBlock, count - first);
    const auto block_of = [&](size_t rank) {
      const bool has_values = rank < sources.size() && sources[rank] != nullptr;
      return has_values ? reinterpret_cast<const Sent*>(sources[rank]) + first : zeros.data();
    };
    T* results = out + first;
    for (size_t rank = 0; rank < sources.size(); rank += 2) {
      const Sum* earlier = rank == 0 ? no_sums.data() : sums.data();
      const Sent* a = block_of(rank);
      const Sent* b = block_of(rank + 1);
      const auto sum_at = [=](int64_t index) {
        return earlier[index] + static_cast<Sum>(a[index]) + static_cast<Sum>(b[index]);
      };
      if (rank + 2 < sources.size()) {
        for (int64_t index = 0; index < length; ++index) {
          sums[index] = sum_at(index);
        }
      } else if (accumulate) {
        for (int64_t index = 0; index < length; ++index) {
          results[index] = static_cast<T>(static_cast<Sum>(results[index]) + sum_at(index) * scale);
        }
      } else {
        for (int64_t index = 0; index < length; ++index) {
          results[index] = static_cast<T>(sum_at(index) * scale);
        }
      }
    }
  }
}

}  // namespace

void average_into(const GradSlice& slice, int rank, std::span<const std::byte* const> sources) {
  if (!slice.out.defined()) {
    return;
  }
  const c10::ScalarType sent = c10::toRealValueType(slice.sent_as);
  const c10::ScalarType kept = c10::toRealValueType(slice.out.scalar_type());
  std::byte* out = span_of(slice.out).data + slice.begin * slice.out.element_size();
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, sent, "averaging gradients", [&] {
    using Sent = scalar_t;
    AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, kept, "averaging gradients", [&] {
      average_elements<Sent>(reinterpret_cast<scalar_t*>(out), slice.bytes_on(rank) / size_of(sent),
                             sources, slice.accumulate);
    });
  });
}

std::vector<int64_t> slice_offsets(std::span<const GradSlice> slices, int rank) {
  std::vector<int64_t> sizes;
  for (const GradSlice& slice : slices) {
    sizes.push_back(slice.bytes_on(rank));
  }
  return packed_offsets(sizes);
}

}  // namespace lazyshard
