cmake_minimum_required(VERSION 3.22)
project(lazyshard VERSION 0.1.0 LANGUAGES CXX)

option(LAZYSHARD_TESTS "Build what the tests need" OFF)
option(LAZYSHARD_ONE_UNIT "Compile the engine as one unit: less work in all, but on one core" OFF)
option(LAZYSHARD_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
  message(FATAL_ERROR "lazyshard needs g++ 11 or later, and ${CMAKE_CXX_COMPILER} is "
                      "${CMAKE_CXX_COMPILER_VERSION}. Set CXX to a later one.")
endif()

include(cmake/FindInstalledTorch.cmake)
include(cmake/TorchCompat.cmake)

if(LAZYSHARD_TESTS OR LAZYSHARD_WERROR)
  set(lazyshard_warnings -Wall -Wextra -Wno-missing-field-initializers
                         $<$<BOOL:${LAZYSHARD_WERROR}>:-Werror>)
endif()

# Users wait for this build, and parsing torch's headers is much of it. So the engine is two units of
# about equal cost. `per_op` runs for every op or element. The rest runs once for a message or a
# call from Python, and spends its time in the kernel or in torch, so it is optimized less.
file(GLOB_RECURSE per_message CONFIGURE_DEPENDS csrc/*.cpp dispatch/*.cpp ops/*.cpp)
list(FILTER per_message EXCLUDE REGEX "/csrc/device/cuda/[^/]*$")  # Cuda.cmake chooses among those.
file(GLOB per_op CONFIGURE_DEPENDS
     csrc/device/*.cpp csrc/tensor/*.cpp csrc/transport/average.cpp csrc/store/shard_store.cpp
     csrc/control/fence_vote.cpp
     csrc/runtime/*.cpp csrc/runtime/gather/*.cpp csrc/runtime/reduce/*.cpp
     dispatch/*.cpp dispatch/handlers/*.cpp)
list(FILTER per_op EXCLUDE REGEX "/(counting|early_stepper|leases|norms|peer_driver|private_values|queries|registry|remote_device|replicas|scopes|workers).cpp$")
list(REMOVE_ITEM per_message ${per_op})
include(cmake/Cuda.cmake)
list(APPEND per_message ${cuda_sources})
if(LAZYSHARD_ONE_UNIT)
  list(APPEND per_op ${per_message})
endif()

add_library(engine INTERFACE)
target_include_directories(engine INTERFACE . csrc/include ops/include)
target_compile_options(engine INTERFACE ${lazyshard_warnings})
target_link_libraries(engine INTERFACE torch_compat cuda_support)
if(TARGET pack_kernel)
  target_link_libraries(engine INTERFACE pack_kernel)
endif()

# A tenth of GCC's time goes to its garbage collector, which saves only a quarter of its 2 GB.
set(quicker -pipe "$<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=4000000>")

function(add_unit name)
  add_library(${name} OBJECT ${${name}})
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_include_directories(${name} PRIVATE . csrc/include ops/include)
  target_compile_options(${name} PRIVATE ${lazyshard_warnings} "$<$<CONFIG:Release>:${ARGN};${quicker}>")
  target_link_libraries(${name} PRIVATE torch_compat cuda_support)
  target_sources(engine INTERFACE $<TARGET_OBJECTS:${name}>)
endfunction()
# First, since the linker keeps the first copy of an inline function. GCC inlines only what is small
# or marked so, which takes a tenth off its time.
add_unit(per_op -O2 -ftree-vectorize $<$<CXX_COMPILER_ID:GNU>:-fno-inline-functions>)
if(NOT LAZYSHARD_ONE_UNIT)
  add_unit(per_message -Og)
endif()

add_library(lazyshard SHARED)
add_library(lazyshard::lazyshard ALIAS lazyshard)
target_link_libraries(lazyshard PUBLIC lazyshard::torch PRIVATE engine)
target_link_options(lazyshard PRIVATE -Wl,--no-undefined)
target_include_directories(lazyshard INTERFACE
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include>"
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/ops/include>" $<INSTALL_INTERFACE:include>)
if(NOT CMAKE_INSTALL_RPATH)
  set_target_properties(lazyshard PROPERTIES INSTALL_RPATH "$ORIGIN/../../torch/lib;${TORCH_ROOT}/lib")
else()
  set(lazyshard_torch_hint "${TORCH_ROOT}")  # It is not installed beside torch.
endif()

configure_file(cmake/lazyshardConfig.cmake.in lazyshardConfig.cmake @ONLY)
file(CONFIGURE OUTPUT cuda.txt CONTENT "${cuda_status}\n" @ONLY)
install(TARGETS lazyshard EXPORT lazyshardTargets LIBRARY DESTINATION lib)
install(FILES "${PROJECT_BINARY_DIR}/cuda.txt" DESTINATION lib)
install(DIRECTORY csrc/include/ ops/include/ DESTINATION include)
install(EXPORT lazyshardTargets NAMESPACE lazyshard:: DESTINATION lib/cmake/lazyshard)
install(FILES "${PROJECT_BINARY_DIR}/lazyshardConfig.cmake" cmake/FindInstalledTorch.cmake
        DESTINATION lib/cmake/lazyshard)
# The package compares this record with the running torch before it loads the library.
if(EXISTS "${TORCH_ROOT}/version.py")
  configure_file("${TORCH_ROOT}/version.py" built_against.txt COPYONLY)
  install(FILES "${PROJECT_BINARY_DIR}/built_against.txt" DESTINATION lib)
endif()

if(LAZYSHARD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
