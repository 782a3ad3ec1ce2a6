#pragma once

#include "csrc/transport/channel.h"
#include "csrc/transport/ledger.h"

namespace lazyshard {

// What a rank brings to a fence, and what all take away.
struct Ballot {
  int64_t reach = 0;              // The most over the ranks.
  std::optional<uint64_t> trace;  // Kept if it is the same on every rank.
  std::vector<bool> flags;        // Set if set on any rank.
};

// Collective. Fails the job, naming the first difference, unless every rank has come for the same
// `topic` (what follows "rank 0 is at ...") after the same writes.
Ballot meet(Channel& channel, Ledger& ledger, std::string_view topic, uint64_t digest, Ballot mine);

// Where a rank's list first departs from rank 0's. A list that has ended shows as an empty line.
using DescribeDifference =
    std::function<std::string(const std::string& first, const std::string& mine)>;

// Collective. The description by the lowest rank whose lines are not rank 0's; empty if none.
std::string first_difference(Channel& channel, const std::vector<std::string>& lines,
                             const DescribeDifference& describe);

}  // namespace lazyshard
