#pragma once

#include <c10/core/Stream.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <string>
#include <vector>

#include "footprint.h"

// Note [What the device promises]
// Kernels run at once, on the thread that launches them, so a missing wait never changes a value.
// It shows in the vector clocks instead: each stream's clock says which work a real device would
// have to finish before that stream's next kernel. One more clock says what the host knows to be
// finished, and everything launched later comes after that. Two conflicting accesses that the
// clocks do not order are a violation, however the timing fell.
//
// Only collectives and waits for signals really run later, because they need their peers. The host
// blocks for one when it synchronizes past it, or launches a kernel that conflicts with it. The
// second teaches the host clock nothing. A wait that outlasts the device's patience is a violation,
// which says what waits for what.
//
// A clock also covers the streams of other processes, as far as signals have told of them. See
// arenas.h.

namespace sim {

using c10::StreamId;

constexpr c10::DeviceType kSim = c10::DeviceType::PrivateUse1;

// Each process has one device.
inline c10::Device the_device() { return {kSim, 0}; }

inline c10::Stream as_stream(StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, the_device(), id);
}

// One launch's place in its stream.
struct Moment {
  StreamId stream = 0;
  uint64_t tick = 0;
};

class Clock {
 public:
  bool covers(Moment moment) const {
    return moment.stream < std::ssize(ticks_) && moment.tick <= ticks_[moment.stream];
  }
  bool covers(const Clock& other) const;
  int64_t ticks_of(StreamId stream) const {
    return stream < std::ssize(ticks_) ? static_cast<int64_t>(ticks_[stream]) : 0;
  }
  void merge(const Clock& other);
  void include(Moment moment);
  Moment advance(StreamId stream);

 private:
  std::vector<uint64_t> ticks_;
};

// A kernel, copy or collective, at the moment that it is put on a stream.
struct Launch {
  Launch(const char* name, StreamId stream);

  const char* name;
  Moment moment;
  Clock clock;  // What it is ordered after, and itself.
  Clock host;
};

// A launch whose work is done by another thread.
struct Job {
  Launch launch;
  std::vector<Access> accesses;
  std::string description;
  // NCCL's kernels may have to take turns, whatever their streams. Such a job has a number, and
  // runs after those with lower ones.
  int64_t turn = 0;
  bool done = false;
  std::exception_ptr error;
};
using JobPtr = std::shared_ptr<Job>;

StreamId& current_stream();
// While set, every stream counts as being captured into a graph. Kernels still run.
std::atomic<bool>& capturing();
StreamId new_stream();
Clock clock_of(StreamId stream);
Clock clock_of_device();
Clock clock_of_host();
void order_after(StreamId stream, const Clock& clock);

// Whether `stream` may wait for `what`, such as "stream 3". A test can list the waits that have
// been asked for, and have the device ignore one of them.
bool keeps_wait(StreamId stream, const std::string& what);
std::vector<std::string> take_waits();
void drop_wait(const std::string& wait);

std::atomic<double>& patience_in_seconds();

// lazyshard's service thread may only copy: anything else could wait for the rank that it serves.
void refuse_service_thread(const char* what);

// On CUDA, the first launch of a kernel and an allocation from the driver may wait for every
// running collective. While this is on they do, and each kernel counts as new once more.
void set_implicit_syncs(bool on);
void before_kernel(const char* name);
void before_driver_call(const char* doing);

// These two advance the host clock, `query` only if it returns true.
void synchronize(const Clock& clock);
bool query(const Clock& clock);

// Whether no job that `clock` covers is running. The host learns nothing.
bool is_idle(const Clock& clock);

void start_job(const JobPtr& job);
// Only the first call for a job counts.
void finish_job(const JobPtr& job, std::exception_ptr error);
bool wait_for_job(const JobPtr& job, std::chrono::milliseconds limit);
void wait_for_jobs_before(const JobPtr& job);
void wait_for_jobs_touching(const Access& access);
void rethrow_failure(const JobPtr& job);

void keep_violation(const std::string& message);
// Throws, and keeps the message too, in case the exception is swallowed.
[[noreturn]] void violation(const std::string& message);
std::vector<std::string> take_violations();

}  // namespace sim
