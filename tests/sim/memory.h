#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>

#include "timeline.h"

namespace sim {

c10::DeviceAllocator& device_allocator();

// The most that tensors may take at once, arenas aside. 0 lifts that limit.
void set_device_size(int64_t bytes);

// Device pointers fault when the host follows them. This is where their bytes really are.
std::byte* twin_of(const void* device_pointer);

// Addresses outside the allocator, for an arena.
std::byte* reserve_addresses(size_t size);

// Notes an access to device memory, and reports it if it races with an earlier one.
void check_access(const Launch& launch, const Access& access);

// The same, for a kernel that is about to run: on return the bytes are ready for it.
void touch(const Launch& launch, const Access& access);

void resize_storage(const c10::Storage& storage, size_t size);

}  // namespace sim
