#pragma once

#include "csrc/control/channel.h"
#include "csrc/control/write_log.h"

namespace lazyshard {

// What a rank brings to a fence, and what all take away.
struct FenceVote {
  std::vector<bool> flags{};        // Set if set on any rank.
  std::optional<uint64_t> trace{};  // Kept if it is the same on every rank.
};

// Collective. Fails the job, naming the first difference, unless every rank has come for the same
// `topic` (what follows "rank 0 is at ...") with the same `digest` of its writes.
FenceVote vote(Channel& channel, WriteLog& log, std::string_view topic, uint64_t digest,
               FenceVote mine = {});

// Flags by which a vote finds out whether every rank that gives a `value` gives the same. They say
// whether some rank has each bit set, and whether some has it clear.
constexpr ptrdiff_t kValueFlags = 128;
void append_value(std::vector<bool>& flags, std::optional<uint64_t> value);
// After the vote, for those that start at `first`.
bool is_one_value(const std::vector<bool>& flags, ptrdiff_t first = 0);

// Where a rank's list first departs from rank 0's. A list that has ended shows as an empty line.
using DescribeDifference =
    std::function<std::string(const std::string& first, const std::string& mine)>;

// Collective. The description by the lowest rank whose lines are not rank 0's; empty if none.
std::string first_difference(Channel& channel, const std::vector<std::string>& lines,
                             const DescribeDifference& describe);

}  // namespace lazyshard
