#include "csrc/runtime/setup/partition.h"

#include <algorithm>
#include <string_view>

namespace lazyshard {
namespace {

// Below this a gather is mostly latency. Small models merge less, or they would be one unit.
constexpr int64_t kWorthwhileBytes = int64_t{512} << 10U;
constexpr int64_t kFewestUnits = 16;

struct Run {
  size_t end;
  int64_t bytes;
};

// The name up to its `depth`-th index ("a.3" or "a.3.b.0" of "a.3.b.0.weight"), else its module.
std::string_view block_of(std::string_view name, int depth) {
  size_t begin = 0;
  for (size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.', begin)) {
    if (dot > begin && name.find_first_not_of("0123456789", begin) == dot && --depth == 0) {
      return name.substr(0, dot);
    }
    begin = dot + 1;
  }
  return name.substr(0, begin);
}

class Splitter {
 public:
  Splitter(std::span<const Weight> weights, int64_t block_limit, int64_t module_limit)
      : weights_(weights), block_limit_(block_limit), module_limit_(module_limit) {}

  // Finds the blocks in [begin, end), looking deeper inside any that is too large.
  void split(size_t begin, size_t end, int depth) {
    while (begin < end) {
      const std::string_view block = block_of(weights_[begin].name, depth);
      Run run{begin, 0};
      for (; run.end < end && block_of(weights_[run.end].name, depth) == block; ++run.end) {
        run.bytes += weights_[run.end].bytes;
      }
      const bool is_module = block.empty() || block.ends_with('.');
      if (run.bytes <= (is_module ? module_limit_ : block_limit_)) {
        runs.push_back(run);
      } else if (!is_module) {
        split(begin, run.end, depth + 1);
      } else {
        for (size_t index = begin; index < run.end; ++index) {
          runs.push_back({index + 1, weights_[index].bytes});
        }
      }
      begin = run.end;
    }
  }

  std::vector<Run> runs;

 private:
  std::span<const Weight> weights_;
  int64_t block_limit_;
  int64_t module_limit_;
};

}  // namespace

std::vector<size_t> partition(std::span<const Weight> weights,
                              std::optional<int64_t> window_bytes) {
  int64_t total = 0;
  for (const Weight& weight : weights) {
    total += weight.bytes;
  }
  const int64_t limit = window_bytes ? *window_bytes / 2 : total;
  const int64_t block_limit = std::min(limit, total / 2);  // What is most of a model is no block.
  Splitter splitter(weights, block_limit, limit);
  splitter.split(0, weights.size(), 1);

  const int64_t enough = std::min(kWorthwhileBytes, total / kFewestUnits);
  std::vector<size_t> ends;
  int64_t bytes = 0;
  for (const Run& run : splitter.runs) {
    if (ends.empty() || bytes >= enough || bytes + run.bytes > limit) {
      ends.emplace_back();
      bytes = 0;
    }
    ends.back() = run.end;
    bytes += run.bytes;
  }
  return ends;
}

std::string name_of_unit(std::span<const Weight> weights) {
  const auto shortened = [](std::string_view name) {
    const std::string_view block = block_of(name, 1);
    return std::string(
        block.empty() ? name : block.substr(0, block.size() - (block.ends_with('.') ? 1 : 0)));
  };
  const std::string& first = weights.front().name;
  const std::string& last = weights.back().name;
  if (shortened(first) != shortened(last)) {
    return shortened(first) + " to " + shortened(last);
  }
  const auto common = std::ranges::mismatch(first, last).in1 - first.begin();
  return first.substr(0, first.rfind('.', common));
}

}  // namespace lazyshard
