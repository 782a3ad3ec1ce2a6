#include "dispatch/handlers/handlers.h"

namespace lazyshard {

void run_record_stream(const Call& call, const Operands& /*operands*/) {
  if (ShardedStorage* storage = ShardedStorage::of(call.argument(0).toTensor())) {
    storage->context().record_stream(*storage, call.argument(1).toStream());
  }
  call.finish({});
}

}  // namespace lazyshard
