#include "csrc/runtime/window.h"

#include <gtest/gtest.h>

#include <random>

namespace lazyshard {

TEST(Window, NeverOverlapsOverflowsOrEvictsWhatIsPinned) {
  std::mt19937 random(0);
  constexpr int64_t kCapacity = 1000;
  const auto counters = std::make_shared<Counters>();
  std::vector<Unit> units(12);
  for (Unit& unit : units) {
    unit.counters = counters;
    unit.parcel.bytes = 1 + static_cast<int64_t>(random() % (kCapacity / 2));
  }
  Window window(kCapacity, at::kCPU, [](int64_t size) { return allocate_bytes(size, at::kCPU); });
  int admitted = 0;
  for (int64_t clock = 0; clock < 5000; ++clock) {
    Unit& unit = units[random() % units.size()];
    unit.last_use = clock;
    if (unit.buffer.defined()) {
      unit.pins = random() % 4 == 0 ? 1 : 0;
    } else {
      admitted += window.admit(unit, [](const Unit&) { return true; }) ? 1 : 0;
    }
    for (const Unit& a : units) {
      ASSERT_TRUE(a.pins == 0 || a.buffer.defined());
    }
    for (const Unit* a : window.residents()) {
      ASSERT_LE(a->place + a->parcel.bytes, kCapacity);
      for (const Unit* b : window.residents()) {
        ASSERT_TRUE(a == b || a->place + a->parcel.bytes <= b->place ||
                    b->place + b->parcel.bytes <= a->place);
      }
    }
  }
  EXPECT_GT(admitted, 1000);
  EXPECT_LE(counters->peak_gathered_bytes, kCapacity);
}

}  // namespace lazyshard
