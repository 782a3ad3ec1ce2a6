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
  virtual bool in_scope() const = 0;

  // What to tell a user whose ranks have made different writes, and used different operands.
  std::string advice_on_writes() const {
    return std::string("Every rank must make the same writes to sharded tensors.") +
           (in_scope() ? " That holds inside a step too. If the optimizer shares out its work, as "
                         "ZeroRedundancyOptimizer and distributed Muon do, use its form for one "
                         "device: the state is sharded already."
                       : "");
  }
  static constexpr std::string_view kAdviceOnValues =
      "Each rank stores a part of a sharded tensor, so all must write the same values. First "
      "broadcast or all-reduce what differs (a tensor, a gradient, a learning rate, a seed), or "
      "pass the parameter in `ignore`.";
};

}  // namespace lazyshard
