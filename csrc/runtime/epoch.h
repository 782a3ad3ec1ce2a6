#pragma once

namespace lazyshard {

// What the ranks are doing between two fences.
enum class Phase { kForward, kBackward, kScope };

struct Epoch {
  Phase phase = Phase::kScope;
  bool follows_backward = false;  // A forward straight after a backward, as when accumulating.
  bool paused = false;            // A backward is stepping, and will go on with its plan.

  // If so, the owners write in place, and only a request for a version is safe.
  bool writes_in_place() const { return phase == Phase::kScope || paused; }
};

}  // namespace lazyshard
