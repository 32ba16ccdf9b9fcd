// Runs any op, in any namespace, with its CPU kernel.
#pragma once
#include <optional>

#include "aliases.h"
#include "collectives.h"
#include "generator.h"

namespace hpusim {

extern "C" {
int64_t sim_launches = 0;  // Python reads it through ctypes
}

class HostCall {
 public:
  explicit HostCall(const c10::OperatorHandle& op)
      : op_(op),
        name_(op.schema().name()),
        is_collective_(name_.starts_with("c10d::")),
        is_indexing_(name_ == "aten::index" || name_.find("index_put") != name_.npos) {}

  void run(torch::jit::Stack& stack) {
    KernelScope scope;
    const auto& parameters = op_.schema().arguments();
    const size_t first = stack.size() - parameters.size();
    for (size_t i = 0; i < parameters.size(); i++) move_to_host(stack[first + i], parameters[i], i == 0);
    if (listener) report_event();
    if (!seed_ && op_.hasTag(at::Tag::nondeterministic_seeded)) seed_.emplace(cpu_generator_of(default_generator()), true);
    sim_launches++;
    op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    seed_.reset();
    aliases_.write_back();
    for (size_t i = first; i < stack.size(); i++) move_to_card(stack[i]);
  }

 private:
  void move_to_host(c10::IValue& value, const c10::Argument& parameter, bool is_first) {
    if (value.isDevice()) {
      check_index(value.toDevice());
      value = c10::Device(c10::kCPU);
    } else if (value.isStorage()) {
      auto device = value.toStorage().device();
      TORCH_CHECK(device.is_hpu(), "Attempted to set the storage of a tensor on hpu to a storage on ", device);
      value = aliases_.to_host(value.toStorage());
    } else if (parameter.name() == "generator") {
      seed_.emplace(cpu_generator_of(value.isNone() ? default_generator() : value.toGenerator()), false);
      value = seed_->generator();
    } else if (is_collective_ && parameter.name() == "process_group") {
      value = host_group(value);
    } else if (is_collective_ && parameter.name() == "reduce_op") {
      check_reduce_op(value);
    } else {
      map_tensors(value, [&](const at::Tensor& tensor) { return host_twin(tensor, parameter, is_first); });
    }
  }

  at::Tensor host_twin(const at::Tensor& tensor, const c10::Argument& parameter, bool is_first) {
    if (!tensor.defined()) return tensor;
    const bool written = parameter.alias_info() && parameter.alias_info()->isWrite();
    const bool is_index = is_indexing_ && parameter.name() == "indices";
    const bool is_host_scalar = tensor.is_cpu() && tensor.dim() == 0 && !written && !is_collective_;
    TORCH_CHECK(tensor.is_hpu() || is_index || is_host_scalar,
                "Expected all tensors to be on the same device, but found at least two devices, hpu:0 and ",
                tensor.device(), "! (argument '", parameter.name(), "' of ", name_, ")");
    has_mask_ |= is_index && tensor.is_hpu() && tensor.scalar_type() == c10::kBool;
    if (is_collective_ && is_first) collective_outputs_.push_back(tensor);
    auto host = aliases_.to_host(tensor, written);
    return name_ == "c10d::_allgather_base_" ? host.view(-1) : host;  // gloo alone cares about the shapes
  }

  void move_to_card(c10::IValue& result) {
    if (is_collective_ && result.isCustomClass()) {
      result = finish_work(result, name_, collective_outputs_);
    } else {
      map_tensors(result, [&](const at::Tensor& tensor) { return aliases_.to_card(tensor); });
    }
  }

  // The host must wait for the card when a result, or its shape, depends on the values in a tensor.
  bool needs_sync() const {
    if (is_indexing_) return has_mask_;
    // The 1.19 bridge has no kernel for it, and torch's generic one reads the offsets.
    if (name_ == "aten::_grouped_mm") return true;
    return op_.hasTag(at::Tag::data_dependent_output) || op_.hasTag(at::Tag::dynamic_output_shape);
  }

  void report_event() const {
    if (is_collective_) {
      report("collective", name_);
    } else if (needs_sync()) {
      report("sync", name_);
    }
  }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  const bool is_collective_, is_indexing_;
  bool has_mask_ = false;
  std::optional<OneSeed> seed_;
  Aliases aliases_;
  std::vector<at::Tensor> collective_outputs_;
};

inline void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) { HostCall(op).run(*stack); }

}  // namespace hpusim
