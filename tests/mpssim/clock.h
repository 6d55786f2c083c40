// A model of the time that the counted work takes. See docs/development/simulated-device.md.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

namespace mpssim {

enum Precision { kFloat32, kFloat16, kBfloat16 };

struct Chip {
  std::array<double, 3> teraflops;  // by Precision
  double gigabytes_per_second;
};

// The order is that of mpssim.MODELLED_CHIPS.
constexpr std::array<Chip, 4> kChips = {{
    {{4.0, 4.7, 2.3}, 176},    // M1 Pro
    {{3.1, 3.0, 2.9}, 90},     // M4
    {{13.3, 13.0, 12.8}, 400},  // M4 Max
    {{7.0, 28.0, 28.0}, 270},  // M5 Pro
}};

// The host queues work while the GPU runs it, so between two waits the slower of them sets the time. In seconds.
class Clock {
 public:
  void launch(size_t bytes, size_t flops, Precision precision, bool on_slow_kernel) {
    host_ += kHostLaunch + (flops ? kHostProduct : 0);
    const double work = flops * (on_slow_kernel ? kSlowKernel : 1);
    for (size_t i = 0; i < kChips.size(); ++i)
      gpu_[i] += work / (kChips[i].teraflops[precision] * 1e12) +
                 kTraffic * bytes / (kChips[i].gigabytes_per_second * 1e9) + kGpuLaunch;
  }

  void compile() { host_ += kCompile; }

  void wait() {
    for (size_t i = 0; i < kChips.size(); ++i) finished_[i] = seconds(i) + kWait;
    gpu_ = {};
    host_ = 0;
  }

  double seconds(size_t chip) const { return finished_[chip] + std::max(gpu_[chip], host_); }

 private:
  static constexpr double kGpuLaunch = 3e-6, kHostLaunch = 10e-6, kHostProduct = 25e-6, kCompile = 3.5e-3,
                          kWait = 0.15e-3;
  static constexpr double kTraffic = 1.5, kSlowKernel = 8;  // factors

  std::array<double, kChips.size()> finished_{}, gpu_{};
  double host_ = 0;
};

}  // namespace mpssim
