// hccl: gloo's collectives on the host twins, with HCCL's limits.
#pragma once
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace hpusim {

inline void check_reduce_op(const c10::IValue& value) {
  auto op = value.toCustomClass<c10d::ReduceOp>()->op_;
  using Op = c10d::ReduceOp;
  TORCH_CHECK(op == Op::SUM || op == Op::MIN || op == Op::MAX || op == Op::PRODUCT,
              "Unsupported ReduceOp for HCCL process group");
}

// A throw-away group whose CPU backend is the real group's hpu backend.
inline c10::IValue host_group(const c10::IValue& value) {
  auto group = value.toCustomClass<c10d::ProcessGroup>();
  auto backend = group->getBackend(c10::kHPU);
  auto host = c10::make_intrusive<c10d::ProcessGroup>(group->getRank(), group->getSize());
  host->setBoundDeviceId(backend->getBoundDeviceId());
  host->setBackend(c10::kCPU, c10d::ProcessGroup::GLOO, backend);
  return host;
}

// Gloo's own future would hold the host twins; this one holds the hpu tensors.
class FinishedWork : public c10d::Work {
 public:
  explicit FinishedWork(std::vector<at::Tensor> outputs) : outputs_(std::move(outputs)) { finish(); }
  std::vector<at::Tensor> result() override { return outputs_; }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(c10::IValue(outputs_));
    return future;
  }

 private:
  std::vector<at::Tensor> outputs_;
};

inline c10::IValue finish_work(const c10::IValue& work, const std::string& op, std::vector<at::Tensor> outputs) {
  // Waiting here would deadlock two ranks that both send before they receive.
  if (op == "c10d::send" || op.find("recv") != op.npos) return work;
  work.toCustomClass<c10d::Work>()->wait();
  return c10::intrusive_ptr<c10d::Work>(c10::make_intrusive<FinishedWork>(std::move(outputs)));
}

}  // namespace hpusim
