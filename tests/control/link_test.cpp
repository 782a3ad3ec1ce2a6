#include "csrc/control/link.h"

#include <gtest/gtest.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <future>
#include <random>

#include "csrc/control/rendezvous.h"

namespace lazyshard {
namespace {

using State = Operation::State;

// A link whose one peer is the other end of a socket pair.
struct LinkEnd {
  explicit LinkEnd(Descriptor socket) : link(only(std::move(socket))) {
    link.start({[this](int /*peer*/, auto /*bytes*/) { ++messages; }, [] {}});
  }
  static std::vector<Descriptor> only(Descriptor socket) {
    std::vector<Descriptor> sockets;
    sockets.push_back(std::move(socket));
    return sockets;
  }
  State wait(const OperationPtr& operation) {
    return link.wait(*operation, std::chrono::steady_clock::now() + std::chrono::seconds(20));
  }

  std::atomic<int> messages = 0;
  Link link;
};

std::pair<Descriptor, Descriptor> socket_pair() {
  std::array<int, 2> ends{};
  EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

// In pieces of up to `longest` bytes, some of them empty.
Pieces cut(std::vector<std::byte>& bytes, int64_t longest, std::mt19937& random) {
  std::vector<Span> spans;
  for (int64_t begin = 0; begin < std::ssize(bytes); begin += spans.back().size) {
    const auto size = static_cast<int64_t>(random() % (longest + 1));
    spans.push_back({bytes.data() + begin, std::min(size, std::ssize(bytes) - begin)});
  }
  return Pieces(spans);
}

// Whether the other end closes without having said anything.
bool is_dropped(const Descriptor& socket) {
  pollfd readable{socket.get(), POLLIN, 0};
  char byte = 0;
  return poll(&readable, 1, 20000) == 1 && recv(socket.get(), &byte, 1, 0) <= 0;
}

}  // namespace

TEST(Link, MatchesSendsOfAnySizeAndPiecesInOrderWhicheverSideIsFirst) {
  auto [left, right] = socket_pair();
  std::vector<std::vector<std::byte>> sent(200);
  std::vector<std::vector<std::byte>> received(sent.size());
  LinkEnd sender(std::move(left));
  LinkEnd receiver(std::move(right));
  std::mt19937 random(0);
  for (size_t index = 0; index < sent.size(); ++index) {
    sent[index].resize(1 + random() % (size_t{1} << (random() % 21)));
    std::ranges::generate(sent[index],
                          [next = index]() mutable { return std::byte(next++ % 251); });
    received[index].resize(sent[index].size());
  }
  std::vector<OperationPtr> sends;
  std::vector<OperationPtr> receives;
  while (sends.size() < sent.size() || receives.size() < sent.size()) {
    const bool sending = random() % 2 == 0;
    const int64_t longest = int64_t{8} << (random() % 18);
    if (const size_t next = sends.size(); sending && next < sent.size()) {
      sends.push_back(sender.link.send(0, next % 3, cut(sent[next], longest, random), nullptr));
    }
    if (const size_t next = receives.size(); !sending && next < sent.size()) {
      receives.push_back(
          receiver.link.receive(0, next % 3, cut(received[next], longest, random), nullptr));
    }
  }
  for (size_t index = 0; index < sent.size(); ++index) {
    ASSERT_EQ(sender.wait(sends[index]), State::kDone);
    ASSERT_EQ(receiver.wait(receives[index]), State::kDone);
  }
  EXPECT_TRUE(received == sent);
}

TEST(Link, UnderANegativeTagOnlyTheDataTravelsAndACancelledReceiveIsPassedOver) {
  auto [left, right] = socket_pair();
  std::vector<std::byte> sent(2 * Connection::kMaxEagerBytes, std::byte{7});
  std::vector<std::byte> untouched(sent.size());
  std::vector<std::byte> received(sent.size());
  const auto whole = [](auto& bytes) { return Pieces({bytes.data(), std::ssize(bytes)}); };
  LinkEnd receiver(std::move(right));
  const OperationPtr cancelled = receiver.link.receive(0, -1, whole(untouched), nullptr);
  const OperationPtr standing = receiver.link.receive(0, -1, whole(received), nullptr);
  receiver.link.cancel(0, cancelled);
  EXPECT_EQ(cancelled->state, State::kFailed);
  char byte = 0;
  EXPECT_EQ(recv(left.get(), &byte, 1, MSG_DONTWAIT), -1);

  LinkEnd sender(std::move(left));
  EXPECT_EQ(sender.wait(sender.link.send(0, -1, whole(sent), nullptr)), State::kDone);
  EXPECT_EQ(receiver.wait(standing), State::kDone);
  EXPECT_TRUE(received == sent);
  EXPECT_TRUE(untouched == std::vector<std::byte>(sent.size()));
}

TEST(Link, ClosesOnAFrameThatIsTooLongOrThatNobodyAskedFor) {
  struct Header {
    int64_t kind;
    int64_t tag;
    int64_t size;
  };
  constexpr int64_t kTooLong = Connection::kMaxEagerBytes + 1;
  for (const Header header :
       {Header{0, 0, kTooLong}, Header{0, 0, INT64_MAX}, Header{0, 0, -1}, Header{1, 7, kTooLong},
        Header{1, -7, kTooLong}, Header{1, Connection::kPacedTag, Connection::kMaxPacedBytes + 1},
        Header{1, 5, 0}, Header{9, 0, 0}}) {
    auto [ours, theirs] = socket_pair();
    std::vector<std::byte> memory(8);
    LinkEnd end(std::move(ours));
    const OperationPtr pending = end.link.receive(0, 5, Pieces({memory.data(), 8}), nullptr);
    ASSERT_EQ(send(theirs.get(), &header, sizeof(header), 0), sizeof(header));
    EXPECT_EQ(end.wait(pending), State::kFailed);
    EXPECT_TRUE(is_dropped(theirs));
    EXPECT_EQ(end.messages, 0);
  }
}

TEST(Rendezvous, AcceptsOnlyThoseWhoHaveTheTokenAndThenClosesItsPort) {
  c10d::HashStore store;
  const auto join = [&](int rank) {
    return connect_ranks(store, rank, {0, 1}, std::chrono::seconds(20));
  };
  auto first = std::async(std::launch::async, join, 0);
  const std::vector<uint8_t> endpoint = store.get("0");
  store.set("1", endpoint);  // So that rank 0 starts to accept.
  const auto* address = reinterpret_cast<const sockaddr*>(endpoint.data());
  const auto call = [&] {
    Descriptor caller(socket(address->sa_family, SOCK_STREAM, 0));
    return connect(caller.get(), address, sizeof(sockaddr_in6)) == 0 ? std::move(caller)
                                                                     : Descriptor();
  };
  const Descriptor silent = call();
  const Descriptor guessing = call();
  const std::array<int64_t, 3> hello{0, 0, 1};  // A wrong token, and the rank that is missing.
  ASSERT_EQ(send(guessing.get(), hello.data(), sizeof(hello), 0), sizeof(hello));
  EXPECT_TRUE(is_dropped(guessing));

  const std::vector<Descriptor> second = join(1);
  const std::vector<Descriptor> sockets = first.get();
  ASSERT_EQ(send(second[0].get(), "x", 1, 0), 1);
  pollfd readable{sockets[1].get(), POLLIN, 0};
  EXPECT_EQ(poll(&readable, 1, 20000), 1);
  EXPECT_TRUE(is_dropped(silent));
  EXPECT_FALSE(call());
}

}  // namespace lazyshard
