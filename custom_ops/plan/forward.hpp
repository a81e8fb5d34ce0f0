// What a kernel's header names of the planner, without the cost of its headers.
#pragma once

namespace onnxfuse {

struct Block;
struct KernelTable;
struct Pricing;

}  // namespace onnxfuse
