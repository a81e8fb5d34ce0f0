// Turing's code on a later GPU, for ONNXFUSE_FAMILY=sm75.
#pragma once

#include <span>
#include <string_view>

namespace onnxfuse {

// The compute_75 PTX of one source, as a compressed fat binary.
struct PtxModule {
  const void* image;
  std::string_view kernels;  // their symbols, each between spaces
};

// Written by embed_ptx.py. It is empty in a build that no GPU could be held to Turing with.
std::span<const PtxModule> turing_modules();

// The same kernel, as the driver compiles it from that PTX.
const void* from_turing_ptx(const void* kernel);

}  // namespace onnxfuse
