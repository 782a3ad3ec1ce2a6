# Chooses from csrc/device/cuda what this machine can compile. Sets cuda_sources and cuda_status, and
# defines cuda_support, with the flags and libraries for those sources, and perhaps pack_kernel.
#
# The code for NCCL and the driver needs headers alone, and torch's wheels bring those. The kernel
# needs nvcc.

string(STRIP "$ENV{LAZYSHARD_CUDA}" cuda_wish)
string(TOUPPER "${cuda_wish}" cuda_wish)
if(cuda_wish STREQUAL "")
  set(cuda_wish AUTO)
endif()
set(LAZYSHARD_CUDA ${cuda_wish} CACHE STRING "Build the CUDA and NCCL fast paths: AUTO, ON or OFF")

add_library(cuda_support INTERFACE)
target_link_libraries(cuda_support INTERFACE ${CMAKE_DL_LIBS})
set(cuda_folder "${PROJECT_SOURCE_DIR}/csrc/device/cuda")
set(cuda_sources "${cuda_folder}/capture.cpp")

set(cuda_obstacle "")
if(NOT LAZYSHARD_CUDA)
  set(cuda_obstacle "LAZYSHARD_CUDA is off")
elseif(NOT EXISTS "${TORCH_ROOT}/lib/libtorch_cuda.so")
  set(cuda_obstacle "this torch has no CUDA")
else()
  if(EXISTS "${TORCH_ROOT}/version.py")
    file(STRINGS "${TORCH_ROOT}/version.py" torch_cuda REGEX "^cuda")
    string(REGEX MATCH "[0-9]+" torch_cuda "${torch_cuda}")
  endif()
  if(NOT CUDAToolkit_ROOT AND EXISTS "$ENV{CUDA_HOME}/bin/nvcc")
    set(CUDAToolkit_ROOT "$ENV{CUDA_HOME}")
  endif()
  find_package(CUDAToolkit QUIET)
  if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
    set(cuda_obstacle "nvcc was not found (set CUDA_HOME to a CUDA ${torch_cuda} toolkit)")
  elseif(torch_cuda AND NOT torch_cuda EQUAL CUDAToolkit_VERSION_MAJOR)
    string(CONCAT cuda_obstacle "the toolkit is CUDA ${CUDAToolkit_VERSION} and torch has CUDA "
                                "${torch_cuda} (set CUDA_HOME to a toolkit that matches)")
  endif()

  # The wheels' headers come last, except NCCL's: torch's options embed that NCCL's configuration.
  file(GLOB wheel_includes "${TORCH_ROOT}/../nvidia/*/include"
                           "${TORCH_ROOT}/../triton/backends/nvidia/include")
  set(toolkit_includes "")
  if(NOT cuda_obstacle)
    set(toolkit_includes ${CUDAToolkit_INCLUDE_DIRS})
  endif()
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${wheel_includes} ${toolkit_includes})
  set(cuda_includes ${NCCL_INCLUDE_DIR})
  foreach(header cuda.h cuda_runtime.h crt/host_defines.h nv/target cublas_v2.h cusparse.h
                 cusolverDn.h)
    unset(folder)
    find_path(folder ${header} PATHS ${toolkit_includes} ${wheel_includes} "${cuda_folder}/host_only"
              PATH_SUFFIXES cccl NO_DEFAULT_PATH NO_CACHE)
    list(APPEND cuda_includes ${folder})
  endforeach()
  if(cuda_includes MATCHES NOTFOUND)
    set(cuda_includes "")
    if(NOT cuda_obstacle)
      set(cuda_obstacle "nccl.h or a header of the CUDA libraries was not found")
    endif()
  endif()
endif()

if(cuda_includes)
  list(APPEND cuda_sources "${cuda_folder}/driver.cpp" "${cuda_folder}/nccl.cpp")
  target_include_directories(cuda_support SYSTEM INTERFACE ${cuda_includes})
  target_compile_definitions(cuda_support INTERFACE USE_C10D_NCCL)
  target_link_libraries(cuda_support INTERFACE "${TORCH_ROOT}/lib/libc10_cuda.so"
                                               "${TORCH_ROOT}/lib/libtorch_cuda.so")
else()
  list(APPEND cuda_sources "${cuda_folder}/driver_not_built.cpp"
                           "${cuda_folder}/nccl_not_built.cpp")
endif()

if(cuda_obstacle)
  if(LAZYSHARD_CUDA AND NOT LAZYSHARD_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "lazyshard cannot build its CUDA code: ${cuda_obstacle}.")
  endif()
  set(cuda_status "off, since ${cuda_obstacle}")
  if(EXISTS "${TORCH_ROOT}/lib/libtorch_cuda.so")
    string(APPEND cuda_status ". GPUs take the generic path")
    if(NOT cuda_includes AND TORCH_RELEASE VERSION_LESS 2.14)
      string(APPEND cuda_status ", which before torch 2.14 cannot use NCCL without its headers")
    endif()
  endif()
  message(STATUS "lazyshard: CUDA is ${cuda_status}")
  list(APPEND cuda_sources "${cuda_folder}/pack_not_built.cpp")
  return()
endif()
set(cuda_status "on, with nvcc ${CUDAToolkit_VERSION}")

# nvcc is called directly: enable_language(CUDA) would take as long as the kernel itself.
set(cuda_architectures 80-real 90-real 75-virtual)  # Other GPUs compile the PTX.
if(DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(cuda_architectures ${CMAKE_CUDA_ARCHITECTURES})
elseif(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(cuda_architectures $ENV{CUDAARCHS})
endif()
set(nvcc_flags -std=c++17 -O2 -Xcompiler=-fPIC,-fvisibility=hidden)
foreach(architecture ${cuda_architectures})
  if(architecture MATCHES "^([0-9]+[a-z]?)(-real|-virtual)?$")
    if(NOT CMAKE_MATCH_2 STREQUAL -virtual)
      list(APPEND nvcc_flags -gencode=arch=compute_${CMAKE_MATCH_1},code=sm_${CMAKE_MATCH_1})
    endif()
    if(NOT CMAKE_MATCH_2 STREQUAL -real)
      list(APPEND nvcc_flags -gencode=arch=compute_${CMAKE_MATCH_1},code=compute_${CMAKE_MATCH_1})
    endif()
  else()
    list(APPEND nvcc_flags -arch=${architecture})  # native, all or all-major
  endif()
endforeach()
if(LAZYSHARD_WERROR)
  list(APPEND nvcc_flags -Werror=all-warnings)
endif()
set(host_compiler "${CMAKE_CXX_COMPILER}")
if(NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
  set(host_compiler "$ENV{CUDAHOSTCXX}")
endif()
set(kernel "${PROJECT_BINARY_DIR}/pack_kernel.o")
add_custom_command(
  OUTPUT "${kernel}"
  COMMAND "${CUDAToolkit_NVCC_EXECUTABLE}" ${nvcc_flags} -ccbin "${host_compiler}"
          -I "${PROJECT_SOURCE_DIR}" -isystem "${TORCH_INCLUDE_DIR}"
          -c "${cuda_folder}/pack_kernel.cu" -o "${kernel}"
  DEPENDS "${cuda_folder}/pack_kernel.cu" "${cuda_folder}/pack_kernel.h"
          "${PROJECT_SOURCE_DIR}/csrc/device/packing.h"
  VERBATIM)
add_library(pack_kernel STATIC "${kernel}")
set_target_properties(pack_kernel PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(pack_kernel PRIVATE CUDA::cudart_static)
list(APPEND cuda_sources "${cuda_folder}/pack.cpp")
