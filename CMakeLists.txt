cmake_minimum_required(VERSION 3.18)
project(leadout LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

add_library(leadout_cpu STATIC
  csrc/attention.cpp csrc/convert.cpp csrc/feed_forward.cpp csrc/linear.cpp csrc/matrix.cpp
  csrc/memory.cpp csrc/pool.cpp csrc/runtime.cpp csrc/sampler.cpp csrc/isa/portable.cpp)
target_include_directories(leadout_cpu PUBLIC csrc)
target_link_libraries(leadout_cpu PUBLIC Threads::Threads)
# A compiler that fused multiplies and adds at will could round a row differently in each tile
# height. The kernels ask for every fused operation by name.
target_compile_options(leadout_cpu PRIVATE -O3 -ffp-contract=off -fno-math-errno
  -fno-trapping-math -Wall -Wextra -Wno-psabi)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(leadout_cpu PRIVATE csrc/isa/avx2.cpp csrc/isa/avx512.cpp)
  set_source_files_properties(csrc/isa/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(csrc/isa/avx512.cpp PROPERTIES COMPILE_OPTIONS
    "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mavx512vnni;-mfma;-mf16c")
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native csrc/module.cpp)
target_link_libraries(_native PRIVATE leadout_cpu)
install(TARGETS _native LIBRARY DESTINATION leadout/backends/cpu)
