#pragma once

#include "csrc/runtime/team.h"

// The process's teams. Each serves its peers until the exit handshake, even after
// destroy_process_group().

namespace lazyshard {

// Collective the first time, and again after that team has failed.
std::shared_ptr<Team> team_for(const Groups& groups, c10::Device device);

// The teams in working order, oldest first. Every rank visits them in that order.
// If this rank is about to meet the others, it throws a broken rule that it has not yet been told
// of.
std::vector<std::shared_ptr<Team>> working_teams(bool meeting = true);

// The exit handshake. It runs by itself when the process calls exit(). False if the job must
// end in failure.
bool leave_teams(bool failing);

}  // namespace lazyshard
