// Takes the place of the CUDA kernels in a host-only build (ONNXFUSE_HOST_ONLY).
#include "core/delay.hpp"
#include "core/error.hpp"
#include "ops/attention.hpp"
#include "ops/channel_copy.hpp"
#include "ops/channel_gather.hpp"
#include "ops/layer_norm.hpp"
#include "ops/pointwise.hpp"
#include "ops/pooling/prepared_mean.hpp"
#include "ops/resize.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse {
namespace {

[[noreturn]] void refuse() {
  throw DeviceError("this library has no CUDA kernels; build it without ONNXFUSE_HOST_ONLY");
}

}  // namespace

const KernelTable& conv_kernels() { refuse(); }
void prepare_input(const Step&, const Queue&) { refuse(); }
void delay_stream(cudaStream_t, int) { refuse(); }
const char* run_on_gpu(const Attention&, const Device&, cudaStream_t) { refuse(); }
const char* run_on_gpu(const ChannelCopy&, const Device&, cudaStream_t) { refuse(); }
const char* run_on_gpu(const ChannelGather&, const Device&, cudaStream_t) { refuse(); }
const char* run_on_gpu(const GlobalPool&, const Device&, cudaStream_t) { refuse(); }
const char* run_on_gpu(const LayerNorm&, const Device&, cudaStream_t) { refuse(); }
size_t workspace_bytes(const NormStatistics&, const Device&) { refuse(); }
const char* run_on_gpu(const NormStatistics&, const Device&, cudaStream_t) { refuse(); }
const char* run_on_gpu(const Pointwise&, const Device&, cudaStream_t) { refuse(); }
const char* run_on_gpu(const Pool&, const Device&, cudaStream_t) { refuse(); }
const char* run_on_gpu(const PreparedMean&, const Device&, cudaStream_t) { refuse(); }
const char* run_on_gpu(const Requantize&, const Device&, cudaStream_t) { refuse(); }
const char* run_on_gpu(const Resize&, const Device&, cudaStream_t) { refuse(); }
const char* run_on_gpu(const ResultStore&, const Device&, cudaStream_t) { refuse(); }

}  // namespace onnxfuse
