#include "arenas.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <mutex>
#include <span>

#include "memory.h"

namespace sim {
namespace {

struct SharedRecord {
  SharedMoment moment;
  size_t begin;
  size_t end;
  bool writes;
  std::array<char, 23> name;
};

// The start of each memfd.
struct SharedRecords {
  pthread_mutex_t mutex;
  size_t count;
  std::array<SharedRecord, 16000> all;

  void lock() {
    if (pthread_mutex_lock(&mutex) == EOWNERDEAD) {
      pthread_mutex_consistent(&mutex);
    }
  }
  void unlock() { pthread_mutex_unlock(&mutex); }
};

constexpr size_t kHeaderBytes = size_t{1} << 20U;
static_assert(sizeof(SharedRecords) <= kHeaderBytes);

struct Segment {
  size_t size;
  bool writable;
  SharedRecords* records;
};

struct Arenas {
  std::recursive_mutex mutex;
  std::map<std::byte*, Segment> segments;
  std::map<std::pair<int64_t, StreamId>, StreamId> streams;  // Each one's number in this process.
  const int64_t process = getpid();
};

Arenas& arenas() {
  static auto* const instance = new Arenas;
  return *instance;
}

void* map_part(void* place, size_t size, int descriptor, off_t offset) {
  const int flags = place != nullptr ? MAP_SHARED | MAP_FIXED : MAP_SHARED;
  void* const start = mmap(place, size, PROT_READ | PROT_WRITE, flags, descriptor, offset);
  TORCH_CHECK(start != MAP_FAILED, "sim: cannot map an arena");
  return start;
}

void check_range(const Launch& launch, SharedRecords& records, const SharedRecord& access) {
  const std::lock_guard lock(records);
  size_t kept = 0;
  std::string race;
  for (const SharedRecord& record : std::span(records.all).first(records.count)) {
    if (record.begin < access.end && access.begin < record.end) {
      const Moment moment = localize(record.moment);
      const bool is_ordered = moment.stream == launch.moment.stream || launch.clock.covers(moment);
      if (!is_ordered && (access.writes || record.writes)) {
        race = c10::str("arena race: ", launch.name, " on stream ", launch.moment.stream,
                        access.writes ? " writes" : " reads", " memory that ", record.name.data(),
                        " on stream ", record.moment.stream,
                        record.moment.process == arenas().process ? "" : " of another rank",
                        " may still be ", record.writes ? "writing" : "reading",
                        ". A wait is missing.");
      }
      if (is_ordered && (access.writes || !record.writes) && access.begin <= record.begin &&
          record.end <= access.end) {
        continue;  // Whatever would race with it would race with this access too.
      }
    }
    records.all[kept++] = record;
  }
  TORCH_CHECK(kept < records.all.size(), "sim: an arena has too many records");
  records.all[kept] = access;
  records.count = kept + 1;
  if (!race.empty()) {
    violation(race);
  }
}

}  // namespace

std::vector<SharedMoment> share(const Clock& clock) {
  const std::lock_guard lock(arenas().mutex);
  std::vector<SharedMoment> moments;
  for (const auto& [name, stream] : arenas().streams) {
    moments.push_back({name.first, name.second, static_cast<uint64_t>(clock.ticks_of(stream))});
  }
  return moments;
}

Moment localize(SharedMoment moment) {
  const std::lock_guard lock(arenas().mutex);
  const auto [entry, is_new] =
      arenas().streams.try_emplace({moment.process, moment.stream}, moment.stream);
  if (is_new && moment.process != arenas().process) {
    entry->second = new_stream();
  }
  return {entry->second, moment.tick};
}

int create_segment(std::byte* place, size_t size) {
  const int descriptor = memfd_create("sim", MFD_CLOEXEC);
  TORCH_CHECK(descriptor >= 0 && ftruncate(descriptor, kHeaderBytes + size) == 0,
              "sim: cannot create an arena");
  map_segment(place, size, descriptor, /*writable=*/true);
  std::memset(twin_of(place), 0xFF, size);  // NaN, so that nobody relies on zeros.
  pthread_mutexattr_t kind;
  pthread_mutexattr_init(&kind);
  pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
  const std::lock_guard lock(arenas().mutex);
  pthread_mutex_init(&arenas().segments.at(place).records->mutex, &kind);
  return descriptor;
}

void map_segment(std::byte* place, size_t size, int descriptor, bool writable) {
  map_part(twin_of(place), size, descriptor, kHeaderBytes);
  auto* const records = static_cast<SharedRecords*>(map_part(nullptr, kHeaderBytes, descriptor, 0));
  const std::lock_guard lock(arenas().mutex);
  arenas().segments[place] = {size, writable, records};
}

void unmap_segment(std::byte* place) {
  const Clock host = clock_of_host();
  const std::lock_guard lock(arenas().mutex);
  const Segment segment = arenas().segments.extract(place).mapped();
  {
    const std::lock_guard held(*segment.records);
    for (const SharedRecord& record :
         std::span(segment.records->all).first(segment.records->count)) {
      if (record.moment.process == arenas().process && !host.covers(localize(record.moment))) {
        keep_violation(c10::str("an arena was unmapped under ", record.name.data(), "."));
        break;
      }
    }
  }
  munmap(segment.records, kHeaderBytes);
  TORCH_CHECK(mmap(twin_of(place), segment.size, PROT_NONE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0) != MAP_FAILED);
}

// Two streams never share the rows of one tensor here, so a strided access counts as its extent.
void check_arena_access(const Launch& launch, const Access& access) {
  const std::lock_guard lock(arenas().mutex);
  SharedRecord record{{arenas().process, launch.moment.stream, launch.moment.tick}};
  record.writes = access.writes;
  std::string_view(launch.name).copy(record.name.data(), record.name.size() - 1);
  localize(record.moment);
  for (std::byte* next = access.bytes.begin(); next < access.bytes.end();) {
    auto found = arenas().segments.upper_bound(next);
    if (found == arenas().segments.begin() ||
        (--found, next >= found->first + found->second.size) ||
        (access.writes && !found->second.writable)) {
      violation(c10::str("illegal address: ", launch.name,
                         " touches an arena where it is not mapped, or writes to a peer's."));
    }
    const auto& [start, segment] = *found;
    record.begin = next - start;
    next = std::min(access.bytes.end(), start + segment.size);
    record.end = next - start;
    check_range(launch, *segment.records, record);
  }
}

}  // namespace sim
