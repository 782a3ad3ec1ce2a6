// What torch asks of an accelerator: streams, events, generators and hooks.

#include "device.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/headeronly/version.h>
#include <torch/library.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "communicator.h"
#include "counts.h"
#include "memory.h"
#include "pinned.h"

namespace sim {
namespace {

struct Event {
  Clock clock;
  StreamId stream = 0;
  std::chrono::steady_clock::time_point time;
};

Event& as_event(void* event) { return *static_cast<Event*>(event); }

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kSim; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return the_device(); }
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}

  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() <= 0, "sim: each process has one device, so there is no ", device);
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    setDevice(device);
    return the_device();
  }

  c10::Stream getStream(c10::Device /*device*/) const override {
    return as_stream(current_stream());
  }

  c10::Stream getDefaultStream(c10::Device /*device*/) const override { return as_stream(0); }

  c10::Stream getNewStream(c10::Device /*device*/, int /*priority*/) const override {
    return as_stream(new_stream());
  }

  // As on CUDA, each priority has 32 streams, handed out in turn.
  c10::Stream getStreamFromGlobalPool(c10::Device /*device*/, bool high_priority) const override {
    constexpr size_t kPoolSize = 32;
    static const auto streams = [] {
      std::array<StreamId, 2 * kPoolSize> ids{};
      std::ranges::generate(ids, new_stream);
      return ids;
    }();
    static std::array<std::atomic<size_t>, 2> turns;
    const size_t pool = high_priority ? 1 : 0;
    return as_stream(streams[pool * kPoolSize + turns[pool]++ % kPoolSize]);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    return as_stream(std::exchange(current_stream(), stream.id()));
  }

  bool queryStream(const c10::Stream& stream) const override {
    return query(clock_of(stream.id()));
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    synchronize(clock_of(stream.id()));
  }

#if TORCH_VERSION_MINOR >= 12
  bool isStreamCapturing(const c10::Stream& /*stream*/) const override { return capturing(); }
#endif

  void synchronizeDevice(c10::DeviceIndex /*device*/) const override {
    synchronize(clock_of_device());
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) {
      *event = new Event;
    }
    as_event(*event) = {clock_of(stream.id()), stream.id(), std::chrono::steady_clock::now()};
  }

  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr && as_event(event).stream != stream.id() &&
        keeps_wait(stream.id(), "stream " + std::to_string(as_event(event).stream))) {
      order_after(stream.id(), as_event(event).clock);
    }
  }

  bool queryEvent(void* event) const override {
    return event == nullptr || query(as_event(event).clock);
  }

  void synchronizeEvent(void* event) const override {
    if (event != nullptr) {
      synchronize(as_event(event).clock);
    }
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex /*device*/) const override {
    using Milliseconds = std::chrono::duration<double, std::milli>;
    return Milliseconds(as_event(end).time - as_event(start).time).count();
  }

  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Event*>(event);
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    device_allocator().recordStream(data, stream);
  }
};

// Draws what the CPU would from the same seed, but has a state of its own.
class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(at::Generator cpu = at::detail::createCPUGenerator())
      : GeneratorImpl(the_device(), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        cpu_(std::move(cpu)) {}

  const at::Generator& cpu() const { return cpu_; }
  void set_current_seed(uint64_t seed) override { cpu_.set_current_seed(seed); }
  uint64_t current_seed() const override { return cpu_.current_seed(); }
  uint64_t seed() override { return cpu_.seed(); }
  void set_offset(uint64_t offset) override { cpu_.set_offset(offset); }
  uint64_t get_offset() const override { return cpu_.get_offset(); }

  void set_state(const c10::TensorImpl& state) override {
    cpu_.unsafeGetGeneratorImpl()->set_state(state);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return cpu_.unsafeGetGeneratorImpl()->get_state();
  }

 private:
  Generator* clone_impl() const override { return new Generator(cpu_.clone()); }

  at::Generator cpu_;
};

const at::Generator& default_generator() {
  static const auto* const instance = new at::Generator(at::make_generator<Generator>());
  return *instance;
}

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  void setCurrentDevice(c10::DeviceIndex /*device*/) const override {}
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex /*device*/) const override { return 0; }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex /*device*/) const override { return 0; }
  c10::Device getDeviceFromPtr(void* /*data*/) const override { return the_device(); }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator(); }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*device*/) const override {
    return default_generator();
  }

  at::Generator getNewGenerator(c10::DeviceIndex /*device*/) const override {
    return at::make_generator<Generator>();
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
};

// It is registered before lazyshard's handler, so it runs after that.
void report_at_exit(int status, void* process) {
  if (*static_cast<const pid_t*>(process) != getpid()) {
    return;
  }
  Communicator::check_that_splits_have_ended();
  const std::vector<std::string> violations = take_violations();
  for (const std::string& message : violations) {
    std::fprintf(stderr, "sim: %s\n", message.c_str());
  }
  if (status == 0 && !violations.empty()) {
    std::exit(EXIT_FAILURE);
  }
}

std::vector<int64_t> read_counts() {
  const Counts& all = counts();
  return {all.launches,           all.host_syncs,  all.allocator_misses,
          all.bytes_through_host, all.collectives, all.connections};
}

}  // namespace

at::Generator cpu_generator_behind(const std::optional<at::Generator>& generator) {
  const at::Generator& ours = generator && generator->defined() ? *generator : default_generator();
  TORCH_CHECK(ours.device().type() == kSim,
              "Expected a 'sim' device type for generator but found '", ours.device().type(), "'");
  return ours.get<Generator>()->cpu();
}

TORCH_LIBRARY(sim, library) {
  c10::impl::registerDeviceGuard(kSim, new Guard);
  c10::SetAllocator(kSim, &device_allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  static pid_t process = getpid();
  on_exit(report_at_exit, &process);
  library.def("counts", &read_counts);
  library.def("set_patience", [](double seconds) { patience_in_seconds() = seconds; });
  library.def("set_implicit_syncs", &set_implicit_syncs);
  library.def("set_size", &set_device_size);
  library.def("take_waits", &take_waits);
  library.def("drop_wait", &drop_wait);
  library.def("default_generator", [] { return default_generator(); });
  library.def("take_violations", &take_violations);
  library.def("set_capturing", [](bool on) { capturing() = on; });
}

}  // namespace sim
