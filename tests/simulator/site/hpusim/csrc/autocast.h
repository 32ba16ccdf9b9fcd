// Autocast: one boxed kernel, whose policy ("lower", "lower_first", "fp32" or "promote") Python chooses for each op.
#pragma once
#include "aliases.h"

namespace at::autocast {  // declared here, because autocast_mode.h pulls in all of ATen
TORCH_API ScalarType get_autocast_dtype(DeviceType);
TORCH_API Tensor cached_cast(ScalarType, const Tensor&, DeviceType);
}  // namespace at::autocast

namespace hpusim {

class AutocastKernel : public c10::OperatorKernel {
 public:
  explicit AutocastKernel(std::string policy) : policy_(std::move(policy)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastHPU);
    auto map_arguments = [&](auto&& convert) {
      const auto first = stack->end() - op.schema().arguments().size();
      for (auto value = first; value != (policy_ == "lower_first" ? first + 1 : stack->end()); ++value) {
        map_tensors(*value, [&](const at::Tensor& tensor) { return is_eligible(tensor) ? convert(tensor) : tensor; });
      }
    };
    auto dtype = policy_ == "fp32" ? c10::kFloat : at::autocast::get_autocast_dtype(c10::kHPU);
    if (policy_ == "promote") {
      map_arguments([&](const at::Tensor& tensor) {
        if (tensor.scalar_type() == c10::kFloat) dtype = c10::kFloat;
        return tensor;
      });
    }
    map_arguments([&](const at::Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, c10::kHPU); });
    op.callBoxed(stack);
  }

 private:
  static bool is_eligible(const at::Tensor& tensor) {
    return tensor.defined() && tensor.is_hpu() && tensor.is_floating_point() && tensor.scalar_type() != c10::kDouble;
  }

  std::string policy_;
};

}  // namespace hpusim
