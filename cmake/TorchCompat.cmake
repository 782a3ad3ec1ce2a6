# Sets TORCH_RELEASE, and defines torch_compat: torch as lazyshard's own sources compile against it.

file(STRINGS "${TORCH_INCLUDE_DIR}/torch/headeronly/version.h" TORCH_RELEASE REGEX "\"[0-9]")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" TORCH_RELEASE "${TORCH_RELEASE}")
if(TORCH_RELEASE VERSION_LESS 2.11)
  message(FATAL_ERROR "lazyshard needs torch 2.11 or later, and ${TORCH_ROOT} is ${TORCH_RELEASE}.")
endif()

add_library(torch_compat INTERFACE)
target_link_libraries(torch_compat INTERFACE lazyshard::torch)
target_compile_definitions(torch_compat INTERFACE USE_C10D_GLOO)
if(TORCH_RELEASE VERSION_LESS 2.17 AND EXISTS "${TORCH_INCLUDE_DIR}/ATen/ops/empty.h")
  # Not SYSTEM, so that it is searched before torch's own folder.
  target_include_directories(torch_compat INTERFACE csrc/compat/narrow_includes)
  target_compile_definitions(torch_compat INTERFACE AT_PER_OPERATOR_HEADERS)
endif()
if(NOT EXISTS "${TORCH_INCLUDE_DIR}/gloo")
  target_include_directories(torch_compat SYSTEM INTERFACE csrc/compat/gloo_declarations)
endif()
