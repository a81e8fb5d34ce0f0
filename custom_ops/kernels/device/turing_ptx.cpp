#include "kernels/device/turing_ptx.hpp"

#include <map>
#include <mutex>

#include "core/device.hpp"
#include "core/error.hpp"

namespace onnxfuse {

const void* from_turing_ptx(const void* kernel) {
  const char* symbol = nullptr;
  check_cuda(cudaFuncGetName(&symbol, kernel), "reading a kernel's name");
  const std::string listed = join_text(" ", symbol, " ");
  static std::mutex mutex;
  static std::map<const void*, cudaLibrary_t> libraries;
  const std::lock_guard lock(mutex);
  for (const auto& [image, kernels] : turing_modules()) {
    if (kernels.find(listed) == kernels.npos) continue;
    cudaLibrary_t& library = libraries[image];
    if (!library)
      check_cuda(cudaLibraryLoadData(&library, image, nullptr, nullptr, 0, nullptr, nullptr, 0),
                 "compiling Turing's PTX");
    cudaKernel_t found;
    check_cuda(cudaLibraryGetKernel(&found, library, symbol), "compiling Turing's PTX");
    return found;
  }
  throw DeviceError(join_text("this build of onnxfuse has no compute_75 PTX of ", symbol));
}

}  // namespace onnxfuse
