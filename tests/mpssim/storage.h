// The device's memory: host allocations, charged to the heap model.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>

#include "machine.h"

namespace mpssim {

inline std::string describe(size_t bytes) {
  if (bytes <= 1024) return std::to_string(bytes) + " bytes";
  const int power = bytes <= MiB ? 1 : bytes <= 1024 * MiB ? 2 : 3;
  char text[32];
  std::snprintf(text, sizeof text, "%.2f %c%s", bytes / double(size_t{1} << 10 * power), " KMG"[power],
                machine().release() > 4 ? "iB" : "B");
  return text;
}

struct Block {
  c10::Storage host;
  std::array<Buffer, kReleases.size()> charges;

  explicit Block(c10::Storage storage) : host(std::move(storage)) {
    Machine& m = machine();
    std::lock_guard held(m.lock);
    HeapModel& heaps = m.heaps();
    if (host.nbytes() == 0) return;
    charges[m.seen] = heaps.acquire(host.nbytes());
    TORCH_CHECK(charges[m.seen].heap, "MPS backend out of memory (MPS allocated: ", describe(heaps.in_heaps),
                ", other allocations: ", describe(heaps.in_graphs), ", max allowed: ", describe(heaps.hard_limit),
                "). Tried to allocate ", describe(heaps.rounded(host.nbytes())),
                " on shared pool. Use PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0 to disable upper limit for memory "
                "allocations (may cause system failure).");
    for (size_t i = 0; i < charges.size(); ++i)
      if (i != m.seen) charges[i] = m.ledgers[i].memory.acquire(host.nbytes());
  }
  ~Block() {
    std::lock_guard held(machine().lock);
    for (size_t i = 0; i < charges.size(); ++i)
      if (charges[i].heap) machine().ledgers[i].memory.release(charges[i]);
  }
};

inline void free_block(void* block) { delete static_cast<Block*>(block); }

inline c10::DataPtr charged(c10::Storage host) {
  void* data = host.mutable_data();
  return {data, new Block(std::move(host)), free_block, kMps};
}

inline c10::Storage host_storage(size_t nbytes) {
  return c10::Storage(c10::Storage::use_byte_size_t(), int64_t(nbytes), c10::GetCPUAllocator(), /*resizable=*/true);
}

// pickle and DLPack wrap the device's memory in storages of their own, which have no Block.
inline c10::Storage host_memory_of(const c10::Storage& device) {
  if (auto* block = device.data_ptr().cast_context<Block>(free_block)) return block->host;
  if (!device.data()) return host_storage(0);
  return c10::Storage(c10::Storage::use_byte_size_t(), int64_t(device.nbytes()), {device.mutable_data(), c10::kCPU});
}

struct Allocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t n) override { return charged(host_storage(n)); }
  void copy_data(void* to, const void* from, size_t n) const override { std::memcpy(to, from, n); }
  bool initialized() override {  // every torch.accelerator memory call asks this first
    TORCH_CHECK(machine().release() >= 13, "Allocator for mps is not a DeviceAllocator.");
    return machine().allocator_started;
  }
  void emptyCache(c10::MempoolId_t) override { machine().empty_cache(/*drop_graphs=*/false); }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {
    std::lock_guard held(machine().lock);
    for (Ledger& ledger : machine().ledgers) ledger.memory.reset_peaks();
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    const size_t total = machine().recommended;
    return {total - std::min(total, machine().heaps().driver()), total};
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    const HeapModel& heaps = machine().heaps();
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = heaps.live;
    stats.allocated_bytes[0].peak = heaps.peak_live;
    stats.reserved_bytes[0].current = heaps.in_heaps;
    stats.reserved_bytes[0].peak = heaps.peak_in_heaps;
    return stats;
  }
};

inline Allocator allocator;

}  // namespace mpssim
