#include "dispatch/handlers/handlers.h"
#include "dispatch/lists.h"
#include "dispatch/whole_tensors.h"

namespace lazyshard {

void run_gathered(const Call& call, const Operands& operands) {
  if (!(lists_match(call) && try_in_parts(call, {}))) {
    run_on_whole_tensors(call, operands);
  }
}

}  // namespace lazyshard
