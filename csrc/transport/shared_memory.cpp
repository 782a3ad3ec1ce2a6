#include "csrc/transport/shared_memory.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/error.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>

#include "csrc/control/agreement.h"
#include "csrc/util/hash.h"

namespace lazyshard {
namespace {

// Equal for processes that see one another under /proc.
uint64_t process_space() {
  std::string boot;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), boot);
  struct stat pids {};
  stat("/proc/self/ns/pid", &pids);
  return mix(hash_text(boot), pids.st_ino);
}

uint64_t inode_of(int descriptor) {
  struct stat status {};
  return fstat(descriptor, &status) == 0 ? status.st_ino : 0;
}

at::Tensor map_file(int descriptor, int64_t size, int protection) {
  void* address = mmap(nullptr, size, protection, MAP_SHARED, descriptor, 0);
  if (address == MAP_FAILED) {
    return {};
  }
  return at::from_blob(
      address, {size}, [size](void* data) { munmap(data, size); }, at::kByte);
}

}  // namespace

SharedMemory share_memory(Channel& channel, int64_t size) {
  size = std::max<int64_t>(size, 1);
  int descriptor = -1;
  const auto close_descriptor = c10::make_scope_exit([&] { close(descriptor); });
  SharedMemory memory;
  const auto blocked = [&](const char* step) {
    if (memory) {
      memory.error = c10::str("rank ", channel.global_rank(), " could not ", step, " (",
                              c10::utils::str_error(errno), ")");
    }
  };

  struct {
    uint64_t space, process, descriptor, inode;
  } origin{};
  if (channel.rank() == 0) {
    descriptor = memfd_create("lazyshard", MFD_CLOEXEC);
    if (descriptor < 0 || ftruncate(descriptor, size) != 0) {
      blocked("create shared memory");
    }
    origin = {process_space(), static_cast<uint64_t>(getpid()), static_cast<uint64_t>(descriptor),
              inode_of(descriptor)};
  }
  broadcast(channel, {reinterpret_cast<std::byte*>(&origin), sizeof(origin)}, "to share memory");

  if (origin.space != process_space()) {
    memory.error = c10::str("ranks ", channel.global_rank(0), " and ", channel.global_rank(),
                            " are on different hosts or containers");
  } else if (channel.rank() != 0) {
    const std::string path = c10::str("/proc/", origin.process, "/fd/", origin.descriptor);
    descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (descriptor < 0 || inode_of(descriptor) != origin.inode) {
      blocked("open rank 0's shared memory");
    }
  }
  if (memory) {
    memory.writable = map_file(descriptor, size, PROT_READ | PROT_WRITE);
    memory.readable = map_file(descriptor, size, PROT_READ);
    if (!memory.writable.defined() || !memory.readable.defined()) {
      blocked("map shared memory");
    }
  }
  const std::string error = first_text(channel, memory.error);
  return error.empty() ? memory : SharedMemory{{}, {}, error};
}

}  // namespace lazyshard
