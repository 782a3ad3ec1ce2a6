#include "dispatch/handlers/handlers.h"
#include "dispatch/whole_tensors.h"

namespace lazyshard {

void run_communication(const Call& call, const Operands& /*operands*/) {
  run_on_copies(call, Copy::kAll);
}

}  // namespace lazyshard
