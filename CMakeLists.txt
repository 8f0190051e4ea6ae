cmake_minimum_required(VERSION 3.18)
project(leadout LANGUAGES CXX)

option(LEADOUT_NATIVE_CHECK "Build the standalone check of the kernels, and no Python module" OFF)
option(LEADOUT_STUB "Write the module's type stub into the source tree, as editable builds do" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

add_library(leadout_cpu STATIC
  csrc/attention.cpp csrc/convert.cpp csrc/expert_store.cpp csrc/feed_forward.cpp csrc/linear.cpp
  csrc/matrix.cpp csrc/memory.cpp csrc/pool.cpp csrc/runtime.cpp csrc/sampler.cpp csrc/tap.cpp
  csrc/convolution.cpp csrc/delta_net.cpp csrc/isa/portable.cpp)
target_include_directories(leadout_cpu PUBLIC csrc)
target_link_libraries(leadout_cpu PUBLIC Threads::Threads)
# A compiler that fused multiplies and adds at will could round a row differently in each tile
# height. The kernels ask for every fused operation by name.
target_compile_options(leadout_cpu PRIVATE -O3 -ffp-contract=off -fno-math-errno
  -fno-trapping-math -Wall -Wextra -Wno-psabi)

# A Mac may build for the other architecture, which CMAKE_SYSTEM_PROCESSOR does not reflect.
set(processor "${CMAKE_SYSTEM_PROCESSOR}")
if(APPLE AND CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")
endif()

if(processor MATCHES "x86_64|AMD64")
  target_sources(leadout_cpu PRIVATE csrc/isa/avx2.cpp csrc/isa/avx512.cpp)
  set_source_files_properties(csrc/isa/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(csrc/isa/avx512.cpp PROPERTIES COMPILE_OPTIONS
    "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mavx512vnni;-mfma;-mf16c")
elseif(processor MATCHES "aarch64|arm64")
  target_sources(leadout_cpu PRIVATE csrc/isa/neon.cpp)
  # GCC's first scheduling pass hoists every row's loads, and the sums then spill.
  set_source_files_properties(csrc/isa/neon.cpp PROPERTIES COMPILE_OPTIONS
    "-march=armv8.2-a+dotprod;$<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>")
endif()

if(LEADOUT_NATIVE_CHECK)
  add_executable(native_check tests/backends/cpu/check.cpp)
  target_link_libraries(native_check PRIVATE leadout_cpu)
  target_compile_options(native_check PRIVATE -O1 -Wall -Wextra)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native csrc/module.cpp)
target_link_libraries(_native PRIVATE leadout_cpu)
install(TARGETS _native LIBRARY DESTINATION leadout/backends/cpu)

# A wheel records its commit. An editable install asks its checkout, which moves on.
if(NOT SKBUILD_STATE STREQUAL "editable")
  execute_process(COMMAND "${Python_EXECUTABLE}" -I "${PROJECT_SOURCE_DIR}/src/leadout/version.py"
    OUTPUT_FILE "${PROJECT_BINARY_DIR}/commit.txt")
  install(FILES "${PROJECT_BINARY_DIR}/commit.txt" DESTINATION leadout)
endif()

# mypy reads the source tree, which any other build leaves untouched.
if(LEADOUT_STUB OR SKBUILD_STATE STREQUAL "editable")
  nanobind_add_stub(_native_stub MODULE _native DEPENDS _native
    PYTHON_PATH $<TARGET_FILE_DIR:_native>
    OUTPUT "${PROJECT_SOURCE_DIR}/src/leadout/backends/cpu/_native.pyi")
endif()
