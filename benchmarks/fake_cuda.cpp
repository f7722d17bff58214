// What libtorch_cuda would register, with nothing behind it. See fake_cuda.py.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

using namespace c10;

struct OneStreamGuard : impl::NoOpDeviceGuardImpl<DeviceType::CUDA> {
  static Stream only() { return Stream(Stream::DEFAULT, Device(DeviceType::CUDA, 0)); }
  Device getDevice() const override { return only().device(); }
  Device exchangeDevice(Device) const override { return only().device(); }
  Stream getStream(Device) const noexcept override { return only(); }
  Stream exchangeStream(Stream) const noexcept override { return only(); }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

extern "C" void install_device_guard() {
  auto slot = static_cast<size_t>(DeviceType::CUDA);
  impl::device_guard_impl_registry[slot].store(new OneStreamGuard);
}

namespace at {
struct NoCard : CUDAHooksInterface {
  NoCard(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, REGISTRY_PREFERRED, NoCard);
} // namespace at
