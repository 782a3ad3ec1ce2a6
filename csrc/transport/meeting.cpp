#include "csrc/transport/meeting.h"

#include <sstream>

#include "csrc/tensor/hash.h"
#include "csrc/transport/agreement.h"

namespace lazyshard {
namespace {

constexpr size_t kInlineWords = 256;
constexpr size_t kWordBits = 64;
constexpr std::string_view kMeeting = "for the other ranks";

// Its size is fixed because ranks may disagree on everything else, and gloo aborts the process on a
// message longer than its buffer. Flags that do not fit follow once the ranks are known to agree.
struct Slip {
  uint64_t subject;
  uint64_t trace;
  int64_t reach;
  uint32_t subjects_differ;
  uint32_t traces_differ;
  std::array<uint64_t, kInlineWords> words;
};

Slip merge_slips(Slip a, const Slip& b) {
  a.subjects_differ |= b.subjects_differ | static_cast<uint32_t>(a.subject != b.subject);
  a.traces_differ |= b.traces_differ | static_cast<uint32_t>(a.trace != b.trace);
  a.reach = std::max(a.reach, b.reach);
  std::ranges::transform(a.words, b.words, a.words.begin(), std::bit_or<>());
  return a;
}

[[noreturn]] void explain_disagreement(Channel& channel, Ledger& ledger, std::string_view topic) {
  const int rank = channel.job_rank();
  const int leader = channel.job_rank(0);
  std::string reason =
      first_difference(channel, {std::string(topic)}, [&](auto& first, auto& mine) {
        return c10::str(
            "rank ", leader, " is at ", first, " while rank ", rank, " is at ", mine,
            ". Every rank must make the same backward() calls, optimizer steps and writes "
            "to sharded tensors, in the same order.");
      });
  const std::string when = reason.empty() ? c10::str("before ", topic) : " Before that";
  const std::string writes =
      first_difference(channel, ledger.journal(), [&](auto& first, auto& mine) {
        const auto said = [](const std::string& line) {
          return line.empty() ? "no further write" : line.substr(0, line.rfind('\t'));
        };
        if (said(first) == said(mine)) {
          return c10::str(when, ", ranks ", leader, " and ", rank, " made ", said(mine),
                          " with different values. ", Ledger::kAdviceOnValues);
        }
        return c10::str(when, ", rank ", leader, " made ", said(first), " where rank ", rank,
                        " made ", said(mine), ". ", ledger.advice_on_writes());
      });
  if (reason.empty() && writes.empty()) {
    reason =
        c10::str("the ranks made different writes before ", topic, ". ", ledger.advice_on_writes());
  } else if (writes.empty() && ledger.in_scope()) {
    reason += " " + ledger.advice_on_writes();
  }
  channel.fail(reason + writes, Fault::kDisagreement);
}

}  // namespace

Ballot meet(Channel& channel, Ledger& ledger, std::string_view topic, uint64_t digest,
            Ballot mine) {
  std::vector<bool>& flags = mine.flags;
  std::vector<uint64_t> words(std::max(kInlineWords, flags.size() / kWordBits + 1));
  for (size_t bit = 0; bit < flags.size(); ++bit) {
    words[bit / kWordBits] |= static_cast<uint64_t>(flags[bit]) << (bit % kWordBits);
  }
  Slip slip{mix(mix(hash_text(topic), digest), flags.size()),
            mine.trace.value_or(0),
            mine.reach,
            0,
            static_cast<uint32_t>(!mine.trace),
            {}};
  std::copy_n(words.begin(), kInlineWords, slip.words.begin());
  all_reduce<Slip>(channel, {&slip, 1}, merge_slips, kMeeting);
  if (slip.subjects_differ != 0) {
    explain_disagreement(channel, ledger, topic);
  }
  std::ranges::copy(slip.words, words.begin());
  if (words.size() > kInlineWords) {
    all_reduce(channel, std::span(words).subspan(kInlineWords), std::bit_or<>(), kMeeting);
  }
  for (size_t bit = 0; bit < flags.size(); ++bit) {
    flags[bit] = (words[bit / kWordBits] >> (bit % kWordBits) & 1U) != 0;
  }
  return {slip.reach, slip.traces_differ != 0 ? std::nullopt : mine.trace, std::move(flags)};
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
