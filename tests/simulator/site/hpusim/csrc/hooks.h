// Makes torch take hpu for this process's accelerator.
#pragma once
#include <ATen/detail/HPUHooksInterface.h>

#include "generator.h"
#include "memory.h"

namespace hpusim {

// torch searches its registry for exactly this class name.
struct HPUHooks : at::HPUHooksInterface {
  HPUHooks(at::HPUHooksArgs) {}
  void init() const override {}
  bool hasHPU() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  c10::Device getDeviceFromPtr(void*) const override { return kCard; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::owns(data); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return default_generator(); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<Generator>(); }
};

}  // namespace hpusim
