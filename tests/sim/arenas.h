#pragma once

#include "timeline.h"

// Device memory that several processes map. It is a memfd, which also holds the records of who has
// accessed it. So a race between two ranks shows as one between two streams does.

namespace sim {

// A stream's moment as every process knows it.
struct SharedMoment {
  int64_t process;
  StreamId stream;
  uint64_t tick;
};

// What `clock` covers of the streams, of any process, that have accessed an arena.
std::vector<SharedMoment> share(const Clock& clock);
// Another process's streams get numbers among this one's.
Moment localize(SharedMoment moment);

// Returns a descriptor for the new memory.
int create_segment(std::byte* place, size_t size);
void map_segment(std::byte* place, size_t size, int descriptor, bool writable);
void unmap_segment(std::byte* place);

void check_arena_access(const Launch& launch, const Access& access);

}  // namespace sim
