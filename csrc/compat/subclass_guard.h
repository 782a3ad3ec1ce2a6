#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

namespace lazyshard::compat {

// For code that may meet a tensor subclass with no storage of its own. The subclass runs its ops,
// even inside one of the package's calls, and no mode sees them.
class SubclassGuard {
 public:
  SubclassGuard() {
    Modes::set_state({});
    Functions::set_state(Functions{});
  }
  ~SubclassGuard() {
    Functions::set_state(functions_);
    Modes::set_state(modes_);
  }
  SubclassGuard(const SubclassGuard&) = delete;
  SubclassGuard& operator=(const SubclassGuard&) = delete;

 private:
  using Modes = c10::impl::TorchDispatchModeTLS;
  using Functions = at::impl::PythonTorchFunctionTLS;

  const Modes modes_ = Modes::get_state();
  const Functions functions_ = Functions::get_state();
  const c10::impl::ForceDispatchKeyGuard keys_{
      c10::impl::tls_local_dispatch_key_set().included_,
      c10::impl::tls_local_dispatch_key_set().excluded_ - c10::python_ks};
};

}  // namespace lazyshard::compat
