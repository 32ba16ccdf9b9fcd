// Device memory is host memory that is tagged hpu:0 and counted while it lives.
// The singletons are leaked on purpose: tensors outlive static destructors.
#pragma once
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <mutex>
#include <set>

#include "card.h"
#include "events.h"

namespace hpusim {

inline std::atomic<int64_t> bytes_in_use{0}, peak_bytes{0}, byte_limit{96LL << 30};

struct Block {
  c10::DataPtr host;
  int64_t size;

  static void release(void* pointer) {
    auto* block = static_cast<Block*>(pointer);
    bytes_in_use -= block->size;
    delete block;
  }
};

// Turns host memory into device memory without a copy.
inline c10::DataPtr adopt(c10::DataPtr host, int64_t size) {
  acquire_card();
  // accelerate recognises an HPU's out-of-memory error by this text.
  TORCH_CHECK_WITH(OutOfMemoryError, bytes_in_use + size <= byte_limit,
                   "FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size::", size);
  int64_t now = bytes_in_use += size, peak = peak_bytes;
  while (now > peak && !peak_bytes.compare_exchange_weak(peak, now)) {
  }
  void* data = host.get();
  return {data, new Block{std::move(host), size}, &Block::release, kCard};
}

struct DeviceAllocator : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override { return adopt(c10::GetCPUAllocator()->allocate(size), size); }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override { peak_bytes = bytes_in_use.load(); }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = bytes_in_use;
    stats.allocated_bytes[0].peak = peak_bytes;
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) {  // overrides from torch 2.10 on
    return {byte_limit - bytes_in_use, byte_limit.load()};
  }
};
inline auto* const device_allocator = new DeviceAllocator;

// Ordinary host memory that remembers having been asked for as pinned.
class PinnedAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    void* data = c10::alloc_cpu(size);
    std::lock_guard lock(mutex_);
    blocks_->insert(data);
    return {data, data, &release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }

  static bool owns(const void* data) {
    std::lock_guard lock(mutex_);
    return blocks_->count(data);
  }

 private:
  static void release(void* data) {
    std::lock_guard lock(mutex_);
    blocks_->erase(data);
    c10::free_cpu(data);
  }

  static inline std::mutex mutex_;
  static inline auto* const blocks_ = new std::set<const void*>;
};
inline auto* const pinned_allocator = new PinnedAllocator;

}  // namespace hpusim
