# Reads ONNXFUSE_ARCHITECTURES. `machine_code` gets the capabilities to compile for, as 80;90, and
# `ptx` the one whose PTX is kept for later GPUs, if any.
function(parse_architectures machine_code ptx)
  set(given "${ONNXFUSE_ARCHITECTURES}")
  if(given STREQUAL "")
    set(given "$ENV{ONNXFUSE_ARCHITECTURES}")
  endif()
  string(TOLOWER "${given}" lower)
  string(REGEX MATCHALL "[^;, ]+" entries "${lower}")
  if(entries STREQUAL "" OR entries STREQUAL "all")
    set(${machine_code} 80 90 PARENT_SCOPE)
    set(${ptx} 80 PARENT_SCOPE)
    return()
  endif()

  set(capabilities "")
  foreach(entry IN LISTS entries)
    if(NOT entry MATCHES "^(sm_?)?([1-9][0-9]?)\\.?([0-9])a?$")
      message(FATAL_ERROR "ONNXFUSE_ARCHITECTURES holds '${entry}'. Give compute capabilities, "
                          "such as 90, sm_86 or 8.6;9.0, or leave it unset for all.")
    endif()
    set(capability "${CMAKE_MATCH_2}${CMAKE_MATCH_3}")
    if(capability LESS 80)
      message(FATAL_ERROR "ONNXFUSE_ARCHITECTURES holds '${entry}', but the kernels need compute "
                          "capability 8.0 (Ampere) or later.")
    endif()
    list(APPEND capabilities ${capability})
  endforeach()
  list(REMOVE_DUPLICATES capabilities)
  list(SORT capabilities COMPARE NATURAL)
  set(${machine_code} ${capabilities} PARENT_SCOPE)
  set(${ptx} "" PARENT_SCOPE)
endfunction()

# Gives nvcc's `targets` to the CUDA sources among the further arguments.
function(compile_for targets)
  list(FILTER ARGN INCLUDE REGEX "\\.cu$")
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS "${targets}")
endfunction()
