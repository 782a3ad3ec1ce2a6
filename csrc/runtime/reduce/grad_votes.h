#pragma once

#include "csrc/runtime/reduce/leaf.h"
#include "csrc/runtime/scopes.h"

// The ranks' graphs may differ. So they vote at the start of a backward on which gradients to
// expect, and at its end on which came, and which came too late for their bucket.

namespace lazyshard {

// Collective: the opening fence. The leaves that any rank has, in the order of their reductions.
std::vector<Leaf> vote_on_leaves(Runtime& runtime, const Backward& backward);

// The closing vote. A fence carries its flags.
struct GradVotes {
  struct OfLeaf {  // Each is set if it is so on any rank.
    bool arrived;
    bool late;
    bool disturbed;
    bool reached;  // Autograd has brought it, and not only the program.
    bool unedited;
  };

  static std::vector<bool> cast(Leaves leaves, bool wants_norms, bool failed);
  explicit GradVotes(const std::vector<bool>& flags);

  std::vector<OfLeaf> leaves;
  bool any_wants_norms;
  bool any_failed;
};

// Collective. Fails the job, naming the leaf and the first rank on which it is `odd`.
[[noreturn]] void fail_over(Runtime& runtime, const Leaf& leaf, bool odd, std::string_view before,
                            std::string_view after);

}  // namespace lazyshard
