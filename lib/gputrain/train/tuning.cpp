#include "gputrain/train/tuning.h"

#include <ATen/Context.h>
#include <climits>
#include <malloc.h>

#include "gputrain/train/ddp/agreement.h"

namespace gputrain::train {

namespace {

bool cpu_has_bf16() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512bf16") != 0;
#else
  return false;
#endif
}

}  // namespace

torch::Dtype agree_on_precision(comm::Communicator& ranks, const std::string& wanted) {
  // 2 has bf16, 1 has only fp16 (Volta and Turing), and 0 has neither.
  const int capability = ranks.gpu().capability;
  const int mine = ranks.device().is_cpu() ? (cpu_has_bf16() ? 2 : 0) : capability >= 80 ? 2 : capability >= 70 ? 1 : 0;
  const int level =
      ranks.channel().gather_and_decide(mine, [](const std::vector<Json>& all) { return std::ranges::min(all); });
  if (wanted == "bf16" && !ranks.device().is_cpu() && level < 2)
    throw InputError("bf16 needs GPUs from Ampere on, and these are older", "use --precision fp16 or auto");
  if (wanted == "auto") return std::array{torch::kFloat32, torch::kFloat16, torch::kBFloat16}.at(level);
  return wanted == "bf16" ? torch::kBFloat16 : wanted == "fp16" ? torch::kFloat16 : torch::kFloat32;
}

std::string precision_name(torch::Dtype dtype) {
  return dtype == torch::kBFloat16 ? "bf16" : dtype == torch::kFloat16 ? "fp16" : "fp32";
}

void tune_process(comm::Communicator& ranks, const TrainerOptions& options) {
  if (ranks.owns_process && options.shard_parameters) {
    // In glibc's heap, the blocks that come and go leave holes that add up to more than the whole model.
    constexpr int kOwnMappingBytes = 512 << 10U;
    ::mallopt(M_MMAP_THRESHOLD, kOwnMappingBytes);
  } else if (ranks.owns_process) {
    // glibc would hand large tensors back to the kernel at each step, and fault them in again at the next.
    ::mallopt(M_MMAP_MAX, 0);
    ::mallopt(M_TRIM_THRESHOLD, INT_MAX);
  }
  if (ranks.device().is_cpu()) return;
  require_agreement(ranks.channel(), {options.deterministic ? "deterministic" : "not deterministic"}, "the settings");
  at::Context& context = at::globalContext();
  context.setBenchmarkCuDNN(!options.deterministic);
  context.setAllowTF32CuBLAS(options.tf32);
  context.setAllowTF32CuDNN(options.tf32);
  if (!options.deterministic) return;
  ::setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", 0);
  context.setDeterministicCuDNN(true);
  context.setDeterministicAlgorithms(true, false);
  context.setDeterministicFillUninitializedMemory(false);
  // LibTorch rules out NCCL's algorithm that does not repeat exactly when it connects, which the Group has done
  // already.
  if (ranks.size() > 1) ranks.reconnect();
}

void use_channels_last(torch::nn::Module& model) {
  const torch::NoGradGuard no_grad;
  for (const torch::Tensor& weight : model.parameters()) {
    if (weight.dim() != 4) continue;
    // `contiguous(ChannelsLast)` would leave a one-channel weight as it is, and the network in the slow layout.
    const std::int64_t channels = weight.size(1);
    const std::int64_t row = weight.size(3) * channels;
    weight.set_data(
        torch::empty_strided(weight.sizes(), {weight.size(2) * row, 1, row, channels}, weight.options()).copy_(weight));
  }
}

}  // namespace gputrain::train
