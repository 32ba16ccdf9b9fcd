// A card serves one process, which takes it at its first use and keeps it until it ends. The rules are those of
// device::create in backend/synapse_helpers/device.cpp of HabanaAI/gaudi-pytorch-bridge 1.24.
//
// A machine is a folder, and a card is a record lock on a file in it. Such a lock ends with its process, however that
// ends, and a forked child does not inherit it.
#pragma once
#include <c10/util/Exception.h>
#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <string>

namespace hpusim {

inline std::atomic<int> own_module{-1};
inline const int forget_card_in_children = pthread_atfork(nullptr, nullptr, [] { own_module = -1; });

inline int number_in(const char* variable, int otherwise) {
  const char* text = std::getenv(variable);
  return text ? std::atoi(text) : otherwise;
}

inline bool lock_module(int module) {
  namespace fs = std::filesystem;
  std::error_code ignored;  // the check below reports it
  std::string user = std::to_string(getuid());
  const char* named = std::getenv("HPUSIM_MACHINE");
  fs::path machine = named ? fs::path(named) : fs::temp_directory_path(ignored) / ("hpusim-" + user);
  fs::create_directories(machine, ignored);
  int file = open((machine / std::to_string(module)).c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  TORCH_CHECK(file >= 0, "The simulated HPU cannot write in ", machine, ". Set HPUSIM_MACHINE to another folder.");
  if (lockf(file, F_TLOCK, 0) == 0) return true;  // the file stays open
  close(file);
  return false;
}

inline int take_module() {
  int cards = number_in("HPUSIM_CARDS", 8), wanted = number_in("HLS_MODULE_ID", -1);
  const char* visible = std::getenv("HABANA_VISIBLE_MODULES");
  if (wanted >= 0) {
    if (wanted < cards && lock_module(wanted)) return wanted;
    // The bridge settles for another card only if there is no list and the job fits on this machine.
    if (visible || number_in("WORLD_SIZE", number_in("OMPI_COMM_WORLD_SIZE", 1)) > cards) return -1;
  }
  std::string list = "," + std::string(visible ? visible : "") + ",";
  for (int module = 0; module < cards; ++module) {
    bool listed = !visible || list.find("," + std::to_string(module) + ",") != std::string::npos;
    if (listed && lock_module(module)) return module;
  }
  return -1;
}

inline void acquire_card() {
  if (own_module >= 0) return;
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  if (own_module < 0) own_module = take_module();
  TORCH_CHECK(own_module >= 0, "synStatus=8 [Device not found] Device acquire failed.");
}

// Python calls these through ctypes, which no exception may cross.
extern "C" {

int sim_module() { return own_module; }

const char* sim_acquire() {
  static thread_local std::string failure;
  try {
    acquire_card();
    return nullptr;
  } catch (const c10::Error& error) {
    return (failure = error.what_without_backtrace()).c_str();
  }
}

}  // extern "C"
}  // namespace hpusim
