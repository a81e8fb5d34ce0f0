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

# The CUDA toolkit: the one from PyPI if it is installed, otherwise the system's.
find_in_python_packages(nvcc nvidia/cu13/bin/nvcc)
if(NOT nvcc)
  find_package(CUDAToolkit 13 REQUIRED)
  set(nvcc "${CUDAToolkit_BIN_DIR}/nvcc")
endif()
get_filename_component(cuda_root "${nvcc}/../.." ABSOLUTE)
find_library(cudart libcudart_static.a PATHS "${cuda_root}" PATH_SUFFIXES lib64 lib
             NO_DEFAULT_PATH NO_CACHE REQUIRED)

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS core/*.cpp ops/*.cpp cpu/*.cpp ort/*.cpp)
add_library(onnxfuse SHARED)

if(ONNXFUSE_HOST_ONLY)
  list(APPEND host_sources api/info.cpp api/ops.cpp api/reply.cpp api/trace.cpp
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
  parse_architectures(machine_code ptx)

  # Hopper's own kernels need sm_90a. The others are compiled for every architecture.
  file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS api/*.cu kernels/*.cu kernels/*.cpp)
  set(hopper_sources "")
  foreach(folder depthwise/sm90 device/sm90 gemm/sm90 stem/sm90)
    file(GLOB sources kernels/${folder}/*.cu kernels/${folder}/*.cpp)
    list(APPEND hopper_sources ${sources})
  endforeach()
  list(REMOVE_ITEM kernel_sources ${hopper_sources})
  portable_targets(targets "${machine_code}" "${ptx}")
  compile_for("${targets}" ${kernel_sources})
  if(75 IN_LIST ptx)
    embed_turing_ptx(${kernel_sources})
  else()
    embed_turing_ptx()
  endif()
  if(90 IN_LIST machine_code)
    compile_for(-gencode=arch=compute_90a,code=sm_90a ${hopper_sources})
    list(APPEND kernel_sources ${hopper_sources})
    set_source_files_properties(plan/registry.cpp PROPERTIES
      COMPILE_DEFINITIONS ONNXFUSE_HOPPER_KERNELS)
  endif()

  # One compiler per core, and no more than fit in memory at 4 GB each.
  cmake_host_system_information(RESULT jobs QUERY NUMBER_OF_LOGICAL_CORES)
  cmake_host_system_information(RESULT megabytes QUERY TOTAL_PHYSICAL_MEMORY)
  math(EXPR jobs_in_memory "(${megabytes} + 4095) / 4096")
  if(jobs_in_memory LESS jobs)
    set(jobs ${jobs_in_memory})
  endif()
  set_property(GLOBAL PROPERTY JOB_POOLS compilers=${jobs})

  set(cuda_sources ${kernel_sources})
  list(FILTER cuda_sources INCLUDE REGEX "\\.cu$")
  list(REMOVE_ITEM kernel_sources ${cuda_sources})
  add_library(kernels OBJECT ${cuda_sources})
  target_include_directories(kernels PRIVATE "${PROJECT_SOURCE_DIR}")
  target_include_directories(kernels SYSTEM PRIVATE "${cutlass}")
  # The standard is a plain flag because CMake 3.25.1 does not know that nvcc has C++20.
  target_compile_options(kernels PRIVATE -std=c++20 --expt-relaxed-constexpr
                         -Xfatbin=-compress-all --compress-mode=balance)
  set_target_properties(kernels PROPERTIES
    CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY None CUDA_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON POSITION_INDEPENDENT_CODE ON JOB_POOL_COMPILE compilers)

  file(GLOB gpu_host_sources CONFIGURE_DEPENDS api/*.cpp plan/*.cpp)
  list(APPEND host_sources ${kernel_sources} ${gpu_host_sources})
  target_sources(onnxfuse PRIVATE $<TARGET_OBJECTS:kernels>)
  set_target_properties(onnxfuse PROPERTIES CUDA_RUNTIME_LIBRARY None JOB_POOL_COMPILE compilers)
endif()

target_sources(onnxfuse PRIVATE ${host_sources})
target_include_directories(onnxfuse PRIVATE "${PROJECT_SOURCE_DIR}")
string(REPLACE ";" "," machine_code "${machine_code}")
string(REPLACE ";" "," ptx "${ptx}")
target_compile_definitions(onnxfuse PRIVATE ONNXFUSE_VERSION="${version}")
set_source_files_properties(core/family.cpp PROPERTIES
  COMPILE_DEFINITIONS "ONNXFUSE_MACHINE_CODE=${machine_code};ONNXFUSE_PTX=${ptx}")
# Most of a host source's time would go into these.
foreach(header algorithm cmath functional map memory mutex optional span sstream string vector
               cuda_runtime_api.h cuda_bf16.h cuda_fp16.h)
  target_precompile_headers(onnxfuse PRIVATE "<${header}>")
endforeach()
target_compile_options(onnxfuse PRIVATE -std=c++20 -Wall -Wextra -Werror=switch
                       -Wno-missing-field-initializers "SHELL:-isystem \"${cuda_root}/include\"")

# With cudart linked in and libcuda left out, the library loads on a machine with no driver.
# It is never unloaded (nodelete), because sessions keep pointers to its ops.
find_package(Threads REQUIRED)
set(exports "${PROJECT_SOURCE_DIR}/exports.map")
target_link_libraries(onnxfuse PRIVATE "${cudart}" Threads::Threads ${CMAKE_DL_LIBS} rt)
target_link_options(onnxfuse PRIVATE "LINKER:--version-script=${exports}" LINKER:-z,nodelete)
set_target_properties(onnxfuse PROPERTIES
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON LINKER_LANGUAGE CXX
  LINK_DEPENDS "${exports}")

if(ONNXFUSE_SANITIZE)
  set(sanitize -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  target_compile_options(onnxfuse PRIVATE ${sanitize} -g1 -D_GLIBCXX_ASSERTIONS)
  target_link_options(onnxfuse PRIVATE ${sanitize})
else()
  target_link_options(onnxfuse PRIVATE LINKER:--no-undefined)
endif()

install(TARGETS onnxfuse LIBRARY DESTINATION onnxfuse/lib)
