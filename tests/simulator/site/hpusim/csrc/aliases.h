// Shows hpu tensors to a CPU kernel, and its results to the caller, without copying either.
#pragma once
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <unordered_map>

#include "memory.h"

namespace hpusim {

// Applies `convert` within a Tensor, Tensor[], Tensor?[] or Tensor[][]. Lists are rebuilt: the caller owns them.
template <class Convert>
void map_tensors(c10::IValue& value, Convert&& convert) {
  if (value.isTensor()) {
    value = convert(value.toTensor());
    return;
  }
  if (!value.isList()) return;
  auto items = value.toListRef();
  if (items.empty() || !(items[0].isTensor() || items[0].isNone() || items[0].isList())) return;
  c10::impl::GenericList converted(value.toList().elementType());
  for (c10::IValue item : items) {
    map_tensors(item, convert);
    converted.push_back(std::move(item));
  }
  value = std::move(converted);
}

// Hides what a CPU kernel calls from autograd and autocast.
struct KernelScope {
  at::AutoDispatchBelowADInplaceOrView no_autograd;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

// The host twins of one op's tensors.
class Aliases {
 public:
  // One twin per storage, so that the kernels' overlap checks still work.
  c10::Storage to_host(const c10::Storage& card) {
    auto [entry, is_new] = positions_.try_emplace(card.unsafeGetStorageImpl(), storages_.size());
    if (is_new) {
      storages_.push_back({card, c10::Storage({}, card.nbytes(), share(card), c10::GetCPUAllocator(), card.resizable())});
    }
    return storages_[entry->second].host;
  }

  at::Tensor to_host(const at::Tensor& card, bool written = false) {
    if (!card.defined() || !card.is_hpu()) return card;
    tensors_.push_back({card, same_view(card, to_host(card.storage()), c10::DispatchKey::CPU), written});
    return tensors_.back().host;
  }

  at::Tensor to_card(const at::Tensor& host) {
    if (!host.defined() || !host.is_cpu()) return host;
    for (auto& pair : tensors_) {
      if (pair.host.is_same(host)) return pair.card;
    }
    TORCH_CHECK(host.layout() == c10::kStrided, "the simulated HPU has strided tensors only");
    return same_view(host, to_card(host.storage()), c10::DispatchKey::HPU);
  }

  // out=, resize_ and set_ may have changed a twin's storage and geometry.
  void write_back() {
    for (auto& [card, host] : storages_) {
      if (host.data() == card.data()) continue;
      card.set_data_ptr_noswap(adopt(share(host), host.nbytes()));
      card.set_nbytes(host.nbytes());
    }
    for (auto& [card, host, written] : tensors_) {
      if (!written) continue;
      auto* target = card.unsafeGetTensorImpl();
      auto storage = to_card(host.storage());
      if (!storage.is_alias_of(card.storage())) target->set_storage_keep_dtype(storage);
      if (card.sizes() != host.sizes() || card.strides() != host.strides() ||
          card.storage_offset() != host.storage_offset()) {
        target->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      }
    }
  }

 private:
  struct StoragePair {
    c10::Storage card, host;
  };
  struct TensorPair {
    at::Tensor card, host;
    bool written;
  };

  c10::Storage to_card(const c10::Storage& host) {
    for (auto& pair : storages_) {
      if (pair.host.is_alias_of(host)) return pair.card;
    }
    storages_.push_back({c10::Storage({}, host.nbytes(), adopt(share(host), host.nbytes()), device_allocator, true), host});
    return storages_.back().card;
  }

  // A host pointer to the storage's bytes that keeps the storage alive.
  static c10::DataPtr share(const c10::Storage& storage) {
    auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
    return {const_cast<void*>(storage.data()), new c10::Storage(storage), release, c10::kCPU};
  }

  static at::Tensor same_view(const at::Tensor& model, c10::Storage storage, c10::DispatchKey key) {
    auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), model.dtype());
    auto* target = view.unsafeGetTensorImpl();
    target->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
    target->_set_conj(model.is_conj());
    target->_set_neg(model.is_neg());
    return view;
  }

  c10::SmallVector<StoragePair, 6> storages_;
  c10::SmallVector<TensorPair, 6> tensors_;
  std::unordered_map<c10::StorageImpl*, size_t> positions_;
};

}  // namespace hpusim
