#pragma once

namespace lazyshard {

// Claims the dispatch key the first time. After that it covers the ops and kernels that have been
// defined since, and is cheap if there are none.
void register_kernels();

}  // namespace lazyshard
