find_package(GTest QUIET)
if(GTest_FOUND)
  file(GLOB sources CONFIGURE_DEPENDS "*/*_test.cpp")
  add_executable(engine_tests ${sources})
  set_target_properties(engine_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(engine_tests PRIVATE -O0)
  target_link_libraries(engine_tests PRIVATE engine GTest::gtest_main)
  add_test(NAME engine_tests COMMAND engine_tests)
  set_tests_properties(engine_tests PROPERTIES ENVIRONMENT GLOO_SOCKET_IFNAME=lo)
else()
  message(WARNING "The C++ tests are left out: GoogleTest (Debian's libgtest-dev) was not found.")
endif()

# The accelerator that the Python tests load. See sim/timeline.h.
file(GLOB sources CONFIGURE_DEPENDS "sim/*.cpp")
add_library(sim_device SHARED ${sources})
set_target_properties(sim_device PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(sim_device PRIVATE -O1 ${lazyshard_warnings})
target_include_directories(sim_device PRIVATE ..)
target_link_libraries(sim_device PRIVATE torch_compat)
target_link_options(sim_device PRIVATE -Wl,--no-undefined)

# The C++ extension that the Python tests load.
find_package(Python QUIET COMPONENTS Interpreter Development.Module)
if(Python_Development.Module_FOUND AND EXISTS "${TORCH_ROOT}/lib/libtorch_python.so")
  Python_add_library(raw_kernel MODULE package/raw_kernel.cpp)
  target_compile_options(raw_kernel PRIVATE -O0 ${lazyshard_warnings})
  target_link_libraries(raw_kernel PRIVATE lazyshard::torch "${TORCH_ROOT}/lib/libtorch_python.so")
endif()

# A program that uses the public header alone. tests/ops starts its ranks.
add_executable(header_program ops/header_program.cpp)
target_compile_options(header_program PRIVATE -O0 ${lazyshard_warnings})
target_link_libraries(header_program PRIVATE lazyshard)

# Built here for the linter to see. tests/ops builds it as a user would.
add_library(libtorch_example OBJECT EXCLUDE_FROM_ALL ../examples/libtorch/train.cpp)
target_link_libraries(libtorch_example PRIVATE lazyshard)

find_package(benchmark QUIET)
if(benchmark_FOUND)
  add_executable(dispatch_benchmark EXCLUDE_FROM_ALL ../tools/benchmarks/dispatch_benchmark.cpp)
  target_link_libraries(dispatch_benchmark PRIVATE engine benchmark::benchmark)
endif()
