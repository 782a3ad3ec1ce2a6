#include "csrc/runtime/gather/gather_cache.h"

#include <gtest/gtest.h>

#include <random>

namespace lazyshard {

TEST(GatherCache, NeverOverlapsOverflowsOrEvictsWhatIsPinned) {
  std::mt19937 random(0);
  constexpr int64_t kCapacity = 1000;
  const auto counters = std::make_shared<Counters>();
  std::vector<Unit> units(12);
  for (Unit& unit : units) {
    unit.counters = counters;
    unit.layout.bytes = 1 + static_cast<int64_t>(random() % (kCapacity / 2));
  }
  GatherCache cache(kCapacity, at::kCPU);
  int admitted = 0;
  for (int64_t clock = 0; clock < 5000; ++clock) {
    Unit& unit = units[random() % units.size()];
    unit.entry.last_use = clock;
    if (unit.entry.buffer.defined()) {
      unit.entry.pins = random() % 4 == 0 ? 1 : 0;
    } else {
      admitted += cache.admit(unit, [](const Unit&) { return true; }) ? 1 : 0;
    }
    for (const Unit& a : units) {
      ASSERT_TRUE(a.entry.pins == 0 || a.entry.buffer.defined());
    }
    for (const Unit* a : cache.residents()) {
      ASSERT_LE(a->entry.offset + a->layout.bytes, kCapacity);
      for (const Unit* b : cache.residents()) {
        ASSERT_TRUE(a == b || a->entry.offset + a->layout.bytes <= b->entry.offset ||
                    b->entry.offset + b->layout.bytes <= a->entry.offset);
      }
    }
  }
  EXPECT_GT(admitted, 1000);
  EXPECT_LE(counters->peak_gathered_bytes, kCapacity);
}

}  // namespace lazyshard
