#pragma once

#include "csrc/compat/c10d_fwd.h"
#include "csrc/control/fence_vote.h"
#include "csrc/control/offers.h"
#include "csrc/control/write_offers.h"

// Note [Shards and replicas]
// The ranks of a context form a 2-D mesh. The ranks of a row (the shard dimension) split each
// tensor among them, and the rows are copies of one another: full sharding has one row, and
// no_shard one column. Reads stay within a row. Votes and gradients go along the row, then down the
// column (the replicate dimension), which reaches every rank.

namespace lazyshard {

struct Groups;
struct MeshDimension;

// This rank's channels to its row and its column, and the small collectives over the whole mesh.
class Mesh {
 public:
  // Collective.
  Mesh(const Groups& groups, c10::Device device, WriteLog& log);
  ~Mesh();

  Channel& shard_dim() { return row_.channel; }
  const Channel& shard_dim() const { return row_.channel; }
  Channel& replicate_dim() { return column_.channel; }
  std::array<Channel*, 2> channels() { return {&row_.channel, &column_.channel}; }
  Watchdog& watchdog() { return watchdog_; }
  CollectiveOrder& order() { return order_; }
  Offers& offers() { return offers_; }
  WriteOffers& write_offers() { return write_offers_; }

  int size() const { return row_.channel.size() * column_.channel.size(); }
  bool is_first() const { return row_.channel.rank() == 0 && column_.channel.rank() == 0; }
  bool is_replicated() const { return column_.channel.size() > 1; }
  // Whether this rank's row and column are among those global ranks.
  bool is_within(std::vector<int> ranks);

  // Starts to listen, once the channels have their subscribers.
  void start();
  // Every rank has come to the exit handshake, so close() may count on them all.
  void note_handshake() { has_shaken_hands_ = true; }
  void close();

  // Collective. A communicator for `device` over the ranks of one of the channels; null if this
  // rank is alone there.
  CommunicatorPtr communicator(const Channel& channel, c10::Device device);
  // Collective the first time. The same for host memory, whatever the group's backend. The
  // channel's waits must time its collectives: give them kNoTimeout.
  CommunicatorPtr host_communicator(const Channel& channel);

  // Around each barrier, so that a wait that cannot end is given up or explained.
  void reach_barrier(std::string_view topic, int64_t epoch);
  void pass_barrier();

  // As their namesakes for one channel. A vote's `trace` concerns the row alone.
  FenceVote vote(std::string_view topic, uint64_t digest, FenceVote mine);
  void broadcast(Span bytes, std::string_view doing);
  std::string first_text(const std::string& text);
  // The global ranks, row by row.
  std::vector<int64_t> all_ranks();
  // The sum of a host tensor of any size, dense or sparse.
  at::Tensor sum(at::Tensor tensor);

  using Describe =
      std::function<std::string(const std::string& first, int first_rank, const std::string& mine)>;
  std::string first_difference(const std::vector<std::string>& lines, const Describe& describe);

 private:
  struct Handles;  // To c10d's objects.
  struct Dimension {
    Dimension(const MeshDimension& ranks, c10::Device device, Watchdog& watchdog);

    const std::unique_ptr<Handles> handles;
    Channel channel;
  };

  Dimension& dimension_of(const Channel& channel) {
    return &channel == &row_.channel ? row_ : column_;
  }

  WriteLog& log_;
  CollectiveOrder order_{log_};
  Teardown teardown_;
  Watchdog watchdog_;
  Dimension row_;
  Dimension column_;
  Offers offers_{row_.channel, column_.channel};
  WriteOffers write_offers_{row_.channel, column_.channel};
  bool has_shaken_hands_ = false;
  std::optional<bool> closed_broken_;
};

}  // namespace lazyshard
