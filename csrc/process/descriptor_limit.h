#pragma once

#include <sys/resource.h>

#include <algorithm>

namespace lazyshard {

// Raises the soft limit on file descriptors, as far as the hard one allows. It is usually 1,024.
inline void allow_more_descriptors(int count) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur < limit.rlim_max) {
    limit.rlim_cur = std::min(limit.rlim_max, limit.rlim_cur + count);
    setrlimit(RLIMIT_NOFILE, &limit);
  }
}

}  // namespace lazyshard
