// What a torch device needs in C++: memory, streams, a generator and views. kernels.py has all the rest.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <mutex>
#include <set>

namespace {

using at::Tensor;
constexpr auto kind = c10::DeviceType::PrivateUse1;
const c10::Device device(kind, 0);
std::atomic<int64_t> allocated{0};
thread_local c10::StreamId current_stream = 0;

// The device's memory is the host's under another label.
struct Block {
  c10::Storage memory;
  int64_t counted;
  ~Block() { allocated -= counted; }
};

c10::DataPtr labelled(const c10::Storage& memory, c10::Device label) {
  auto* block = new Block{memory, label.is_cpu() ? 0 : int64_t(memory.nbytes())};
  allocated += block->counted;
  return {const_cast<void*>(memory.data()), block, [](void* own) { delete static_cast<Block*>(own); }, label};
}

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    return labelled(c10::Storage(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator()), device);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;

std::mutex pinned_lock;
std::set<const void*> pinned;

struct PinnedAllocator : Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = ::operator new(bytes, std::align_val_t(64));
    std::lock_guard guard(pinned_lock);
    pinned.insert(data);
    return {data, data, release, c10::kCPU};
  }
  static void release(void* data) {
    std::lock_guard guard(pinned_lock);
    pinned.erase(data);
    ::operator delete(data, std::align_val_t(64));
  }
} pinned_allocator;

// The same memory as a tensor of the other side: the device's for the host's, and the reverse.
Tensor relabelled(const Tensor& tensor) {
  const bool up = tensor.is_cpu();
  c10::Storage memory(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(),
                      labelled(tensor.storage(), up ? device : c10::Device(c10::kCPU)),
                      up ? &allocator : c10::GetCPUAllocator(), true);
  const c10::DispatchKeySet keys(up ? c10::DispatchKey::PrivateUse1 : c10::DispatchKey::CPU);
  auto twin = at::detail::make_tensor<c10::TensorImpl>(std::move(memory), keys, tensor.dtype());
  twin.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  twin._set_conj(tensor.is_conj());
  twin._set_neg(tensor.is_neg());
  return twin;
}

Tensor& set_storage(Tensor& tensor, c10::Storage memory, int64_t offset, c10::IntArrayRef sizes,
                    c10::IntArrayRef strides) {
  auto* own = tensor.unsafeGetTensorImpl();
  own->set_storage_keep_dtype(std::move(memory));
  own->set_storage_offset(offset);
  strides.empty() ? own->set_sizes_contiguous(sizes) : own->set_sizes_and_strides(sizes, strides);
  return tensor;
}

// Work is done at once, so there is nothing for a stream or an event to wait for.
struct Guard : c10::impl::NoOpDeviceGuardImpl<kind> {
  static c10::Stream stream(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, device, id); }
  c10::Device getDevice() const override { return device; }
  c10::Device exchangeDevice(c10::Device) const override { return device; }
  c10::Stream getStream(c10::Device) const noexcept override { return stream(current_stream); }
  c10::Stream getNewStream(c10::Device, int) const override {
    static std::atomic<c10::StreamId> last{0};
    return stream(++last);
  }
  c10::Stream exchangeStream(c10::Stream next) const noexcept override {
    return stream(std::exchange(current_stream, next.id()));
  }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

struct Generator : at::CPUGeneratorImpl {
  Generator() {
    device_ = ::device;
    key_set_ = c10::DispatchKeySet(c10::DispatchKey::PrivateUse1);
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<Generator>(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard guard(pinned_lock);
    return pinned.count(data);
  }
};

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

// Attention is then one kernel, as on a GPU.
namespace at::native {
REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &_fused_sdp_choice_cpp);
}

TORCH_LIBRARY(simulated, library) {
  c10::SetAllocator(kind, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.def("relabelled", relabelled);
  library.def("allocated", [] { return allocated.load(); });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("unfold", at::native::unfold);
  library.impl("view", at::native::view);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("view_as_real", at::native::view_as_real);
}
