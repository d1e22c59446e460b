# Builds the CPU backend's extension and, on request, the kernels' test program, which needs no Python.
cmake_minimum_required(VERSION 3.21)
set(native ${CMAKE_CURRENT_SOURCE_DIR}/backends/llmsrv_cpu/native)

if(NOT CMAKE_CXX_COMPILER AND NOT CMAKE_TOOLCHAIN_FILE)
  execute_process(COMMAND /bin/sh ${native}/check_compiler.sh RESULT_VARIABLE failed OUTPUT_VARIABLE advice)
  if(failed)
    message(FATAL_ERROR "${advice}")
  endif()
endif()

project(llmsrv LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
find_package(Threads REQUIRED)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # With relative paths, every copy of the source shares one cache.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${CMAKE_CURRENT_SOURCE_DIR} ${CCACHE})
endif()

# A compiler that fused multiplies and adds as it liked could do so differently for one token and for many.
set(exact_options -ffp-contract=off -fno-math-errno -Wall -Wextra)

set(sources
  adapters.cpp attend.cpp compress.cpp compressed_attention.cpp convolution.cpp delayed_rope.cpp delta.cpp dispatch.cpp
  entry_pool.cpp entry_stage.cpp experts.cpp head_linear.cpp hyper_connections.cpp kv_pool.cpp lattice.cpp mamba.cpp
  mapping_guard.cpp memory.cpp ngrams.cpp numa.cpp pack.cpp program.cpp program_ops.cpp project.cpp scores.cpp
  sparse_attend.cpp state_pool.cpp stored.cpp thread_pool.cpp top_blocks.cpp ceilings.cpp)
list(TRANSFORM sources PREPEND ${native}/)
add_library(core STATIC ${sources})
target_compile_options(core PRIVATE ${exact_options})
target_link_libraries(core PUBLIC Threads::Threads)
# Most of each file's time would go to the same standard headers. So no two files may give one name to private things.
set_target_properties(core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 16)
# This is never built. It gives clang-tidy and editors a command for each file.
add_library(core_files OBJECT EXCLUDE_FROM_ALL ${sources})
target_compile_options(core_files PRIVATE ${exact_options})

# Only table.cpp has every kernel. The other tables have those that an extension changes, which keeps the build short.
function(add_kernels isa table header)
  add_library(kernels_${isa} OBJECT EXCLUDE_FROM_ALL ${native}/kernels/${table}.cpp)
  target_compile_options(kernels_${isa} PRIVATE ${exact_options} ${ARGN})
  if(NOT table STREQUAL "table")
    target_compile_options(kernels_${isa} PRIVATE -Wno-missing-field-initializers -Wno-unused-function)
  endif()
  # GCC 12 warns about the undefined vectors in its own intrinsics.
  target_compile_options(kernels_${isa} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
  target_compile_definitions(kernels_${isa} PRIVATE
    LLMSRV_ISA="${isa}" LLMSRV_SIMD_HEADER="${header}" LLMSRV_TABLE=kernels_${isa})
  target_sources(${kernel_user} PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

set(kernel_user core)
# The kernels inline and unroll by hand, so more optimization does little for these, and takes three times as long.
add_kernels(portable table portable.h -O1)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx2 table avx2.h ${avx2})
  add_kernels(avxvnni integer_table avx2.h ${avx2} -mavxvnni)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx512bw table avx512.h ${avx512})
  add_kernels(avx512 table avx512.h ${avx512} -mavx512vnni)
  add_kernels(avx512bf16 bf16_table avx512.h ${avx512} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon table neon.h -march=armv8.2-a+dotprod)
  add_kernels(i8mm integer_table neon.h -march=armv8.2-a+dotprod+i8mm)
  add_kernels(armbf16 bf16_table neon.h -march=armv8.2-a+dotprod+bf16)
endif()

if(SKBUILD)
  find_package(Python 3.11 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  if(NOT Python_FOUND)
    message(FATAL_ERROR "This Python lacks its C headers. On Debian or Ubuntu: sudo apt-get install python3-dev")
  endif()
  if(SKBUILD_SABI_COMPONENT)
    set(Python_SOSABI abi3)  # With Python 3.15, CMake finds abi3t, a suffix that 3.12 to 3.14 do not import.
  endif()
  find_package(nanobind CONFIG REQUIRED)
  # nanobind has the stable ABI from Python 3.12 on, and ignores the wish before that.
  nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS ${native}/module.cpp)
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION llmsrv_cpu)
endif()

add_executable(kernel_test EXCLUDE_FROM_ALL tests/native/kernel_test.cpp)
target_include_directories(kernel_test PRIVATE ${native})
target_compile_options(kernel_test PRIVATE ${exact_options})
target_link_libraries(kernel_test PRIVATE core)

# Kernels that run only in the test, where the processor lacks the real instructions.
set(kernel_user kernel_test)
add_kernels(bf16model bf16_table bf16_model.h -O1 -I${native} -I${CMAKE_CURRENT_SOURCE_DIR}/tests/native)
if(TARGET kernels_avxvnni)
  add_kernels(evexvnni integer_table avx2.h ${avx2} -DLLMSRV_VNNI="")
endif()
