// Reports syncs, transfers and collectives to Python.
#pragma once
#include <c10/core/Device.h>

#include <atomic>
#include <cstdlib>
#include <string>

namespace hpusim {

inline const c10::Device kCard(c10::kHPU, 0);  // a process owns one card, and sees it as index 0

using Listener = void (*)(const char* kind, const char* op);
inline std::atomic<Listener> listener{nullptr};

inline void report(const char* kind, const std::string& op) {
  if (auto callback = listener.load()) callback(kind, op.c_str());
}

// Lenient by default, because accelerate's barrier asks for hpu:<local rank>.
inline void check_index(c10::Device device) {
  if (device.index() <= 0) return;
  TORCH_CHECK(!std::getenv("HPUSIM_STRICT_INDEX"), "a process sees only hpu:0, got ", device);
  report("bad_index", device.str());
}

}  // namespace hpusim
