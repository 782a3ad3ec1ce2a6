#include "csrc/control/link.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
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
  EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

// The name of the Unix socket comes last in what a rank puts in the store.
sockaddr_un local_address(const std::vector<uint8_t>& endpoint) {
  std::array<uint32_t, 4> name{};
  std::memcpy(name.data(), &endpoint[endpoint.size() - sizeof(name)], sizeof(name));
  sockaddr_un address{.sun_family = AF_UNIX};
  c10::str("lazyshard-", c10::Join("-", name))
      .copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  return address;
}

// The two ends of a job of two ranks. `edit` changes what the second learns of the first.
std::pair<Descriptor, Descriptor> rank_pair(const std::function<void(std::vector<uint8_t>&)>& edit =
                                                [](auto&) {}) {
  c10d::HashStore store;
  const auto join = [&](int rank) {
    return std::move(connect_ranks(store, rank, {0, 1}, std::chrono::seconds(20))[1 - rank]);
  };
  auto first = std::async(std::launch::async, join, 0);
  std::vector<uint8_t> endpoint = store.get("0");
  edit(endpoint);
  store.set("0", endpoint);
  Descriptor second = join(1);
  return {first.get(), std::move(second)};
}

// As from another host, its Unix socket is not to be found.
void move_away(std::vector<uint8_t>& endpoint) { ++endpoint.back(); }

std::vector<std::byte> counting_from(size_t first, size_t size) {
  std::vector<std::byte> bytes(size);
  std::ranges::generate(bytes, [&] { return std::byte(first++ % 251); });
  return bytes;
}

Pieces whole(std::vector<std::byte>& bytes) { return Pieces({bytes.data(), std::ssize(bytes)}); }

// What Note [Frames] describes, for a test that plays the peer.
struct WireHeader {
  enum : int64_t { kMessage, kData, kReady, kLent, kReturned, kIntact };
  int64_t kind = 0;
  int64_t tag = 0;
  int64_t size = 0;
};

// Plays a peer, on a socket that it makes block.
struct Impostor {
  explicit Impostor(Descriptor end) : socket(std::move(end)) {
    const timeval patience{20, 0};
    fcntl(socket.get(), F_SETFL, 0);
    setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
  }
  void say(WireHeader header, std::span<const std::byte> payload = {}) const {
    EXPECT_EQ(send(socket.get(), &header, sizeof(header), 0), sizeof(header));
    if (!payload.empty()) {
      EXPECT_EQ(send(socket.get(), payload.data(), payload.size(), 0), payload.size());
    }
  }
  int64_t hear(std::span<std::byte> payload = {}) const {
    WireHeader header;
    EXPECT_EQ(recv(socket.get(), &header, sizeof(header), MSG_WAITALL), sizeof(header));
    if (!payload.empty()) {
      EXPECT_EQ(recv(socket.get(), payload.data(), payload.size(), MSG_WAITALL), payload.size());
    }
    return header.kind;
  }

  Descriptor socket;
};

// In pieces of up to `longest` bytes, some of them empty.
Pieces cut(std::vector<std::byte>& bytes, int64_t longest, std::mt19937& random) {
  std::vector<Span> spans;
  for (int64_t begin = 0; begin < std::ssize(bytes); begin += spans.back().size) {
    const auto size = static_cast<int64_t>(random() % (longest + 1));
    spans.push_back({bytes.data() + begin, std::min(size, std::ssize(bytes) - begin)});
  }
  return Pieces(spans);
}

bool becomes_readable(const Descriptor& socket) {
  pollfd readable{socket.get(), POLLIN, 0};
  return poll(&readable, 1, 20000) == 1;
}

// Whether the other end closes without having said anything.
bool is_dropped(const Descriptor& socket) {
  char byte = 0;
  return becomes_readable(socket) && recv(socket.get(), &byte, 1, 0) <= 0;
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
    sent[index] = counting_from(index, 1 + random() % (size_t{1} << (random() % 21)));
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
  using Header = WireHeader;
  constexpr int64_t kTooLong = Connection::kMaxEagerBytes + 1;
  for (const Header header :
       {Header{0, 0, kTooLong}, Header{0, 0, INT64_MAX}, Header{0, 0, -1}, Header{1, 7, kTooLong},
        Header{1, -7, kTooLong}, Header{1, Connection::kPacedTag, Connection::kMaxPacedBytes + 1},
        Header{1, 5, 0}, Header{Header::kLent, 5, 8}, Header{Header::kLent, 7, kTooLong},
        Header{Header::kReturned}, Header{Header::kIntact}, Header{9, 0, 0}}) {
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

TEST(Link, LendsBothWaysAtOnceAmongCopiesAndASendsMemoryMayChangeOnceItIsDone) {
  auto [left, right] = rank_pair();
  std::array<std::vector<std::byte>, 16> sent;
  std::array<std::vector<std::byte>, sent.size()> received;
  std::array<LinkEnd, 2> ends{LinkEnd(std::move(left)), LinkEnd(std::move(right))};
  std::mt19937 random(0);
  for (size_t index = 0; index < sent.size(); ++index) {
    sent[index] = counting_from(index, 1 + random() % (3 * Connection::kMinLentBytes));
    received[index].resize(sent[index].size());
  }
  const auto expected = sent;
  std::vector<OperationPtr> sends;
  std::vector<OperationPtr> receives;
  for (size_t index = 0; index < sent.size(); ++index) {
    const int64_t longest = int64_t{512} << (random() % 13);
    Link& from = ends[index % 2].link;
    Link& to = ends[1 - index % 2].link;
    sends.push_back(from.send(0, 0, cut(sent[index], longest, random), nullptr));
    receives.push_back(to.receive(0, 0, cut(received[index], longest, random), nullptr));
  }
  for (size_t index = 0; index < sent.size(); ++index) {
    ASSERT_EQ(ends[index % 2].wait(sends[index]), State::kDone);
    std::ranges::fill(sent[index], std::byte{255});
  }
  for (size_t index = 0; index < sent.size(); ++index) {
    ASSERT_EQ(ends[1 - index % 2].wait(receives[index]), State::kDone);
  }
  EXPECT_TRUE(received == expected);
}

TEST(Link, ALentSendEndsOnlyWhenItIsReturnedOrThePeerIsGone) {
  for (const bool returns : {true, false}) {
    auto [ours, theirs] = rank_pair();
    std::vector<std::byte> sent(Connection::kMinLentBytes, std::byte{7});
    std::vector<std::byte> received(sent.size());
    LinkEnd end(std::move(ours));
    Impostor peer(std::move(theirs));
    const OperationPtr lent = end.link.send(0, -1, whole(sent), nullptr);
    ASSERT_EQ(peer.hear(received), WireHeader::kLent);
    EXPECT_TRUE(received == sent);
    ASSERT_TRUE(end.link.send_message(0, {}));
    ASSERT_EQ(peer.hear(), WireHeader::kMessage);  // So the link is past the lent frame.
    EXPECT_EQ(lent->state, State::kPending);
    if (returns) {
      peer.say({WireHeader::kReturned});
      EXPECT_EQ(peer.hear(), WireHeader::kIntact);
    }
    peer.socket = Descriptor();
    EXPECT_EQ(end.wait(lent), returns ? State::kDone : State::kFailed);
  }
}

TEST(Link, LentDataCountsOnlyIfTheSenderThenCallsItIntact) {
  for (const bool is_intact : {true, false}) {
    auto [ours, theirs] = rank_pair();
    std::vector<std::byte> sent(Connection::kMinLentBytes, std::byte{7});
    std::vector<std::byte> received(sent.size());
    LinkEnd end(std::move(ours));
    Impostor peer(std::move(theirs));
    const OperationPtr receive = end.link.receive(0, -1, whole(received), nullptr);
    peer.say({WireHeader::kLent, -1, std::ssize(sent)}, sent);
    ASSERT_EQ(peer.hear(), WireHeader::kReturned);
    EXPECT_EQ(receive->state, State::kPending);
    if (is_intact) {
      peer.say({WireHeader::kIntact});
    }
    peer.socket = Descriptor();
    EXPECT_EQ(end.wait(receive), is_intact ? State::kDone : State::kFailed);
  }
}

TEST(Splicer, CopiesIfItGetsNoPipe) {
  const auto [ours, theirs] = rank_pair();
  char byte = 'a';
  iovec piece{&byte, 1};
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit none{0, limit.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &none), 0);
  const int64_t count = Splicer().send(ours.get(), {.msg_iov = &piece, .msg_iovlen = 1});
  setrlimit(RLIMIT_NOFILE, &limit);
  ASSERT_EQ(count, 1);
  byte = 'b';
  ASSERT_TRUE(becomes_readable(theirs));
  ASSERT_EQ(recv(theirs.get(), &byte, 1, 0), 1);
  EXPECT_EQ(byte, 'a');
}

TEST(Link, ClosesOnAPeerThatSendsTooFarAheadOfTheReceives) {
  auto [ours, theirs] = socket_pair();
  LinkEnd end(std::move(ours));
  const Impostor peer(std::move(theirs));
  const WireHeader header{WireHeader::kData, 7, Connection::kMaxEagerBytes};
  std::vector<std::byte> frame(sizeof(header) + header.size);
  std::memcpy(frame.data(), &header, sizeof(header));
  int64_t sent = 0;
  while (sent < 2 * Connection::kMaxEarlyBytes &&
         send(peer.socket.get(), frame.data(), frame.size(), MSG_NOSIGNAL) == std::ssize(frame)) {
    sent += header.size;
  }
  EXPECT_NEAR(sent, Connection::kMaxEarlyBytes, Connection::kMaxEarlyBytes / 16.0);
}

TEST(Splicer, SurvivesAPeerThatIsGone) {
  auto [ours, theirs] = rank_pair();
  theirs = Descriptor();
  shutdown(ours.get(), SHUT_WR);
  char byte = 0;
  iovec piece{&byte, 1};
  std::thread([&, socket = ours.get()] {
    EXPECT_EQ(Splicer().send(socket, {.msg_iov = &piece, .msg_iovlen = 1}), -1);
  }).join();
}

TEST(Rendezvous, RanksOfOneHostTakeAUnixSocketAndOthersTcpWithoutDelay) {
  const auto [left, right] = rank_pair();
  EXPECT_TRUE(stays_on_host(left) && stays_on_host(right));
  const auto [near, far] = rank_pair(move_away);
  for (const Descriptor* socket : {&near, &far}) {
    int is_on = 0;
    socklen_t size = sizeof(is_on);
    EXPECT_FALSE(stays_on_host(*socket));
    ASSERT_EQ(getsockopt(socket->get(), IPPROTO_TCP, TCP_NODELAY, &is_on, &size), 0);
    EXPECT_TRUE(is_on);
  }
}

TEST(Rendezvous, AnotherUserWhoHasARemotePeersNameIsToldNothing) {
  const auto become = [](uid_t user) {  // In this thread alone, unlike seteuid.
    return syscall(SYS_setresuid, -1, user, -1) == 0;
  };
  if (geteuid() != 0 || !become(65534) || !become(0)) {
    GTEST_SKIP() << "it needs root";
  }
  const Descriptor squatter(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0));
  const auto [near, far] = rank_pair([&](std::vector<uint8_t>& endpoint) {
    move_away(endpoint);
    const sockaddr_un address = local_address(endpoint);
    EXPECT_EQ(bind(squatter.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)),
              0);
    EXPECT_TRUE(become(65534) && listen(squatter.get(), 1) == 0 && become(0));
  });
  EXPECT_FALSE(stays_on_host(far));
  const Descriptor visit(accept(squatter.get(), nullptr, nullptr));
  ASSERT_TRUE(visit);
  EXPECT_TRUE(is_dropped(visit));
}

TEST(Rendezvous, AcceptsOnlyThoseWhoHaveTheTokenAndThenStopsListening) {
  for (const bool is_local : {false, true}) {
    c10d::HashStore store;
    const auto join = [&](int rank) {
      return connect_ranks(store, rank, {0, 1}, std::chrono::seconds(20));
    };
    auto first = std::async(std::launch::async, join, 0);
    const std::vector<uint8_t> endpoint = store.get("0");
    store.set("1", endpoint);  // So that rank 0 starts to accept.
    const sockaddr_un local = local_address(endpoint);
    const auto* address = is_local ? reinterpret_cast<const sockaddr*>(&local)
                                   : reinterpret_cast<const sockaddr*>(endpoint.data());
    const socklen_t size = is_local ? sizeof(local) : sizeof(sockaddr_in6);
    const auto call = [&] {
      Descriptor caller(socket(address->sa_family, SOCK_STREAM, 0));
      return connect(caller.get(), address, size) == 0 ? std::move(caller) : Descriptor();
    };
    const Descriptor silent = call();
    const Descriptor guessing = call();
    const std::array<int64_t, 3> hello{0, 0, 1};  // A wrong token, and the rank that is missing.
    ASSERT_EQ(send(guessing.get(), hello.data(), sizeof(hello), 0), sizeof(hello));
    EXPECT_TRUE(is_dropped(guessing));

    const std::vector<Descriptor> second = join(1);
    const std::vector<Descriptor> sockets = first.get();
    ASSERT_EQ(send(second[0].get(), "x", 1, 0), 1);
    EXPECT_TRUE(becomes_readable(sockets[1]));
    EXPECT_TRUE(is_dropped(silent));
    EXPECT_FALSE(call());
  }
}

}  // namespace lazyshard
