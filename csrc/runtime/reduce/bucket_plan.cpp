#include "csrc/runtime/reduce/bucket_plan.h"

#include "csrc/device/memory.h"

namespace lazyshard {

std::vector<std::vector<BucketRange>> plan_buckets(std::span<const BucketItem> items) {
  std::vector<std::vector<BucketRange>> buckets;
  int64_t room = 0;
  for (size_t item = 0; item < items.size(); ++item) {
    const auto& [total, itemsize, limit, may_join] = items[item];
    // A bucket that waits for the next large gradient would hold up this one's tail.
    if (!may_join || total * itemsize > room) {
      room = 0;
    }
    for (int64_t begin = 0; begin < total;) {
      if (room == 0) {
        buckets.emplace_back();
        room = limit / kPackAlignment * kPackAlignment;
      }
      const int64_t length = std::min(total - begin, room / itemsize);
      buckets.back().push_back({item, begin, length});
      room -= round_up(length * itemsize, kPackAlignment);
      begin += length;
    }
  }
  return buckets;
}

}  // namespace lazyshard
