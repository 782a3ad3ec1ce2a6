#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lazyshard {

// What this layer needs to know of a rank's writes, to say how the ranks came to disagree.
class WriteLog {
 public:
  virtual ~WriteLog() = default;

  // How many since the job began.
  virtual int64_t writes() const = 0;
  // This epoch's, one line each. A tab and the hash of its operands end each line.
  virtual std::vector<std::string> journal() = 0;

  // What to tell a user whose ranks have made different writes, and used different operands.
  static constexpr std::string_view kAdviceOnWrites =
      "Every rank must make the same writes inside lazyshard.collective(), and when it clips or "
      "unscales averaged gradients.";
  static constexpr std::string_view kAdviceOnValues =
      "There the ranks do not compare their operands first, so all must write the same values. "
      "Broadcast or all-reduce what differs, or make the write by hand, outside "
      "lazyshard.collective().";
};

}  // namespace lazyshard
