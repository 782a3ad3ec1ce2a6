#include "dispatch/handlers/handlers.h"
#include "dispatch/on_shards.h"
#include "dispatch/whole_tensors.h"

namespace lazyshard {

void run_pointwise(const Call& call, const Operands& operands) {
  if (!try_on_shards(call, operands)) {
    run_on_whole_tensors(call, operands);
  }
}

}  // namespace lazyshard
