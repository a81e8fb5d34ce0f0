// CUTLASS's own Ampere convolution with bias, residual and Relu, for one tile: the macros TILE_M,
// TILE_N, TILE_K, WARP_M, WARP_N and STAGES.
#include <cutlass/conv/conv2d_problem_size.h>
#include <cutlass/conv/conv3d_problem_size.h>
#include <cutlass/conv/device/implicit_gemm_convolution.h>
#include <cutlass/conv/kernel/default_conv2d_fprop.h>
#include <cutlass/conv/kernel/default_conv2d_fprop_with_broadcast.h>
#include <cutlass/epilogue/thread/linear_combination_relu.h>
#include <cutlass/epilogue/thread/linear_combination_residual_block.h>

namespace {

using Half = cutlass::half_t;
using Nhwc = cutlass::layout::TensorNHWC;
using cutlass::gemm::GemmShape;
namespace thread = cutlass::epilogue::thread;

#define CONVOLUTION(Default, Epilogue)                                                           \
  cutlass::conv::device::ImplicitGemmConvolution<cutlass::conv::kernel::Default<                 \
      Half, Nhwc, Half, Nhwc, Half, Nhwc, float, cutlass::arch::OpClassTensorOp,                 \
      cutlass::arch::Sm80, GemmShape<TILE_M, TILE_N, TILE_K>, GemmShape<WARP_M, WARP_N, TILE_K>, \
      GemmShape<16, 8, 16>, Epilogue,                                                            \
      cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<4>, STAGES,                     \
      cutlass::arch::OpMultiplyAdd, cutlass::conv::IteratorAlgorithm::kOptimized>::Kernel>

using BiasRelu = thread::LinearCombinationRelu<Half, 8, float, float>;
using ResidualRelu =
    thread::LinearCombinationResidualBlock<Half, float, float, Half, 8, thread::Identity,
                                           cutlass::plus, thread::ReLu>;
using Plain = CONVOLUTION(DefaultConv2dFprop, BiasRelu);
using WithResidual = CONVOLUTION(DefaultConv2dFpropWithBroadcast, ResidualRelu);

}  // namespace

struct Sizes {
  cutlass::Tensor4DCoord input, weights, output;
  cutlass::MatrixCoord stride, pad;
};

// Returns whether it was launched. `z` may be null.
extern "C" bool convolve(const Sizes* sizes, Half* x, Half* w, Half* bias, Half* z, Half* y) {
  const auto& [input, weights, output, stride, pad] = *sizes;
  const cutlass::conv::Conv2dProblemSize problem(
      input, weights, {pad.row(), pad.row(), pad.column(), pad.column()}, stride, {1, 1}, output);
  const cutlass::TensorRef<Half, Nhwc> from(x, Nhwc::packed(input)), by(w, Nhwc::packed(weights)),
      to(y, Nhwc::packed(output));
  // Without a residual, the bias takes its place as a tensor with no strides.
  const cutlass::Status status =
      z ? WithResidual()({problem,
                          from,
                          by,
                          {z, to.layout()},
                          to,
                          {1.f, 1.f},
                          cutlass::conv::SplitKMode::kSerial,
                          bias,
                          nullptr,
                          0,
                          output.c()})
        : Plain()({problem, from, by, {bias, Nhwc(0, 0, 0)}, to, {1.f, 1.f}});
  return status == cutlass::Status::kSuccess;
}
