#include "timeline.h"

#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include <condition_variable>
#include <mutex>
#include <set>
#include <utility>

#include "counts.h"
#include "pinned.h"

namespace sim {
namespace {

struct Timeline {
  std::mutex mutex;
  std::condition_variable job_finished;
  std::vector<Clock> streams{1};
  Clock host;
  std::vector<JobPtr> jobs;  // Those in flight, and failed ones that nobody has been told of.
  std::vector<std::string> violations;
  std::atomic<bool> implicit_syncs = false;
  std::set<std::string> loaded_kernels;
  std::set<std::string> waits;
  std::string dropped_wait;
};

// Never destroyed, like the device's other state: threads may use it while the process exits.
Timeline& timeline() {
  static auto* const instance = new Timeline;
  return *instance;
}

using JobFilter = std::function<bool(const Job&)>;

bool any_running(const JobFilter& matters) {
  return std::ranges::any_of(timeline().jobs,
                             [&](const JobPtr& job) { return !job->done && matters(*job); });
}

bool is_before(const Job& other, const Job& job) {
  return &other != &job && (job.launch.clock.covers(other.launch.moment) ||
                            (0 < other.turn && other.turn < job.turn));
}

// What keeps `job` from ending, down to the collective that waits for other ranks.
std::string describe_wait_for(const Job& job) {
  const std::string text = c10::str(job.description, " on stream ", job.launch.moment.stream);
  for (const JobPtr& other : timeline().jobs) {
    if (!other->done && is_before(*other, job)) {
      return text + ", which is behind " + describe_wait_for(*other);
    }
  }
  return text + ", which waits for other ranks";
}

// Blocks the host, and throws if one of the jobs has failed.
void wait_for_jobs(std::string_view doing, const JobFilter& matters) {
  const std::chrono::duration<double> patience(patience_in_seconds().load());
  std::unique_lock lock(timeline().mutex);
  if (!timeline().job_finished.wait_for(lock, patience, [&] { return !any_running(matters); })) {
    const auto last = std::find_if(timeline().jobs.rbegin(), timeline().jobs.rend(),
                                   [&](const JobPtr& job) { return !job->done && matters(*job); });
    const std::string wait = describe_wait_for(**last);
    lock.unlock();
    violation(c10::str("hang: for ", patience.count(), " s the host has waited ", doing, " for ",
                       wait, "."));
  }
  std::exception_ptr error;
  std::erase_if(timeline().jobs, [&](const JobPtr& job) {
    const bool failed = job->error && matters(*job);
    if (failed && !error) {
      error = job->error;
    }
    return failed;
  });
  if (error) {
    std::rethrow_exception(error);
  }
}

void check_no_capture() {
  if (capturing()) {
    violation("the host queried or waited for the device while a graph was being captured.");
  }
}

JobFilter covered_by(const Clock& clock) {
  return [&clock](const Job& job) { return clock.covers(job.launch.moment); };
}

void catch_up_with(const Clock& clock) {
  wait_for_jobs("in a sync", covered_by(clock));
  {
    const std::lock_guard lock(timeline().mutex);
    timeline().host.merge(clock);
  }
  settle_pinned_copies();
}

}  // namespace

bool Clock::covers(const Clock& other) const {
  for (StreamId stream = 0; stream < std::ssize(other.ticks_); ++stream) {
    if (ticks_of(stream) < other.ticks_of(stream)) {
      return false;
    }
  }
  return true;
}

void Clock::merge(const Clock& other) {
  ticks_.resize(std::max(ticks_.size(), other.ticks_.size()));
  for (size_t stream = 0; stream < other.ticks_.size(); ++stream) {
    ticks_[stream] = std::max(ticks_[stream], other.ticks_[stream]);
  }
}

void Clock::include(Moment moment) {
  ticks_.resize(std::max<size_t>(ticks_.size(), moment.stream + 1));
  ticks_[moment.stream] = std::max(ticks_[moment.stream], moment.tick);
}

Moment Clock::advance(StreamId stream) {
  ticks_.resize(std::max<size_t>(ticks_.size(), stream + 1));
  return {stream, ++ticks_[stream]};
}

Launch::Launch(const char* name, StreamId stream) : name(name) {
  const std::lock_guard lock(timeline().mutex);
  Clock& of_stream = timeline().streams.at(stream);
  host = timeline().host;
  of_stream.merge(host);
  moment = of_stream.advance(stream);
  clock = of_stream;
}

StreamId& current_stream() {
  // CUDA keeps it in a thread-local with a destructor, which exit() runs before its handlers.
  thread_local bool destroyed = false;
  thread_local const auto mark = c10::make_scope_exit([] { destroyed = true; });
  if (destroyed) {
    violation("the current stream was used after its thread's thread-locals were destroyed.");
  }
  thread_local StreamId stream = 0;
  return stream;
}

std::atomic<bool>& capturing() {
  static std::atomic<bool> flag = false;
  return flag;
}

StreamId new_stream() {
  const std::lock_guard lock(timeline().mutex);
  timeline().streams.emplace_back();
  return std::ssize(timeline().streams) - 1;
}

Clock clock_of(StreamId stream) {
  const std::lock_guard lock(timeline().mutex);
  return timeline().streams.at(stream);
}

Clock clock_of_device() {
  const std::lock_guard lock(timeline().mutex);
  Clock all;
  for (const Clock& stream : timeline().streams) {
    all.merge(stream);
  }
  return all;
}

Clock clock_of_host() {
  const std::lock_guard lock(timeline().mutex);
  return timeline().host;
}

void order_after(StreamId stream, const Clock& clock) {
  const std::lock_guard lock(timeline().mutex);
  timeline().streams.at(stream).merge(clock);
}

bool keeps_wait(StreamId stream, const std::string& what) {
  const std::string wait = "stream " + std::to_string(stream) + " for " + what;
  const std::lock_guard lock(timeline().mutex);
  timeline().waits.insert(wait);
  return wait != timeline().dropped_wait;
}

std::vector<std::string> take_waits() {
  const std::lock_guard lock(timeline().mutex);
  const std::set<std::string> waits = std::exchange(timeline().waits, {});
  return {waits.begin(), waits.end()};
}

void drop_wait(const std::string& wait) {
  const std::lock_guard lock(timeline().mutex);
  timeline().dropped_wait = wait;
}

void refuse_service_thread(const char* what) {
  thread_local const bool is_service = [] {
    std::array<char, 16> name{};
    pthread_getname_np(pthread_self(), name.data(), name.size());
    return std::string_view(name.data()) == "lazyshard-serve";
  }();
  if (is_service) {
    violation(
        c10::str("the service thread ", what, ", which may wait for the rank that it serves."));
  }
}

std::atomic<double>& patience_in_seconds() {
  static std::atomic<double> seconds = 0;
  return seconds;
}

void set_implicit_syncs(bool on) {
  const std::lock_guard lock(timeline().mutex);
  timeline().implicit_syncs = on;
  timeline().loaded_kernels.clear();
}

void before_kernel(const char* name) {
  refuse_service_thread("launched a kernel");
  ++counts().launches;
  if (std::unique_lock lock(timeline().mutex);
      timeline().implicit_syncs && timeline().loaded_kernels.insert(name).second) {
    lock.unlock();
    before_driver_call(c10::str("to load ", name).c_str());
  }
}

void before_driver_call(const char* doing) {
  if (timeline().implicit_syncs) {
    wait_for_jobs(doing, covered_by(clock_of_device()));
  }
}

void synchronize(const Clock& clock) {
  check_no_capture();
  ++counts().host_syncs;
  catch_up_with(clock);
}

bool query(const Clock& clock) {
  check_no_capture();
  counts().host_syncs += clock_of_host().covers(clock) ? 0 : 1;  // A host that asks will ask again.
  if (!is_idle(clock)) {
    return false;
  }
  catch_up_with(clock);
  return true;
}

bool is_idle(const Clock& clock) {
  const std::lock_guard lock(timeline().mutex);
  return !any_running(covered_by(clock));
}

void start_job(const JobPtr& job) {
  const std::lock_guard lock(timeline().mutex);
  timeline().jobs.push_back(job);
}

void finish_job(const JobPtr& job, std::exception_ptr error) {
  const std::lock_guard lock(timeline().mutex);
  if (std::exchange(job->done, true)) {
    return;
  }
  job->error = std::move(error);
  if (!job->error) {
    std::erase(timeline().jobs, job);
  }
  timeline().job_finished.notify_all();
}

bool wait_for_job(const JobPtr& job, std::chrono::milliseconds limit) {
  std::unique_lock lock(timeline().mutex);
  return job->done || (limit.count() > 0 &&
                       timeline().job_finished.wait_for(lock, limit, [&] { return job->done; }));
}

void wait_for_jobs_before(const JobPtr& job) {
  const JobFilter earlier = [&](const Job& other) { return is_before(other, *job); };
  std::unique_lock lock(timeline().mutex);
  timeline().job_finished.wait(lock, [&] { return !any_running(earlier); });
}

void wait_for_jobs_touching(const Access& access) {
  wait_for_jobs("to run a kernel", [&](const Job& job) {
    return std::ranges::any_of(job.accesses,
                               [&](const Access& other) { return access.conflicts_with(other); });
  });
}

void rethrow_failure(const JobPtr& job) {
  const std::lock_guard lock(timeline().mutex);
  if (job->error) {
    std::erase(timeline().jobs, job);
    std::rethrow_exception(job->error);
  }
}

void keep_violation(const std::string& message) {
  const std::lock_guard lock(timeline().mutex);
  timeline().violations.push_back(message);
}

void violation(const std::string& message) {
  keep_violation(message);
  TORCH_CHECK(false, "sim: ", message);
}

std::vector<std::string> take_violations() {
  const std::lock_guard lock(timeline().mutex);
  return std::exchange(timeline().violations, {});
}

}  // namespace sim
