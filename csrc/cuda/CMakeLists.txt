# A project of its own, so that the main build outlives any failure here, in configuring as in compiling.
cmake_minimum_required(VERSION 3.24...4.0)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
endif()
project(fuseval_cuda LANGUAGES CXX CUDA)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_C_cuda bindings.cpp atomization.cu error_stats.cu)
target_include_directories(_C_cuda PRIVATE ..)
set_target_properties(_C_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static LIBRARY_OUTPUT_DIRECTORY module)
