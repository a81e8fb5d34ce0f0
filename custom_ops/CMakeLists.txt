cmake_minimum_required(VERSION 3.25)
project(onnxfuse LANGUAGES CXX)

option(ONNXFUSE_HOST_ONLY "Leave out the CUDA kernels: a quick build that runs on the CPU only" OFF)
option(ONNXFUSE_SANITIZE "Check host code with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
set(ONNXFUSE_ARCHITECTURES "" CACHE STRING
    "The GPUs to build for, such as 90, sm_86 or 8.6;9.0. Empty: as in the environment, or else all")
if(NOT CMAKE_BUILD_TYPE AND NOT ONNXFUSE_SANITIZE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# pyproject.toml is the one place that states the version.
set(pyproject "${PROJECT_SOURCE_DIR}/../pyproject.toml")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${pyproject}")
file(STRINGS "${pyproject}" version REGEX "^version = " LIMIT_COUNT 1)
string(REGEX REPLACE "^version = \"(.*)\"" "\\1" version "${version}")

# Sets `result` to the file or folder at `path` among the Python packages, or to nothing.
find_package(Python REQUIRED COMPONENTS Interpreter)
function(find_in_python_packages result path)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import os, sys; print(next(filter(os.path.exists, (os.path.join(p, '${path}') for p in sys.path if p)), ''))"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

# The CUDA toolkit: the one that CUDAToolkit_ROOT names, or else PyPI's, or else the system's.
find_in_python_packages(nvcc nvidia/cu13/bin/nvcc)
if(nvcc AND NOT CUDAToolkit_ROOT AND NOT DEFINED ENV{CUDAToolkit_ROOT})
  get_filename_component(cuda_root "${nvcc}/../.." ABSOLUTE)
  set(cuda_headers "${cuda_root}/include")
  set(cudart "${cuda_root}/lib/libcudart_static.a")
else()
  find_package(CUDAToolkit 12.8 REQUIRED)
  file(REAL_PATH "${CUDAToolkit_BIN_DIR}/nvcc" nvcc)
  set(cuda_headers ${CUDAToolkit_INCLUDE_DIRS})
  get_target_property(cudart CUDA::cudart_static IMPORTED_LOCATION)
endif()
get_filename_component(cuda_programs "${nvcc}" DIRECTORY)

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS core/*.cpp ops/*.cpp cpu/*.cpp ort/*.cpp)
include_directories("${PROJECT_SOURCE_DIR}")
# -O3 makes the wheel larger, so only the CPU kernels have it.
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
file(GLOB cpu_kernels cpu/*.cpp)
set_source_files_properties(${cpu_kernels} PROPERTIES
  COMPILE_OPTIONS $<$<CONFIG:Release>:-O3> SKIP_PRECOMPILE_HEADERS ON)
# The standard is a plain flag because CMake 3.25.1 does not know that nvcc has C++20.
add_compile_options(-std=c++20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
add_library(host OBJECT)
add_library(onnxfuse SHARED $<TARGET_OBJECTS:host>)

if(ONNXFUSE_HOST_ONLY)
  list(APPEND host_sources api/info.cpp api/lanes.cpp api/ops.cpp api/reply.cpp api/trace.cpp
       plan/cost.cpp plan/planner.cpp plan/terms.cpp host/no_gpu.cpp)
else()
  find_in_python_packages(cutlass cutlass_library/source/include)
  if(NOT cutlass)
    message(FATAL_ERROR "CUTLASS's headers are missing. Run: ${Python_EXECUTABLE} -m pip install nvidia-cutlass")
  endif()

  # PyPI's nvcc looks in lib64 while its libraries lie in lib, which would fail CMake's test link.
  get_filename_component(cuda_libraries "${cudart}" DIRECTORY)
  set(CMAKE_CUDA_FLAGS_INIT "-L\"${cuda_libraries}\"")
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER "${nvcc}")
  endif()
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  enable_language(CUDA)

  include(architectures.cmake)
  include(sources.cmake)
  parse_architectures(machine_code ptx)

  # One compiler per core, and no more than fit in memory at 4 GB each.
  cmake_host_system_information(RESULT jobs QUERY NUMBER_OF_LOGICAL_CORES)
  cmake_host_system_information(RESULT megabytes QUERY TOTAL_PHYSICAL_MEMORY)
  math(EXPR jobs_in_memory "(${megabytes} + 4095) / 4096")
  if(jobs_in_memory LESS jobs)
    set(jobs ${jobs_in_memory})
  endif()
  set_property(GLOBAL PROPERTY JOB_POOLS compilers=${jobs})

  # Hopper's own kernels need sm_90a. The others are compiled for every architecture.
  set(hopper_folder "/kernels/[a-z]+/sm90/[^/]+$")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS api/*.cpp api/*.cu plan/*.cpp kernels/*.cpp kernels/*.cu)
  if(90 IN_LIST machine_code)
    set_source_files_properties(plan/registry.cpp PROPERTIES
      COMPILE_DEFINITIONS ONNXFUSE_HOPPER_KERNELS)
  else()
    list(FILTER sources EXCLUDE REGEX "${hopper_folder}")
  endif()
  set(portable ${sources})
  list(FILTER portable INCLUDE REGEX "\\.cu$")
  list(REMOVE_ITEM sources ${portable})
  list(APPEND host_sources ${sources})
  # nvcc spends seconds on each source's headers, which only spare cores can hide.
  set(few_cores OFF)
  if(jobs LESS 8)
    set(few_cores ON)
  endif()
  option(ONNXFUSE_JOIN_SOURCES "Compile each folder's CUDA sources as one" ${few_cores})
  if(ONNXFUSE_JOIN_SOURCES)
    join_by_folder(portable)
  endif()
  set(hopper ${portable})
  list(FILTER hopper INCLUDE REGEX "${hopper_folder}")
  list(FILTER portable EXCLUDE REGEX "${hopper_folder}")

  portable_targets(targets "${machine_code}" "${ptx}")
  set_source_files_properties(${portable} PROPERTIES COMPILE_OPTIONS "${targets}")
  set_property(SOURCE ${hopper} PROPERTY COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
  if(75 IN_LIST ptx)
    embed_turing_ptx(${portable})
  else()
    embed_turing_ptx()
  endif()

  add_library(kernels OBJECT ${hopper} ${portable})
  target_include_directories(kernels SYSTEM PRIVATE "${cutlass}")
  target_compile_options(kernels PRIVATE --expt-relaxed-constexpr
                         -Xfatbin=-compress-all --compress-mode=size)
  set_target_properties(kernels PROPERTIES
    CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY None CUDA_VISIBILITY_PRESET hidden
    JOB_POOL_COMPILE compilers)

  target_sources(onnxfuse PRIVATE $<TARGET_OBJECTS:kernels>)
  set_target_properties(onnxfuse host PROPERTIES
    CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY None JOB_POOL_COMPILE compilers)
endif()

target_sources(host PRIVATE ${host_sources})
string(REPLACE ";" "," machine_code "${machine_code}")
string(REPLACE ";" "," ptx "${ptx}")
target_compile_definitions(host PRIVATE ONNXFUSE_VERSION="${version}")
set_source_files_properties(core/family.cpp PROPERTIES
  COMPILE_DEFINITIONS "ONNXFUSE_MACHINE_CODE=${machine_code};ONNXFUSE_PTX=${ptx}")
# Most of a host source's time would go into these.
foreach(header algorithm cmath functional map memory mutex optional span string vector
               cuda_runtime_api.h cuda_bf16.h cuda_fp16.h)
  target_precompile_headers(host PRIVATE "<${header}>")
endforeach()
target_compile_options(host PRIVATE -Wall -Wextra -Werror=switch -Wno-missing-field-initializers
                       -ffunction-sections -fdata-sections)
foreach(folder IN LISTS cuda_headers)
  target_compile_options(host PRIVATE "SHELL:-isystem \"${folder}\"")
endforeach()

# With cudart linked in and libcuda left out, the library loads on a machine with no driver.
# It is never unloaded (nodelete), because sessions keep pointers to its ops.
find_package(Threads REQUIRED)
set(exports "${PROJECT_SOURCE_DIR}/exports.map")
target_link_libraries(onnxfuse PRIVATE "${cudart}" Threads::Threads ${CMAKE_DL_LIBS} rt)
target_link_options(onnxfuse PRIVATE "LINKER:--version-script=${exports}" LINKER:-z,nodelete
                    LINKER:--gc-sections)
set_target_properties(onnxfuse PROPERTIES LINKER_LANGUAGE CXX LINK_DEPENDS "${exports}")

if(ONNXFUSE_SANITIZE)
  set(sanitize -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  target_compile_options(host PRIVATE ${sanitize} -g1 -D_GLIBCXX_ASSERTIONS)
  target_link_options(onnxfuse PRIVATE ${sanitize})
else()
  target_link_options(onnxfuse PRIVATE LINKER:--no-undefined)
endif()

install(TARGETS onnxfuse LIBRARY DESTINATION onnxfuse/lib)
