cmake_minimum_required(VERSION 3.18)
project(shoal LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(instruction_sets avx2 avxvnni avx512 avx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  set(instruction_sets neon neondot)
else()
  message(FATAL_ERROR "Shoal has no C++ kernels for ${CMAKE_SYSTEM_PROCESSOR}")
endif()

set(source shoal/kernels/cpu/csrc)
nanobind_add_module(
  _native NOMINSIZE
  ${source}/module.cpp ${source}/processor.cpp ${source}/thread_pool.cpp ${source}/channel.cpp
)
target_link_libraries(_native PRIVATE Threads::Threads)

foreach(isa IN LISTS instruction_sets)
  add_library(ops_${isa} OBJECT ${source}/ops.cpp)
  target_compile_definitions(ops_${isa} PRIVATE SHOAL_ISA=${isa})
  # A multiply-add is fused only where the source says so, or bits would vary with inlining.
  target_compile_options(ops_${isa} PRIVATE -ffp-contract=off)
  target_link_libraries(_native PRIVATE ops_${isa})
endforeach()

install(TARGETS _native LIBRARY DESTINATION shoal/kernels/cpu)
