// Devices, streams and events. Kernels finish at once, so a stream is only an id and an event only a timestamp.
#pragma once
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>
#include <utility>

#include "events.h"

namespace hpusim {

class DeviceGuard : public c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Index = c10::DeviceIndex;
  using Stream = c10::Stream;
  using Time = std::chrono::steady_clock::time_point;

  static inline thread_local c10::StreamId current_stream_ = 0;
  static inline std::atomic<c10::StreamId> last_stream_{0};
  static Stream stream(c10::StreamId id) { return Stream(Stream::UNSAFE, kCard, id); }

 public:
  c10::DeviceType type() const override { return c10::kHPU; }
  Index deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return kCard; }
  void setDevice(Device device) const override { check_index(device); }
  void uncheckedSetDevice(Device) const noexcept override {}
  Device exchangeDevice(Device device) const override {
    check_index(device);
    return kCard;
  }

  Stream getStream(Device) const override { return stream(current_stream_); }
  Stream getDefaultStream(Device) const override { return stream(0); }
  Stream getNewStream(Device, int) const override { return stream(++last_stream_); }
  Stream getStreamFromGlobalPool(Device, bool) const override { return stream(++last_stream_); }
  Stream exchangeStream(Stream next) const override { return stream(std::exchange(current_stream_, next.id())); }
  bool queryStream(const Stream&) const override { return true; }

  void synchronizeStream(const Stream&) const override { report("sync", "stream.synchronize"); }
  void synchronizeDevice(Index) const override { report("sync", "synchronize"); }
  void synchronizeEvent(void*) const override { report("sync", "event.synchronize"); }

  void record(void** event, const Stream&, Index, c10::EventFlag) const override {
    if (!*event) *event = new Time;
    *static_cast<Time*>(*event) = std::chrono::steady_clock::now();
  }
  void destroyEvent(void* event, Index) const noexcept override { delete static_cast<Time*>(event); }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  double elapsedTime(void* start, void* end, Index) const override {
    return std::chrono::duration<double, std::milli>(*static_cast<Time*>(end) - *static_cast<Time*>(start)).count();
  }
};

}  // namespace hpusim
