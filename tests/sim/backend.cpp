// A c10d backend with NCCL's rules for streams and for the lifetime of operands, or with gloo's.

#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <cstring>
#include <list>
#include <set>

#include "communicator.h"
#include "counts.h"
#include "csrc/compat/c10d.h"
#include "fallback.h"
#include "memory.h"

namespace sim {
namespace {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

// The operands of works that nobody waited for live until the host knows that those are done.
void keep_until(Moment moment, Tensors operands) {
  static auto* const mutex = new std::mutex;
  static auto* const kept = new std::list<std::pair<Moment, Tensors>>;
  std::list<std::pair<Moment, Tensors>> released;  // Outside the lock: a free may take the GIL.
  const Clock host = clock_of_host();
  const std::lock_guard lock(*mutex);
  if (!operands.empty()) {
    kept->emplace_back(moment, std::move(operands));
  }
  for (auto next = kept->begin(); next != kept->end();) {
    if (const auto entry = next++; host.covers(entry->first)) {
      released.splice(released.end(), *kept, entry);
    }
  }
}

// Whether the program's own communicators block at a first use, as the splits always do.
std::atomic<bool> all_connect_lazily = false;

// What isCompleted() tells.
enum class Completion : uint8_t {
  kOnDevice,  // That the results are there.
  kOnHost,    // That gloo has queued their copy back to the device. Only wait() orders that.
  kNever,     // Nothing: gloo's reduce-scatter does its last step in wait().
};

class Work final : public c10d::Work {
 public:
  Work(JobPtr job, Tensors inputs, Tensors outputs, Completion completion)
      : job_(std::move(job)), completion_(completion), operands_(std::move(inputs)) {
    for (const at::Tensor& output : outputs) {
      outputs_.emplace_back(output.getIntrusivePtr());
    }
    std::ranges::move(outputs, std::back_inserter(operands_));
  }

  ~Work() override { keep_until(job_->launch.moment, std::move(operands_)); }

  bool isCompleted() override {
    return completion_ != Completion::kNever && wait_for_job(job_, {}) &&
           (job_->error || completion_ == Completion::kOnHost || query(job_->launch.clock));
  }

  bool isSuccess() const override { return !exception(); }

  std::exception_ptr exception() const override {
    return wait_for_job(job_, {}) ? job_->error : nullptr;
  }

  // As with NCCL, the host waits only for a barrier, or if it gives a timeout.
  bool wait(std::chrono::milliseconds timeout) override {
    const bool timed = timeout != kNoTimeout;
    TORCH_CHECK_WITH(DistBackendError, !timed || wait_for_job(job_, timeout),
                     "sim: ", job_->launch.name, " timed out");
    rethrow_failure(job_);
    if (timed || job_->accesses.empty()) {
      sim::synchronize(job_->launch.clock);
    }
    synchronize();
    return true;
  }

  void synchronize() override {
    order_after(current_stream(), job_->launch.clock);
    Tensors released;
    const std::lock_guard lock(mutex_);
    released.swap(operands_);
  }

  void blockCurrentStream() override { synchronize(); }

  Tensors result() override {
    Tensors tensors;
    for (const auto& output : outputs_) {
      if (auto alive = output.lock()) {
        tensors.emplace_back(std::move(alive));
      }
    }
    return tensors;
  }

  // It is complete at once, and orders the streams of those who wait for it.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const c10::StreamGuard on_stream(as_stream(job_->launch.moment.stream));
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                           std::vector{the_device()});
    future->markCompleted(result());
    return future;
  }

 private:
  JobPtr job_;
  Completion completion_;
  Tensors operands_;
  // Weak, so that holding a work after waiting for it protects nothing.
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> outputs_;
};

// Where a result goes. It holds no tensor, since the communicator's thread must not free one.
struct Target {
  Footprint bytes;
  c10::ScalarType dtype;

  void fill(const at::Tensor& value) const {
    TORCH_INTERNAL_ASSERT(value.nbytes() == bytes.extent());
    if (!bytes.empty()) {
      std::memcpy(twin_of(bytes.begin()), value.contiguous().const_data_ptr(), bytes.extent());
    }
  }

  void fill_reduced(const at::Tensor& rows, c10d::ReduceOp::RedOpType op) const {
    if (bytes.empty()) {
      return;
    }
    const at::Tensor values = rows.clone(c10::MemoryFormat::Contiguous).view(-1).view(dtype);
    fill(reduce(values.view({rows.size(0), -1}), op).to(dtype));
  }

  static at::Tensor reduce(const at::Tensor& rows, c10d::ReduceOp::RedOpType op) {
    switch (op) {
      case c10d::ReduceOp::SUM:
        return rows.sum(0);
      case c10d::ReduceOp::AVG:
        // As ncclAvg does, it divides a sum of integers. For floats it rounds 1/N to the dtype, and
        // multiplies each operand by that.
        if (!rows.is_floating_point()) {
          return rows.sum(0).floor_divide(rows.size(0));
        }
        return rows.mul(rows.new_full({}, 1.0 / static_cast<double>(rows.size(0)))).sum(0);
      case c10d::ReduceOp::MAX:
        return rows.amax(0);
      case c10d::ReduceOp::MIN:
        return rows.amin(0);
      default:
        TORCH_CHECK_NOT_IMPLEMENTED(false, "sim: only SUM, AVG, MAX and MIN are implemented");
    }
  }
};

using Targets = std::vector<Target>;
using Deliver = std::function<void(const Tensors& received, const Targets& targets)>;

class Backend final : public c10d::Backend {
 public:
  Backend(const BackendPtr& gloo, c10::intrusive_ptr<c10d::Store> store, const std::string& name,
          const std::string& group_name)
      : c10d::Backend(gloo->getRank(), gloo->getSize()),
        options_(c10::make_intrusive<Options>(name, gloo->getBackendOptions()->timeout)),
        store_(std::move(store)),
        communicator_(gloo, /*spins=*/!is_like_gloo()) {
    options_->group_name = group_name;
    options_->global_ranks_in_group = gloo->getBackendOptions()->global_ranks_in_group;
  }

  const std::string getBackendName() const override { return options_->backend; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  uint64_t getSequenceNumberForGroup() override { return issued_; }
  bool supportsSplitting() const override { return true; }
  void abort() override {
    aborted_ = true;
    communicator_.abort();
  }
  void shutdown() override { communicator_.shutdown(); }
  bool supportsTensorAlloc(c10::DeviceIndex /*device*/) override { return !is_like_gloo(); }

  at::Tensor allocateTensor(int64_t size, at::TensorOptions options) override {
    const std::lock_guard lock(mutex_);
    return registered_.emplace_back(at::empty({size}, options));
  }

  BackendPtr split(const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
                   const c10::intrusive_ptr<Options>& options) override {
    TORCH_CHECK(getBoundDeviceId(), "sim: like NCCL, only a backend bound to a device can split");
    if (options->group_name == options_->group_name) {
      violation("a split has its parent's name, by which symmetric memory finds a communicator.");
    }
    c10d::Backend& gloo = communicator_.gloo();
    const auto gloo_options = lazyshard::compat::clone_options<c10d::ProcessGroupGloo::Options>(
        *gloo.getBackendOptions());
    gloo_options->timeout = options->timeout;
    // NCCL does not meet through the store, so callers may pass the same one twice.
    const auto own_store =
        c10::make_intrusive<c10d::PrefixStore>(c10::str("split", splits_++, "/", ranks), store);
    lazyshard::compat::list_ranks(gloo);
    const BackendPtr part = gloo.split(own_store, ranks, gloo_options);
    if (!part) {
      return nullptr;
    }
    auto child =
        c10::make_intrusive<Backend>(part, own_store, getBackendName(), options->group_name);
    child->is_split_ = true;
    child->communicator_.note_split(options->group_name);
    child->setBoundDeviceId(getBoundDeviceId());
    return child;
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const int64_t root = options.rootRank;
    return issue(
        "broadcast", c10::str(" from ", root), tensors, tensors, options.asyncOp,
        [root](const Tensors& received, const Targets& targets) {
          targets[0].fill(received[0][root]);
        },
        /*writes=*/root != getRank());
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    const auto op = options.reduceOp.op_;
    return issue("all_reduce", describe(op, tensors), tensors, tensors, options.asyncOp,
                 [op](const Tensors& received, const Targets& targets) {
                   targets[0].fill_reduced(received[0], op);
                 });
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    TORCH_CHECK(std::ssize(outputs.at(0)) == getSize(), "sim: all_gather needs a tensor per rank");
    for (const at::Tensor& output : outputs[0]) {
      check_ratio(output, inputs.at(0), 1);
    }
    return issue("all_gather", "", inputs, outputs[0], options.asyncOp,
                 [](const Tensors& received, const Targets& targets) {
                   for (int64_t rank = 0; rank < std::ssize(targets); ++rank) {
                     targets[rank].fill(received[0][rank]);
                   }
                 });
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return gather_each(outputs, inputs, options);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    if (is_like_gloo()) {
      violation("gloo's coalesced all-gather reads device memory from the host.");
    }
    if (options_->backend == "nccl2-sim") {  // It loops, with no group around the calls.
      WorkPtr last;
      for (size_t index = 0; index < inputs.size(); ++index) {
        last = _allgather_base(outputs.at(index), inputs[index], options);
      }
      return last;
    }
    return gather_each(outputs, inputs, options);
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    check_wholes(inputs, outputs);
    const auto op = options.reduceOp.op_;
    return issue("reduce_scatter", describe(op, inputs), inputs, outputs, options.asyncOp,
                 [op, rank = getRank()](const Tensors& received, const Targets& targets) {
                   for (size_t index = 0; index < targets.size(); ++index) {
                     const auto size = static_cast<int64_t>(targets[index].bytes.extent());
                     targets[index].fill_reduced(received[index].narrow(1, rank * size, size), op);
                   }
                 });
  }

  WorkPtr barrier(const c10d::BarrierOptions& /*options*/) override {
    return issue("barrier", "", {}, {}, true, [](const Tensors&, const Targets&) {});
  }

 private:
  bool is_like_gloo() const { return options_->backend == "gloo"; }

  // NCCL leaves it undefined what happens if only some ranks pass registered memory.
  bool is_registered(const Access& access) const {
    return std::ranges::any_of(registered_, [&](const at::Tensor& memory) {
      return Footprint(memory).overlaps(access.bytes);
    });
  }

  Completion completion_of(std::string_view collective) const {
    if (!is_like_gloo()) {
      return Completion::kOnDevice;
    }
    return collective == "reduce_scatter" ? Completion::kNever : Completion::kOnHost;
  }

  WorkPtr gather_each(Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
    check_wholes(outputs, inputs);
    return issue("all_gather", "", inputs, outputs, options.asyncOp,
                 [](const Tensors& received, const Targets& targets) {
                   for (size_t index = 0; index < targets.size(); ++index) {
                     targets[index].fill(received[index]);
                   }
                 });
  }

  static std::string describe(c10d::ReduceOp::RedOpType op, const Tensors& inputs) {
    return c10::str(" by op ", int{op}, " in ", inputs.at(0).scalar_type());
  }

  static void check_ratio(const at::Tensor& whole, const at::Tensor& part, int ratio) {
    TORCH_CHECK(whole.dtype() == part.dtype() && whole.numel() == part.numel() * ratio,
                "sim: expected ", ratio, " times ", part.numel(), " of ", part.dtype(), ", not ",
                whole.numel(), " of ", whole.dtype());
  }

  // NCCL works in place only if the part is this rank's own share of the whole.
  void check_wholes(const Tensors& wholes, const Tensors& parts) const {
    TORCH_CHECK(wholes.size() == parts.size(), "sim: expected as many outputs as inputs");
    for (size_t index = 0; index < wholes.size(); ++index) {
      check_ratio(wholes[index], parts[index], getSize());
      const Footprint whole(wholes[index]);
      const Footprint part(parts[index]);
      TORCH_CHECK(
          !whole.overlaps(part) || part.begin() == whole.begin() + getRank() * part.extent(),
          "sim: the operands of a collective overlap, but not at this rank's share");
    }
  }

  static Footprint footprint_of(const at::Tensor& tensor) {
    TORCH_CHECK(tensor.device().type() == kSim, "sim: a collective got a tensor on ",
                tensor.device());
    TORCH_CHECK(tensor.is_contiguous(tensor.suggest_memory_format()), "Tensors must be contiguous");
    return Footprint(tensor);
  }

  // NCCL picks an algorithm by the kind and the size, and connects when one is first used. That
  // blocks the host until every rank has come.
  void connect(const char* name, size_t bytes) {
    const std::string algorithm = c10::str(name, bytes < (size_t{16} << 10U)  ? " of few bytes"
                                                 : bytes < (size_t{1} << 20U) ? " of more bytes"
                                                                              : " of many bytes");
    if (const std::lock_guard lock(mutex_);
        is_like_gloo() || !connected_.insert(algorithm).second) {
      return;
    }
    ++counts().connections;
    if (!is_split_ && !all_connect_lazily) {
      return;
    }
    if (store_->add(algorithm, 1) == getSize()) {
      store_->set(algorithm + " is connected", "");
    }
    const double patience = patience_in_seconds();
    const auto deadline =
        std::chrono::steady_clock::now() + std::chrono::duration<double>(patience);
    while (!aborted_ && !store_->check({algorithm + " is connected"})) {
      if (std::chrono::steady_clock::now() > deadline) {
        violation(c10::str("hang: for ", patience, " s the host has waited in the first ",
                           algorithm, " of '", options_->group_name,
                           "', which waits for other ranks."));
      }
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }

  WorkPtr issue(const char* name, const std::string& detail, const Tensors& inputs,
                const Tensors& outputs, bool async, Deliver deliver, bool writes = true) {
    static std::atomic<int> launching = 0;
    static std::atomic<int64_t> turns = 0;
    refuse_service_thread("launched a collective");
    const auto done = c10::make_scope_exit([] { --launching; });
    if (++launching > 1 && !is_like_gloo()) {
      violation("two threads launched collectives at once.");
    }
    connect(name, inputs.empty() ? 0 : inputs[0].nbytes());

    Collective collective{.signature = c10::str(name, detail)};
    std::vector<Access> accesses;
    Targets targets;
    for (const at::Tensor& output : outputs) {
      output.mutable_data_ptr();
      targets.push_back({footprint_of(output), output.scalar_type()});
      accesses.push_back({targets.back().bytes, writes});
    }
    for (const at::Tensor& input : inputs) {
      collective.sent.push_back(footprint_of(input));
      collective.signature += c10::str(" [", input.nbytes(), " bytes]");
      accesses.push_back({collective.sent.back(), false});
    }
    collective.deliver = [deliver = std::move(deliver), targets, writes](const Tensors& received) {
      if (writes) {
        deliver(received, targets);
      }
    };

    const std::lock_guard lock(mutex_);
    for (const Access& access : accesses) {
      collective.signature += is_registered(access) ? " registered" : "";
    }
    ++counts().launches;
    ++counts().collectives;
    if (async) {
      order_after(stream_, clock_of(current_stream()));
    }
    const auto job = std::make_shared<Job>(
        Job{Launch(name, async ? stream_ : current_stream()), std::move(accesses),
            c10::str(name, " number ", issued_ + 1, " of '", options_->group_name, "'"),
            is_like_gloo() ? 0 : ++turns});
    for (const Access& access : job->accesses) {
      check_access(job->launch, access);
    }
    collective.job = job;
    communicator_.submit(std::move(collective));
    ++issued_;
    // For a collective on the caller's stream, only torch's newer NCCL backend returns a work.
    return async || options_->backend == "nccl2-sim"
               ? c10::make_intrusive<Work>(job, inputs, outputs, completion_of(name))
               : nullptr;
  }

  c10::intrusive_ptr<Options> options_;
  c10::intrusive_ptr<c10d::Store> store_;
  Communicator communicator_;
  StreamId stream_ = new_stream();
  std::mutex mutex_;
  std::atomic<uint64_t> issued_ = 0;
  int splits_ = 0;
  bool is_split_ = false;
  std::atomic<bool> aborted_ = false;
  std::set<std::string> connected_;
  Tensors registered_;
};

// A process group is the only way to pass a backend to Python without linking to Python.
void add_backend(const c10::intrusive_ptr<c10d::ProcessGroup>& group, const std::string& name,
                 const std::string& group_name) {
  const BackendPtr backend = c10::make_intrusive<Backend>(group->getBackend(c10::kCPU),
                                                          group->getStore(), name, group_name);
  group->setBackend(kSim, c10d::ProcessGroup::BackendType::CUSTOM, backend);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sim, library) {
  library.def("add_backend", &add_backend);
  library.def("set_lazy_connections", [](bool on) { all_connect_lazily = on; });
}

}  // namespace sim
