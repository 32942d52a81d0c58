#include "executor/cuda/loads.hpp"

#include <cublasLt.h>

#include "kernels/cuda/loads.hpp"

namespace stepcast::executor {
namespace {

constexpr std::size_t workspace_bytes = std::size_t{32} << 20;  ///< What cuBLAS recommends for Hopper.

void check(cublasStatus_t status, const char* call) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw MachineError(fmt::format("{} failed: {}", call, cublasLtGetStatusString(status)));
}

using OwnedLayout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
using OwnedMatmul = Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>;

cudaDataType_t cuda_type(DType type) {
  if (bytes_of(type) == 1) return CUDA_R_8F_E4M3;
  return type == DType::fp32 ? CUDA_R_32F : type == DType::fp16 ? CUDA_R_16F : CUDA_R_16BF;
}

/// A batch of column-major matrices, end to end.
OwnedLayout layout_of(DType type, std::int64_t rows, std::int64_t columns, std::int64_t batch) {
  cublasLtMatrixLayout_t layout = nullptr;
  check(cublasLtMatrixLayoutCreate(&layout, cuda_type(type), rows, columns, rows), "cublasLtMatrixLayoutCreate");
  OwnedLayout owned(layout);
  const auto count = static_cast<std::int32_t>(batch);
  const std::int64_t stride = rows * columns;
  check(cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count, sizeof count),
        "setting a GEMM's batch");
  check(cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &stride, sizeof stride),
        "setting a GEMM's stride");
  return owned;
}

/// The first operand is transposed, so that k is contiguous in both: a linear layer's form, and FP8's only one.
OwnedMatmul matmul_of(const Gemm& gemm) {
  cublasLtMatmulDesc_t matmul = nullptr;
  const cublasComputeType_t compute =
      gemm.input == DType::fp32 && gemm.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  check(cublasLtMatmulDescCreate(&matmul, compute, CUDA_R_32F), "cublasLtMatmulDescCreate");
  OwnedMatmul owned(matmul);
  const cublasOperation_t transposed = CUBLAS_OP_T;
  check(cublasLtMatmulDescSetAttribute(matmul, CUBLASLT_MATMUL_DESC_TRANSA, &transposed, sizeof transposed),
        "transposing a GEMM's operand");
  return owned;
}

struct PreparedGemm {
  OwnedMatmul matmul;
  OwnedLayout weights;
  OwnedLayout inputs;
  OwnedLayout outputs;
  cublasLtMatmulHeuristicResult_t choice{};
};

bool choose_kernel(cublasLtHandle_t handle, PreparedGemm& gemm) {
  cublasLtMatmulPreference_t preference = nullptr;
  check(cublasLtMatmulPreferenceCreate(&preference), "cublasLtMatmulPreferenceCreate");
  const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> owned(preference);
  check(cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace_bytes,
                                             sizeof workspace_bytes),
        "setting a GEMM's workspace");
  int found = 0;
  return cublasLtMatmulAlgoGetHeuristic(handle, gemm.matmul.get(), gemm.weights.get(), gemm.inputs.get(),
                                        gemm.outputs.get(), gemm.outputs.get(), preference, 1, &gemm.choice,
                                        &found) == CUBLAS_STATUS_SUCCESS &&
         found > 0;
}

}  // namespace

/// The model's GEMMs all run on the main stream, so they can share one workspace.
struct CublasGemms::Library {
  Owned<cublasLtHandle_t, cublasLtDestroy> handle;
  OwnedMemory workspace;
};

std::optional<CudaLoad> CublasGemms::prepare(const Gemm& gemm, const LoadScratch& scratch) {
  if (!library_) {
    auto library = std::make_shared<Library>();
    cublasLtHandle_t handle = nullptr;
    check(cublasLtCreate(&handle), "cublasLtCreate");
    library->handle.reset(handle);
    void* workspace = nullptr;
    check(cudaMalloc(&workspace, workspace_bytes), "cudaMalloc");
    library->workspace.reset(workspace);
    library_ = std::move(library);
  }
  // The row-major m × n product is the column-major n × m one.
  const DType output = bytes_of(gemm.output) == 1 ? DType::bf16 : gemm.output;
  const auto prepared = std::make_shared<PreparedGemm>(
      PreparedGemm{matmul_of(gemm), layout_of(gemm.input, gemm.k, gemm.n, gemm.batch),
                   layout_of(gemm.input, gemm.k, gemm.m, gemm.batch), layout_of(output, gemm.n, gemm.m, gemm.batch)});
  if (!choose_kernel(library_->handle.get(), *prepared)) return std::nullopt;
  const float kept = gemm.accumulates ? 1 : 0;
  return [library = library_, prepared, scratch, kept](cudaStream_t stream) {
    const float one = 1;
    check(cublasLtMatmul(library->handle.get(), prepared->matmul.get(), &one, scratch.second, prepared->weights.get(),
                         scratch.first, prepared->inputs.get(), &kept, scratch.output, prepared->outputs.get(),
                         scratch.output, prepared->outputs.get(), &prepared->choice.algo, library->workspace.get(),
                         workspace_bytes, stream),
          "cublasLtMatmul");
  };
}

CudaLoad copy_load(const CopyLoad& copy, const LoadScratch& scratch) {
  return [=](cudaStream_t stream) {
    check(kernels::cuda::copy_bytes(scratch.first, scratch.output, copy.bytes / 2, stream), "a copy's launch");
  };
}

CudaLoad stand_in_load(const StandIn& stand_in, const LoadScratch& scratch) {
  const kernels::cuda::Occupation occupation{scratch.second,     scratch.output, scratch.bytes,
                                             stand_in.bytes / 2, stand_in.sms,   stand_in.seconds};
  return [=](cudaStream_t stream) { check(kernels::cuda::occupy(occupation, stream), "a stand-in's launch"); };
}

}  // namespace stepcast::executor
