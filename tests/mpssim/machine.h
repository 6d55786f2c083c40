// What the simulated Mac remembers.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>

#include <array>
#include <atomic>
#include <cstring>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <unordered_set>
#include <utility>

#include "heap_model.h"

namespace mpssim {

enum Precision { kFloat32, kFloat16, kBfloat16 };

const c10::Device kMps(c10::DeviceType::MPS, 0);

// A release is its minor number: 13 for torch 2.13. The order is that of mpssim.RELEASES.
constexpr std::array kReleases = {4, 12, 13, 14, 15, 16};

inline double setting(const char* name, double fallback) {
  const char* text = std::getenv(name);
  return text && *text ? std::atof(text) : fallback;
}

inline size_t large_allocation_threshold() {
  constexpr char key[] = "mps_large_alloc_threshold_mb:";
  const char* options = std::getenv("PYTORCH_ALLOC_CONF");
  const char* found = options ? std::strstr(options, key) : nullptr;
  return found ? std::atol(found + std::strlen(key)) * MiB : 0;
}

// One release's account of the run. All are kept at once, so the release can change while tensors live.
struct Ledger {
  int release;
  HeapModel memory;
  std::unordered_set<size_t> graphs;  // one per operator, shapes and dtypes
  size_t compiles = 0;

  void drop_graphs() {
    graphs = {};
    memory.in_graphs = 0;
  }
};

// The work of one kernel.
struct Launch {
  std::string_view name;
  size_t bytes = 0, flops = 0;
  Precision precision = kFloat32;
  bool is_long_product = false, on_slow_kernel = false;
  int graph_until = 0;  // the last release in which it is a graph
  size_t signature = 0, graph_bytes = 0;
};

struct Counts {
  size_t empty_cache_calls = 0, synchronizations = 0, non_blocking_copies = 0, copies_off_main_thread = 0;
  std::array<size_t, 3> flops{};  // by Precision
  size_t slow_flops = 0, long_products = 0, bytes_moved = 0, launches = 0, waits = 0;
  std::set<std::string_view> operators;
};

enum class Failure { kNone, kOther, kOutOfMemory };

struct Machine {
  std::recursive_mutex lock;
  std::array<Ledger, kReleases.size()> ledgers;
  size_t seen = 0;  // the ledger of the release that torch behaves as
  int chip = 4;     // 1 for M1
  Counts counts;
  const size_t recommended = setting("MPSSIM_RECOMMENDED_GIB", 21.33) * 1024 * MiB;
  const std::thread::id main_thread = std::this_thread::get_id();
  const bool cpu_fallback = setting("PYTORCH_ENABLE_MPS_FALLBACK", 0);  // read at load, as torch does
  std::set<std::string> missing_ops, wrong_ops;
  std::atomic<Failure> failure = Failure::kNone;
  bool metal_started = false, allocator_started = false, watermarks_read = false;

  Machine() {
    for (size_t i = 0; i < ledgers.size(); ++i) {
      ledgers[i].release = kReleases[i];
      ledgers[i].memory.placement = kReleases[i] >= 14;
    }
  }

  int release() const { return kReleases[seen]; }

  // The watermarks are read when the allocator is first used, as torch does.
  HeapModel& heaps() {
    std::lock_guard held(lock);
    if (!watermarks_read) {
      metal_started = true;
      const double high = setting("PYTORCH_MPS_HIGH_WATERMARK_RATIO", 1.7);
      const double low = setting("PYTORCH_MPS_LOW_WATERMARK_RATIO", 1.4);
      TORCH_CHECK(high >= 0 && high <= 2, "invalid high watermark ratio ", high);
      TORCH_CHECK(low >= 0 && low <= (high == 0 ? 2 : high), "invalid low watermark ratio ", low);
      for (Ledger& ledger : ledgers) {
        ledger.memory.hard_limit = high * recommended;
        ledger.memory.soft_limit = low * recommended;
        ledger.memory.own_heap_from = ledger.release >= 16 ? large_allocation_threshold() : 0;
      }
      allocator_started = watermarks_read = true;
    }
    return ledgers[seen].memory;
  }

  void record(const Launch& launch) {
    std::lock_guard held(lock);
    counts.launches += 1;
    counts.bytes_moved += launch.bytes;
    counts.flops[launch.precision] += launch.flops;
    counts.slow_flops += launch.on_slow_kernel ? launch.flops : 0;
    counts.long_products += launch.is_long_product;
    counts.operators.insert(launch.name);
    for (Ledger& ledger : ledgers) {
      if (ledger.release > launch.graph_until) break;
      if (!ledger.graphs.insert(launch.signature).second) continue;
      ledger.compiles += 1;
      ledger.memory.hold_for_graph(launch.graph_bytes);
    }
  }

  // The host waits for the GPU, which is when it learns that earlier work failed.
  void wait() {
    std::lock_guard held(lock);
    metal_started = true;
    counts.waits += 1;
    const Failure failed = failure.exchange(Failure::kNone);
    if (failed == Failure::kNone) return;
    TORCH_CHECK_WITH(OutOfMemoryError, failed != Failure::kOutOfMemory,
                     "MPS command buffer execution failed: Insufficient Memory "
                     "(00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)");
    throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, 1,
                                release() >= 15
                                    ? "MPS command buffer execution failed: Discarded (victim of GPU error/recovery) "
                                      "(00000005:kIOGPUCommandBufferCallbackErrorInnocentVictim)"
                                    : "index 8 is out of bounds: 0, range 0 to 8");
  }

  void synchronize() {
    std::lock_guard held(lock);
    counts.synchronizations += 1;
    wait();
  }

  void empty_cache(bool drop_graphs) {
    std::lock_guard held(lock);
    heaps();
    counts.empty_cache_calls += 1;
    wait();
    for (Ledger& ledger : ledgers) {
      ledger.memory.empty_cache();
      if (drop_graphs && ledger.release >= 13) ledger.drop_graphs();
    }
  }
};

inline Machine& machine() {
  static auto* instance = new Machine;  // outlives tensors freed at interpreter exit
  return *instance;
}

}  // namespace mpssim
