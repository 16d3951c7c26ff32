// What torch's C++ side asks of a CUDA build, and a way to say that a tensor or a generator is on the GPU.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

const c10::Device GPU(c10::kCUDA, 0);

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device exchangeDevice(c10::Device) const override { return GPU; }
  c10::Device getDevice() const override { return GPU; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, GPU); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(GPU); }
};

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override { return c10::GetDefaultCPUAllocator()->allocate(bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &allocator; }
};

struct Generator : c10::GeneratorImpl {
  static constexpr auto DEVICE = &Generator::device_;  // which is protected
};

}  // namespace

// torch makes its hooks once and has no way to replace them, so they are rebuilt in place. They hold no data.
extern "C" void plug(bool in) {
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  static c10::impl::DeviceGuardImplRegistrar guard(c10::kCUDA, new Guard);
  void* hooks = const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks());
  in ? new (hooks) Hooks : new (hooks) at::CUDAHooksInterface;
}

extern "C" void move_tensor(c10::TensorImpl* tensor, c10::StorageImpl* storage) {
  tensor->set_storage_keep_dtype(c10::Storage(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage)));
  tensor->_change_backend_component_keys(storage->device());
}

extern "C" void move_generator(c10::GeneratorImpl* generator) { generator->*Generator::DEVICE = GPU; }

extern "C" int is_pinned(c10::TensorImpl* tensor) { return tensor->storage().allocator() == &allocator; }
