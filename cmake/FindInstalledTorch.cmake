# Defines lazyshard::torch, for the torch that Python imports or for the LibTorch in TORCH_ROOT.
# torch's own TorchConfig.cmake is not used: with a CUDA build of torch it demands the toolkit, which
# a library of device-generic code does not need.

if(TARGET lazyshard::torch)
  return()
endif()

if(NOT TORCH_ROOT)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE TORCH_ROOT
    OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT TORCH_ROOT)
    message(FATAL_ERROR
      "lazyshard is built against the torch that will run it, and ${Python_EXECUTABLE} has none. "
      "Install torch, or set TORCH_ROOT to a LibTorch folder.")
  endif()
endif()

# conda's torch keeps its libraries and headers in the environment's own lib/ and include/.
set(torch_prefix "${TORCH_ROOT}")
if(NOT EXISTS "${torch_prefix}/include/ATen")
  get_filename_component(torch_library "${TORCH_ROOT}/lib/libtorch_cpu.so" REALPATH)
  get_filename_component(torch_prefix "${torch_library}/../.." ABSOLUTE)
endif()
set(TORCH_INCLUDE_DIR "${torch_prefix}/include")
if(NOT EXISTS "${TORCH_INCLUDE_DIR}/ATen")
  message(FATAL_ERROR "The torch in ${TORCH_ROOT} has no C++ headers. Install one that has.")
endif()

find_package(Threads REQUIRED)
add_library(lazyshard::torch INTERFACE IMPORTED)
target_include_directories(lazyshard::torch INTERFACE
  "${TORCH_INCLUDE_DIR}" "${TORCH_INCLUDE_DIR}/torch/csrc/api/include")
target_link_libraries(lazyshard::torch INTERFACE
  "${torch_prefix}/lib/libtorch_cpu.so" "${torch_prefix}/lib/libc10.so" Threads::Threads)
if(NOT torch_prefix STREQUAL TORCH_ROOT)
  # It needs the environment's libstdc++, which may be newer than the one that the linker sees.
  target_link_options(lazyshard::torch INTERFACE -Wl,--allow-shlib-undefined)
endif()
target_compile_features(lazyshard::torch INTERFACE cxx_std_20)
target_compile_definitions(lazyshard::torch INTERFACE USE_DISTRIBUTED)
