#pragma once

#include <cstdint>
#include <utility>

// Note [Row reads]
// An op that needs only some rows of a tensor may fetch just those. That is a bet: the whole unit
// would have been prefetched, and would then serve every read until it was evicted. So a tensor has
// a budget for each visit, which is the time for which its unit would have stayed in the cache.
// Once its rows have cost a share of the whole, or an op has needed all of it, it is read whole for
// that visit and the next few. Otherwise its unit is gathered without it.

namespace lazyshard {

// One tensor's account. The context's lock guards it.
class RowUse {
 public:
  static constexpr int64_t kShare = 4;  // Rows may cost a quarter of the whole,
  static constexpr int64_t kReadCost = int64_t{16}
                                       << 10U;  // and a read costs as much as these bytes.
  static constexpr int64_t kSmallest = kShare * kReadCost;

  // Before its first read: it looks like a stack of experts.
  void expect_rows() { has_rows_ = true; }
  bool is_left_out() const { return has_rows_ && whole_visits_ == 0; }

  // Whether rows that cost that much are to be fetched. If not, a read of the whole follows.
  bool spend(int64_t visit, int64_t cost, int64_t budget, bool is_gathered) {
    turn_to(visit);
    has_rows_ = true;
    spent_ += cost;
    const bool fetches = spent_ <= budget && whole_visits_ == 0 && !is_gathered;
    rows_would_do_ = !fetches && spent_ <= budget;
    return fetches;
  }

  void note_whole_read(int64_t visit) {
    turn_to(visit);
    whole_visits_ |= std::exchange(rows_would_do_, false) ? 0U : 1U;
  }

 private:
  void turn_to(int64_t visit) {
    constexpr unsigned kRemembered = 0b1111;  // A tied embedding has three visits in a step.
    if (std::exchange(visit_, visit) != visit) {
      whole_visits_ = (whole_visits_ << 1U) & kRemembered;
      spent_ = 0;
    }
  }

  int64_t visit_ = 0;
  int64_t spent_ = 0;
  unsigned whole_visits_ = 0;  // A bit for each.
  bool has_rows_ = false;
  bool rows_would_do_ = false;
};

}  // namespace lazyshard
