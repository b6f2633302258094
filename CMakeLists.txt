cmake_minimum_required(VERSION 3.24...4.0)
project(fuseval LANGUAGES CXX)

option(FUSEVAL_CUDA "Build the CUDA kernels if nvcc is found" ON)
option(FUSEVAL_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)

# On Linux the loader hands us torch's OpenMP runtime. Elsewhere a second one would crash.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  find_package(OpenMP)
endif()

# One module per instruction set, from one source; Python imports the best that the CPU runs.
# Separate modules keep the linker from handing an AVX-512 copy of an inline function to an older CPU.
file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
function(cpu_module name)
  pybind11_add_module(${name} csrc/bindings.cpp ${cpu_sources})
  target_include_directories(${name} PRIVATE csrc)
  target_compile_definitions(${name} PRIVATE FUSEVAL_MODULE=${name})
  target_compile_options(${name} PRIVATE -Wall -Wextra -fopenmp-simd -fno-math-errno -fno-trapping-math
                                         -ffp-contract=fast ${ARGN})
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${name} PRIVATE OpenMP::OpenMP_CXX)
  endif()
  if(FUSEVAL_SANITIZE)
    target_compile_options(${name} PRIVATE -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_link_options(${name} PRIVATE -fsanitize=address,undefined)
  endif()
  install(TARGETS ${name} DESTINATION fuseval)
endfunction()

cpu_module(_C)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  cpu_module(_C_avx2 -mavx2 -mfma)
  cpu_module(_C_avx512 -mfma -mavx512f -mavx512dq -mavx512vl -mavx512bw -mprefer-vector-width=512)
endif()

if(FUSEVAL_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  find_program(nvcc nvcc)
endif()

# `fuseval info` prints this if the CUDA module is missing.
if(NOT FUSEVAL_CUDA)
  set(why_no_cuda "it was turned off with FUSEVAL_CUDA=OFF")
elseif(CMAKE_CUDA_COMPILER OR nvcc)
  set(why_no_cuda "nvcc was found, but the compilation failed; pip install -v shows more")
else()
  set(why_no_cuda "nvcc was not found at installation")
endif()
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/why_no_cuda.txt "${why_no_cuda}")
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/why_no_cuda.txt DESTINATION fuseval)

if(FUSEVAL_CUDA AND CMAKE_CUDA_COMPILER)
  set(cuda_build ${CMAKE_CURRENT_BINARY_DIR}/cuda)
  file(WRITE ${cuda_build}/settings.cmake "")
  foreach(name CMAKE_BUILD_TYPE CMAKE_MAKE_PROGRAM CMAKE_CXX_COMPILER CMAKE_CXX_FLAGS CMAKE_CUDA_COMPILER
               CMAKE_CUDA_FLAGS CMAKE_CUDA_HOST_COMPILER CMAKE_CUDA_ARCHITECTURES Python_EXECUTABLE pybind11_DIR)
    if(${name})
      file(APPEND ${cuda_build}/settings.cmake "set(${name} [[${${name}}]] CACHE STRING \"\" FORCE)\n")
    endif()
  endforeach()
  # The module is linked anew each time, so that a failure leaves no outdated one to be installed.
  add_custom_target(cuda_module ALL VERBATIM
    COMMAND ${CMAKE_COMMAND} -E rm -rf ${cuda_build}/module
    COMMAND ${CMAKE_COMMAND} -G ${CMAKE_GENERATOR} -C ${cuda_build}/settings.cmake
                             -S ${CMAKE_CURRENT_SOURCE_DIR}/csrc/cuda -B ${cuda_build}
            && ${CMAKE_COMMAND} --build ${cuda_build}
            || ${CMAKE_COMMAND} -E echo "warning: the CUDA kernels did not build; their torch versions will run")
  install(DIRECTORY ${cuda_build}/module/ DESTINATION fuseval USE_SOURCE_PERMISSIONS OPTIONAL)
endif()
