#pragma once

#include "csrc/transport/meeting.h"

// Note [Shards and replicas]
// The ranks of a team form a grid. The ranks of a row split each tensor among them, and the rows
// are copies of one another: full sharding has one row, and no_shard one column. Reads stay within
// a row. Agreements and gradients go along the row, then down the column, which reaches every rank.

namespace lazyshard {

// This rank's row and column. Either may be null, for one of length one.
struct Groups {
  GroupPtr within;
  GroupPtr across;
  // The job's numbers for their ranks. If these are empty, the backends are asked.
  std::vector<int> within_ranks{};
  std::vector<int> across_ranks{};
};

// This rank's channels to its row and its column, and the small collectives over the whole grid.
class Mesh {
 public:
  // Collective.
  Mesh(const Groups& groups, c10::Device device, Ledger& ledger);
  ~Mesh() { close(); }

  Channel& within() { return within_; }
  const Channel& within() const { return within_; }
  Channel& across() { return across_; }
  int size() const { return within_.size() * across_.size(); }
  bool is_first() const { return within_.rank() == 0 && across_.rank() == 0; }
  bool is_replicated() const { return across_.size() > 1; }
  std::array<Channel*, 2> channels() { return {&within_, &across_}; }

  // Collective. A communicator for `device` over the ranks of one of the channels; null if this
  // rank is alone there. `use` tells several apart.
  BackendPtr communicator(const Channel& channel, c10::Device device, std::string_view use);

  // Before each meeting, so that a wait that cannot end is explained.
  void reach_fence(std::string_view topic);
  CollectiveOrder& order() { return order_; }

  // As their namesakes for one channel. `reach` and `trace` concern the row alone.
  Ballot meet(std::string_view topic, uint64_t digest, Ballot mine);
  void broadcast(Span bytes, std::string_view doing);
  std::string first_text(const std::string& text);
  at::Tensor sum(at::Tensor tensor);

  using Describe =
      std::function<std::string(const std::string& first, int first_rank, const std::string& mine)>;
  std::string first_difference(const std::vector<std::string>& lines, const Describe& describe);

  void close();

 private:
  struct Line {
    WeakGroup group;
    StorePtr store;  // Null if this rank is alone.
  };

  Ledger& ledger_;
  CollectiveOrder order_{ledger_};
  const Line row_;
  const Line column_;
  Channel within_;
  Channel across_;
};

}  // namespace lazyshard
