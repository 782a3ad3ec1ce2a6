#include <c10/cuda/CUDAStream.h>
#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <bit>

#include "csrc/device/cuda/driver_api.h"
#include "csrc/device/fast_paths.h"
#include "csrc/device/peer_driver.h"

namespace lazyshard {
namespace cuda {
namespace {

CUdeviceptr address_of(std::byte* data) { return std::bit_cast<CUdeviceptr>(data); }

CUstream stream_of(c10::Device device) { return c10::cuda::getCurrentCUDAStream(device.index()); }

CUmemAllocationProp shareable_on(c10::Device device) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = static_cast<uint8_t>(device.index());
  return properties;
}

// From then on the mapping keeps the memory, and the handle may go.
void map_handle(c10::Device device, Span place, CUmemGenericAllocationHandle handle,
                CUmemAccess_flags access) {
  LAZYSHARD_CALL(cuMemMap, address_of(place.data), place.size, 0, handle, 0);
  const CUmemAccessDesc description{shareable_on(device).location, access};
  try {
    LAZYSHARD_CALL(cuMemSetAccess, address_of(place.data), place.size, &description, 1);
  } catch (const c10::Error&) {
    LAZYSHARD_FIND(cuMemUnmap)(address_of(place.data), place.size);
    throw;
  }
}

// False before CUDA 12.8, and if the driver refuses.
bool try_copy_batch([[maybe_unused]] std::span<const PeerDriver::Copy> copies,
                    [[maybe_unused]] CUstream stream) {
#if CUDA_VERSION >= 12080
  const auto copy_batch = LAZYSHARD_FIND(cuMemcpyBatchAsync);
  if (copy_batch == nullptr) {
    return false;
  }
  std::vector<CUdeviceptr> targets;
  std::vector<CUdeviceptr> sources;
  std::vector<size_t> sizes;
  for (const auto& [to, from] : copies) {
    targets.push_back(address_of(to));
    sources.push_back(address_of(from.data));
    sizes.push_back(from.size);
  }
  CUmemcpyAttributes attributes{};
  attributes.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
  attributes.flags = CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE;
  size_t first = 0;
#if CUDA_VERSION >= 13000
  return copy_batch(targets.data(), sources.data(), sizes.data(), sizes.size(), &attributes, &first,
                    1, stream) == CUDA_SUCCESS;
#else
  size_t failed = 0;
  return copy_batch(targets.data(), sources.data(), sizes.data(), sizes.size(), &attributes, &first,
                    1, &failed, stream) == CUDA_SUCCESS;
#endif
#else
  return false;
#endif
}

class Driver final : public PeerDriver {
 public:
  int64_t granularity(c10::Device device) override {
    const InContext context(device);
    const CUmemAllocationProp properties = shareable_on(device);
    size_t size = 0;
    LAZYSHARD_CALL(cuMemGetAllocationGranularity, &size, &properties,
                   CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    return static_cast<int64_t>(size);
  }

  Span reserve(c10::Device device, int64_t size) override {
    const InContext context(device);
    CUdeviceptr address = 0;
    LAZYSHARD_CALL(cuMemAddressReserve, &address, size, granularity(device), 0, 0);
    return {std::bit_cast<std::byte*>(address), size};
  }

  void unreserve(c10::Device device, Span addresses) override {
    const InContext context(device);
    LAZYSHARD_CALL(cuMemAddressFree, address_of(addresses.data), addresses.size);
  }

  int create(c10::Device device, Span place) override {
    const InContext context(device);
    const CUmemAllocationProp properties = shareable_on(device);
    CUmemGenericAllocationHandle handle = 0;
    LAZYSHARD_CALL(cuMemCreate, &handle, place.size, &properties, 0);
    const auto release = c10::make_scope_exit([&] { LAZYSHARD_FIND(cuMemRelease)(handle); });
    int descriptor = -1;
    LAZYSHARD_CALL(cuMemExportToShareableHandle, &descriptor, handle,
                   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    auto undo = c10::make_scope_exit([&] { close(descriptor); });
    map_handle(device, place, handle, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    undo.release();
    return descriptor;
  }

  void map(c10::Device device, Span place, int descriptor) override {
    const InContext context(device);
    CUmemGenericAllocationHandle handle = 0;
    LAZYSHARD_CALL(cuMemImportFromShareableHandle, &handle,
                   std::bit_cast<void*>(intptr_t{descriptor}),
                   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    const auto release = c10::make_scope_exit([&] { LAZYSHARD_FIND(cuMemRelease)(handle); });
    map_handle(device, place, handle, CU_MEM_ACCESS_FLAGS_PROT_READ);
  }

  void unmap(c10::Device device, Span place) override {
    const InContext context(device);
    LAZYSHARD_CALL(cuMemUnmap, address_of(place.data), place.size);
  }

  int64_t signal_bytes() override { return sizeof(uint32_t); }

  std::byte* pin(c10::Device device, Span host) override {
    const InContext context(device);
    LAZYSHARD_CALL(cuMemHostRegister, host.data, host.size,
                   CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    CUdeviceptr address = 0;
    LAZYSHARD_CALL(cuMemHostGetDevicePointer, &address, host.data, 0);
    return std::bit_cast<std::byte*>(address);
  }

  void unpin(c10::Device device, Span host) override {
    const InContext context(device);
    LAZYSHARD_CALL(cuMemHostUnregister, host.data);
  }

  // By default the write follows a fence over the whole system for the stream's earlier work.
  void post(c10::Device device, std::byte* signal, uint32_t count) override {
    const InContext context(device);
    LAZYSHARD_CALL(cuStreamWriteValue32, stream_of(device), address_of(signal), count,
                   CU_STREAM_WRITE_VALUE_DEFAULT);
  }

  void await(c10::Device device, std::byte* signal, uint32_t count) override {
    const InContext context(device);
    LAZYSHARD_CALL(cuStreamWaitValue32, stream_of(device), address_of(signal), count,
                   CU_STREAM_WAIT_VALUE_GEQ);
  }

  void copy(c10::Device device, std::span<const Copy> copies) override {
    const InContext context(device);
    if (!copies.empty() && !try_copy_batch(copies, stream_of(device))) {
      for (const auto& [to, from] : copies) {
        LAZYSHARD_CALL(cuMemcpyAsync, address_of(to), address_of(from.data), from.size,
                       stream_of(device));
      }
    }
  }
};

}  // namespace
}  // namespace cuda

std::optional<c10::Stream> try_create_stream(c10::Device device) {
  if (!device.is_cuda()) {
    return std::nullopt;
  }
  const cuda::InContext context(device);
  int lowest = 0;
  int highest = 0;
  LAZYSHARD_CALL(cuCtxGetStreamPriorityRange, &lowest, &highest);
  CUstream stream = nullptr;
  LAZYSHARD_CALL(cuStreamCreateWithPriority, &stream, CU_STREAM_NON_BLOCKING, highest);
  return c10::cuda::getStreamFromExternal(stream, device.index()).unwrap();
}

PeerDriver* built_in_peer_driver(c10::Device device) {
  static auto* const driver = new cuda::Driver;  // Arenas may outlive static destructors.
  return device.is_cuda() ? driver : nullptr;
}

}  // namespace lazyshard
