// The ops that the fallback cannot serve: allocation, views and copies between host and card.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>

#include "aliases.h"

namespace hpusim {

constexpr c10::DispatchKeySet kCardKeys(c10::DispatchKey::HPU);

inline at::Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                        std::optional<c10::Device> device, std::optional<bool> /*pin_memory*/,
                        std::optional<c10::MemoryFormat> format) {
  if (device) check_index(*device);
  return at::detail::empty_generic(size, device_allocator, kCardKeys, c10::dtype_or_default(dtype), format);
}

inline at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> dtype,
                                std::optional<c10::Layout>, std::optional<c10::Device> device,
                                std::optional<bool> /*pin_memory*/) {
  if (device) check_index(*device);
  return at::detail::empty_strided_generic(size, stride, device_allocator, kCardKeys, c10::dtype_or_default(dtype));
}

inline at::Tensor& copy_(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (to.is_cpu()) {
    report(non_blocking ? "d2h_async" : "sync", "copy to host");
  } else if (from.is_cpu()) {
    report("h2d", "copy to device");
  }
  Aliases aliases;
  KernelScope scope;
  aliases.to_host(to).copy_(aliases.to_host(from));
  return to;
}

}  // namespace hpusim
