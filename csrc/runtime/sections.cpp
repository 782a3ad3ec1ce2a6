#include "csrc/runtime/sections.h"

#include "csrc/runtime/teams.h"

namespace lazyshard {
namespace {

struct Scope {
  std::string_view topic;
  std::vector<std::shared_ptr<Team>> teams;
};

thread_local std::vector<Scope> open_scopes;
thread_local std::vector<std::vector<Scope>> suspended_scopes;
thread_local std::vector<std::vector<std::unique_ptr<Round>>> open_rounds;

// Calls `step` on every item even if one throws, then throws the first error.
template <typename Items, typename Step>
void for_all(Items& items, Step step) {
  std::exception_ptr first;
  for (auto& item : items) {
    try {
      step(item);
    } catch (...) {
      first = first ? first : std::current_exception();
    }
  }
  if (first) {
    std::rethrow_exception(first);
  }
}

void open_scope(const Scope& scope) {
  open_scopes.push_back({scope.topic, {}});
  try {
    for (const auto& team : scope.teams) {
      team->enter_scope(scope.topic);
      open_scopes.back().teams.push_back(team);
    }
  } catch (...) {
    leave_scope(false);
    throw;
  }
}

}  // namespace

void enter_scope(std::string_view topic, c10::ArrayRef<at::Tensor> tensors) {
  Scope scope{topic, {}};
  for (const at::Tensor& tensor : tensors) {
    const ShardedStorage* storage = ShardedStorage::of(tensor);
    if (storage != nullptr && std::ranges::find(scope.teams, &Team::of(*storage),
                                                &std::shared_ptr<Team>::get) == scope.teams.end()) {
      scope.teams.push_back(Team::of(*storage).shared_from_this());
    }
  }
  open_scope(scope);
}

void enter_step(c10::ArrayRef<at::Tensor> parameters) {
  enter_scope(Team::kStep, parameters);
  for (const at::Tensor& parameter : parameters) {
    if (const ShardedStorage* storage = ShardedStorage::of(parameter)) {
      storage->shard().end_start();
    }
  }
  const auto is_unsynced = [](const at::Tensor& parameter) {
    const ShardedStorage* storage = ShardedStorage::of(parameter);
    return storage != nullptr && storage->shard().unsynced;
  };
  const auto* first = std::ranges::find_if(parameters, is_unsynced);
  if (first == parameters.end()) {
    return;
  }
  Team& team = Team::of(*ShardedStorage::of(*first));
  const auto* local = std::ranges::find_if(parameters, [&](const at::Tensor& parameter) {
    return is_unsynced(parameter) && parameter.grad().defined();
  });
  try {
    const std::string problem = team.mesh().first_text(
        local == parameters.end()
            ? ""
            : c10::str(ShardedStorage::of(*local)->shard().name, " on rank ", team.job_rank()));
    TORCH_CHECK(problem.empty(), "lazyshard: the gradient of ", problem,
                " comes from a backward under no_sync, and has not been averaged. Run the last "
                "backward before a step outside no_sync.");
  } catch (...) {
    leave_scope(false);
    throw;
  }
}

void enter_scope(std::string_view topic) {
  Scope scope{topic, working_teams()};
  std::erase_if(scope.teams, [](const auto& team) { return team->ledger().empty(); });
  open_scope(scope);
}

void leave_scope(bool completed) {
  TORCH_CHECK(!open_scopes.empty(), "lazyshard: there is no collective scope to leave.");
  const Scope scope = std::move(open_scopes.back());
  open_scopes.pop_back();
  for_all(scope.teams, [&](const auto& team) { team->leave_scope(completed); });
}

void before_collective(c10d::ProcessGroup& group, std::string_view op) {
  for (const auto& team : working_teams(/*meeting=*/false)) {
    team->before_collective(op, [&] { return job_ranks_of(group); });
  }
}

void suspend_scopes() {
  std::vector<Scope> scopes = open_scopes;
  try {
    for_all(scopes, [](const Scope&) { leave_scope(true); });
  } catch (...) {
    open_scopes.resize(scopes.size());
    throw;
  }
  suspended_scopes.push_back(std::move(scopes));
}

void resume_scopes(bool completed) {
  const std::vector<Scope> scopes = std::move(suspended_scopes.back());
  suspended_scopes.pop_back();
  try {
    for (size_t index = 0; completed && index < scopes.size(); ++index) {
      open_scope(scopes[index]);
    }
  } catch (...) {
    open_scopes.resize(scopes.size());
    throw;
  }
  open_scopes.resize(scopes.size());  // Empty ones, for the callers that are unwinding to close.
}

int64_t count_open_rounds() { return std::ssize(open_rounds); }

void begin_backward(const Backward& backward) {
  suspend_scopes();
  std::vector<std::unique_ptr<Round>> rounds;
  try {
    for (const auto& team : working_teams()) {
      if (!team->parameters().entries().empty() || !team->replicas().entries().empty()) {
        rounds.push_back(std::make_unique<Round>(team, backward));
      }
    }
  } catch (...) {
    resume_scopes(false);
    throw;
  }
  open_rounds.push_back(std::move(rounds));
}

void end_backward(bool completed) {
  const std::vector<std::unique_ptr<Round>> rounds = std::move(open_rounds.back());
  open_rounds.pop_back();
  try {
    for_all(rounds, [&](const auto& round) { round->finish(completed); });
    for (const auto& round : rounds) {
      round->run_hooks();
    }
  } catch (...) {
    resume_scopes(false);
    if (completed) {  // Otherwise the backward's own error says more.
      throw;
    }
    return;
  }
  resume_scopes(completed);
}

}  // namespace lazyshard
