// The card's random stream: an HPU-typed shell round a private CPU generator.
#pragma once
#include <ATen/CPUGeneratorImpl.h>

#include "events.h"

namespace hpusim {

struct Generator : c10::GeneratorImpl {
  at::Generator cpu = at::detail::createCPUGenerator();

  Generator() : GeneratorImpl(kCard, c10::DispatchKeySet(c10::DispatchKey::HPU)) {}
  void set_current_seed(uint64_t seed) override { cpu.set_current_seed(seed); }
  uint64_t current_seed() const override { return cpu.current_seed(); }
  uint64_t seed() override { return cpu.seed(); }
  void set_offset(uint64_t) override { TORCH_CHECK(false, "no Philox offset on the simulated HPU"); }
  uint64_t get_offset() const override { return 0; }
  void set_state(const c10::TensorImpl& state) override { cpu.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return cpu.unsafeGetGeneratorImpl()->get_state(); }

  Generator* clone_impl() const override {
    auto* copy = new Generator;
    copy->cpu = cpu.clone();
    return copy;
  }
};

inline const at::Generator& default_generator() {
  static auto* generator = new at::Generator(at::make_generator<Generator>());
  return *generator;
}

inline at::Generator cpu_generator_of(const at::Generator& generator) {
  TORCH_CHECK(generator.device().is_hpu(), "Expected a 'hpu' device type for generator but found '",
              generator.device().type(), "'");
  return static_cast<Generator*>(generator.unsafeGetGeneratorImpl())->cpu;
}

// While this lives, ops with no generator argument (native_dropout) draw from the card's stream, not the host's.
class BorrowedHostGenerator {
 public:
  BorrowedHostGenerator() { swap_states(); }
  ~BorrowedHostGenerator() { swap_states(); }

 private:
  static void swap_states() {
    auto host = at::detail::getDefaultCPUGenerator();
    auto card = cpu_generator_of(default_generator());
    auto host_state = host.get_state();
    host.set_state(card.get_state());
    card.set_state(host_state);
  }
};

}  // namespace hpusim
