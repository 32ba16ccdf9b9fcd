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

// A random op takes one seed from the card's stream, whatever its size (backend/random.cpp of the 1.24 bridge).
class OneSeed {
 public:
  // With `as_default`, it stands in for the host's generator, from which ops with no generator argument draw.
  OneSeed(at::Generator stream, bool as_default)
      : stream_(std::move(stream)), seed_(draw(stream_.clone())), own_(at::detail::createCPUGenerator(seed_)),
        as_default_(as_default) {
    if (as_default_) swap_with_default();
  }

  ~OneSeed() {
    if (as_default_) swap_with_default();
    // Attention without dropout is tagged as random, and draws nothing.
    if (draw(own_) != draw(at::detail::createCPUGenerator(seed_))) draw(stream_);
  }

  const at::Generator& generator() const { return own_; }

 private:
  static uint64_t draw(at::Generator generator) { return generator.get<at::CPUGeneratorImpl>()->random64(); }

  void swap_with_default() {
    auto host = at::detail::getDefaultCPUGenerator();
    auto host_state = host.get_state();
    host.set_state(own_.get_state());
    own_.set_state(host_state);
  }

  at::Generator stream_;
  const uint64_t seed_;
  at::Generator own_;
  const bool as_default_;
};

}  // namespace hpusim
