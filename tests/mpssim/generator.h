// The device's random numbers: a seed and an offset, which each random operator advances.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/PhiloxRNGEngine.h>
#include <ATen/core/Tensor.h>

#include "machine.h"

namespace mpssim {

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(uint64_t seed = c10::default_rng_seed_val)
      : GeneratorImpl(kMps, c10::DispatchKeySet(c10::DispatchKey::MPS)) {
    set_current_seed(seed);
  }

  void set_current_seed(uint64_t seed) override {
    state_ = {{1, 1, 1, 1, 1, uint32_t(seed), uint32_t(seed >> 32)}, seed, 0};
  }
  uint64_t current_seed() const override { return state_.seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return current_seed();
  }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase bytes = at::detail::empty_cpu({state_size()}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state_, state_size());
    return bytes.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == state_size(), "RNG state is wrong size");
    state_.offset = 0;
    std::memcpy(&state_, bytes.data(), state_size());
  }

  // A seed for the CPU kernel of one operator.
  uint64_t draw() {
    std::lock_guard held(mutex_);
    at::Philox4_32 engine(state_.seed, 0, state_.offset++);
    for (int i = 1; i <= 4; ++i) state_.words[i] = engine();
    return state_.words[1];
  }

 private:
  struct __attribute__((packed)) State {
    uint32_t words[7];
    uint64_t seed, offset;
  } state_;

  // To 2.4 the offset is left out, so a state that is set starts again from its seed.
  static int64_t state_size() { return sizeof(State) - (machine().release() <= 4 ? sizeof(uint64_t) : 0); }

  Generator* clone_impl() const override {
    auto* clone = new Generator;
    clone->state_ = state_;
    return clone;
  }
};

inline const at::Generator& default_generator() {
  static auto* generator = new at::Generator(at::make_generator<Generator>(c10::detail::getNonDeterministicRandom()));
  return *generator;
}

inline uint64_t draw_from(const at::Generator& generator) {
  TORCH_CHECK(generator.device().is_mps(), "Expected a 'mps' device type for generator but found '",
              generator.device().type(), "'");
  return generator.get<Generator>()->draw();
}

// For a CPU kernel that takes no generator: the CPU's own stands in for the device's while it runs.
struct BorrowedCpuGenerator {
  at::Generator host = at::detail::getDefaultCPUGenerator();
  const at::Tensor state = host.get_state();

  BorrowedCpuGenerator() { host.set_current_seed(draw_from(default_generator())); }
  ~BorrowedCpuGenerator() { host.set_state(state); }
};

}  // namespace mpssim
