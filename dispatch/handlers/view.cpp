#include "dispatch/handlers/handlers.h"

namespace lazyshard {

void run_view(const Call& call, const Operands& /*operands*/) {
  call.run();
  for (const c10::IValue& result : call.results()) {
    Call::for_each_in(result, restore_key);
  }
}

}  // namespace lazyshard
