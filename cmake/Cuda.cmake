# Adds csrc/device/cuda to the engine if there is a CUDA toolkit and torch was built for it.

set(LAZYSHARD_CUDA AUTO CACHE STRING "Build the CUDA and NCCL fast paths: AUTO, ON or OFF")

set(lazyshard_obstacle "")
if(NOT LAZYSHARD_CUDA)
  set(lazyshard_obstacle "LAZYSHARD_CUDA is off")
elseif(NOT EXISTS "${TORCH_ROOT}/lib/libtorch_cuda.so")
  set(lazyshard_obstacle "this torch has no CUDA")
else()
  find_package(CUDAToolkit QUIET)
  # The NCCL that torch's wheel came with, since torch's options embed its configuration.
  find_path(NCCL_INCLUDE_DIR nccl.h
            HINTS "${TORCH_ROOT}/../nvidia/nccl/include" ${CUDAToolkit_INCLUDE_DIRS})
  if(EXISTS "${TORCH_ROOT}/version.py")
    file(STRINGS "${TORCH_ROOT}/version.py" torch_cuda REGEX "^cuda")
    string(REGEX MATCH "[0-9]+" torch_cuda "${torch_cuda}")
  endif()
  if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT NCCL_INCLUDE_DIR)
    set(lazyshard_obstacle "nvcc or nccl.h was not found")
  elseif(torch_cuda AND NOT torch_cuda EQUAL CUDAToolkit_VERSION_MAJOR)
    set(lazyshard_obstacle "torch has CUDA ${torch_cuda} and the toolkit is ${CUDAToolkit_VERSION}")
  endif()
endif()

if(lazyshard_obstacle)
  if(LAZYSHARD_CUDA AND NOT LAZYSHARD_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "lazyshard cannot build its CUDA code: ${lazyshard_obstacle}.")
  endif()
  message(STATUS "lazyshard: building without the CUDA fast paths, since ${lazyshard_obstacle}")
  target_sources(engine PRIVATE csrc/device/cuda/not_built.cpp)
  set_source_files_properties(csrc/device/cuda/not_built.cpp PROPERTIES UNITY_GROUP transport)
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}")
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)  # Later GPUs compile the last one's PTX.
endif()
enable_language(CUDA)

add_library(engine_cuda STATIC csrc/device/cuda/nccl.cpp csrc/device/cuda/pack.cpp
                               csrc/device/cuda/pack_kernel.cu)
set_target_properties(engine_cuda PROPERTIES UNITY_BUILD ON CUDA_STANDARD 20
                                             CUDA_VISIBILITY_PRESET hidden)
set_source_files_properties(csrc/device/cuda/pack_kernel.cu PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(engine_cuda PRIVATE .)
target_include_directories(engine_cuda SYSTEM PRIVATE "${NCCL_INCLUDE_DIR}")
target_compile_definitions(engine_cuda PRIVATE USE_C10D_NCCL)
target_compile_options(engine_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${lazyshard_warnings}>")
target_link_libraries(engine_cuda PRIVATE lazyshard::torch CUDA::cudart_static
                      "${TORCH_ROOT}/lib/libc10_cuda.so" "${TORCH_ROOT}/lib/libtorch_cuda.so")
target_link_libraries(engine PUBLIC engine_cuda)
