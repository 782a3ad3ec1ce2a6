#include "csrc/control/fence_vote.h"

#include <sstream>

#include "csrc/control/agreement.h"
#include "csrc/util/hash.h"

namespace lazyshard {
namespace {

constexpr size_t kInlineWords = 256;
constexpr size_t kWordBits = 64;
constexpr std::string_view kVoting = "for the other ranks";

// Its size is fixed because ranks may disagree on everything else, and a receive must have its
// sender's size. Flags that do not fit follow once the ranks are known to agree.
struct FenceMessage {
  uint64_t subject;
  uint64_t trace;
  uint32_t subjects_differ;
  uint32_t traces_differ;
  std::array<uint64_t, kInlineWords> words;
};

FenceMessage merge_messages(FenceMessage a, const FenceMessage& b) {
  a.subjects_differ |= b.subjects_differ | static_cast<uint32_t>(a.subject != b.subject);
  a.traces_differ |= b.traces_differ | static_cast<uint32_t>(a.trace != b.trace);
  std::ranges::transform(a.words, b.words, a.words.begin(), std::bit_or<>());
  return a;
}

[[noreturn]] void explain_disagreement(Channel& channel, WriteLog& log, std::string_view topic) {
  const int rank = channel.global_rank();
  const int leader = channel.global_rank(0);
  std::string reason =
      first_difference(channel, {std::string(topic)}, [&](auto& first, auto& mine) {
        return c10::str(
            "rank ", leader, " is at ", first, " while rank ", rank, " is at ", mine,
            ". Every rank must make the same backward() calls outside no_sync, the same "
            "steps after those, and the same collective calls, in the same order.");
      });
  const std::string when = reason.empty() ? c10::str("before ", topic) : " Before that";
  const std::string writes = first_difference(channel, log.journal(), [&](auto& first, auto& mine) {
    const auto said = [](const std::string& line) {
      return line.empty() ? "no further write" : line.substr(0, line.rfind('\t'));
    };
    if (said(first) == said(mine)) {
      return c10::str(when, ", ranks ", leader, " and ", rank, " made ", said(mine),
                      " with different values. ", WriteLog::kAdviceOnValues);
    }
    return c10::str(when, ", rank ", leader, " made ", said(first), " where rank ", rank, " made ",
                    said(mine), ". ", WriteLog::kAdviceOnWrites);
  });
  if (reason.empty() && writes.empty()) {
    reason =
        c10::str("the ranks made different writes before ", topic, ". ", WriteLog::kAdviceOnWrites);
  }
  channel.watchdog().fail(reason + writes, Fault::kDisagreement);
}

}  // namespace

FenceVote vote(Channel& channel, WriteLog& log, std::string_view topic, uint64_t digest,
               FenceVote mine) {
  std::vector<bool>& flags = mine.flags;
  std::vector<uint64_t> words(std::max(kInlineWords, flags.size() / kWordBits + 1));
  for (size_t bit = 0; bit < flags.size(); ++bit) {
    words[bit / kWordBits] |= static_cast<uint64_t>(flags[bit]) << (bit % kWordBits);
  }
  FenceMessage message{mix(mix(hash_text(topic), digest), flags.size()),
                       mine.trace.value_or(0),
                       0,
                       static_cast<uint32_t>(!mine.trace),
                       {}};
  std::copy_n(words.begin(), kInlineWords, message.words.begin());
  all_reduce<FenceMessage>(channel, {&message, 1}, merge_messages, kVoting);
  if (message.subjects_differ != 0) {
    explain_disagreement(channel, log, topic);
  }
  std::ranges::copy(message.words, words.begin());
  if (words.size() > kInlineWords) {
    all_reduce(channel, std::span(words).subspan(kInlineWords), std::bit_or<>(), kVoting);
  }
  for (size_t bit = 0; bit < flags.size(); ++bit) {
    flags[bit] = (words[bit / kWordBits] >> (bit % kWordBits) & 1U) != 0;
  }
  return {std::move(flags), message.traces_differ != 0 ? std::nullopt : mine.trace};
}

void append_value(std::vector<bool>& flags, std::optional<uint64_t> value) {
  for (size_t bit = 0; bit < kWordBits; ++bit) {
    flags.push_back(value && (*value >> bit & 1U) != 0);
    flags.push_back(value && (*value >> bit & 1U) == 0);
  }
}

bool is_one_value(const std::vector<bool>& flags, ptrdiff_t first) {
  return std::count(flags.begin() + first, flags.begin() + first + kValueFlags, true) <=
         kValueFlags / 2;
}

std::string first_difference(Channel& channel, const std::vector<std::string>& lines,
                             const DescribeDifference& describe) {
  std::istringstream firsts(
      first_text(channel, channel.rank() == 0 ? c10::Join("\n", lines) + "\n" : ""));
  std::string difference;
  for (size_t index = 0; channel.rank() != 0; ++index) {
    std::string first;
    std::getline(firsts, first);
    const std::string mine = index < lines.size() ? lines[index] : "";
    if (first != mine) {
      difference = describe(first, mine);
    }
    if (first != mine || mine.empty()) {
      break;
    }
  }
  return first_text(channel, difference);
}

}  // namespace lazyshard
