#pragma once

#include <c10/util/intrusive_ptr.h>

// c10d's types, for headers that only pass them on. ProcessGroup.hpp is slow to compile.

namespace c10d {
class Backend;
class ProcessGroup;
class Store;
class Work;
}  // namespace c10d

namespace lazyshard {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;
using WeakGroup = c10::weak_intrusive_ptr<c10d::ProcessGroup>;
using StorePtr = c10::intrusive_ptr<c10d::Store>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

}  // namespace lazyshard
