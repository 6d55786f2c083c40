// Book-keeping model of torch's caching allocator, which packs buffers into heaps.
// It holds numbers, never memory. Policy and sizes: docs/development/simulated-device.md.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <list>
#include <map>
#include <set>

namespace mpssim {

constexpr size_t MiB = size_t{1} << 20;

inline size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

class Heap {
 public:
  const size_t size;

  explicit Heap(size_t size) : size(size) { add_hole(0, size); }

  size_t largest_hole() const { return by_length_.empty() ? 0 : by_length_.rbegin()->first; }
  size_t smallest_hole_for(size_t n) const { return by_length_.lower_bound({n, 0})->first; }
  bool unused() const { return largest_hole() == size; }

  size_t carve(size_t n, bool best_fit) {
    auto hole = best_fit ? holes_.find(by_length_.lower_bound({n, 0})->second)
                         : std::find_if(holes_.begin(), holes_.end(), [n](auto h) { return h.second >= n; });
    const auto [offset, length] = *hole;
    remove_hole(hole);
    if (length > n) add_hole(offset + n, length - n);
    return offset;
  }

  void restore(size_t offset, size_t n) {
    if (auto next = holes_.find(offset + n); next != holes_.end()) {
      n += next->second;
      remove_hole(next);
    }
    if (auto before = holes_.lower_bound(offset); before != holes_.begin()) {
      --before;
      if (before->first + before->second == offset) {
        offset = before->first;
        n += before->second;
        remove_hole(before);
      }
    }
    add_hole(offset, n);
  }

 private:
  std::map<size_t, size_t> holes_;  // offset -> length
  std::set<std::pair<size_t, size_t>> by_length_;

  void add_hole(size_t offset, size_t length) {
    holes_.emplace(offset, length);
    by_length_.emplace(length, offset);
  }
  void remove_hole(std::map<size_t, size_t>::iterator hole) {
    by_length_.erase({hole->second, hole->first});
    holes_.erase(hole);
  }
};

struct Buffer {
  Heap* heap = nullptr;
  size_t offset = 0;
  size_t size = 0;
};

class HeapModel {
 public:
  size_t live = 0, in_heaps = 0, in_graphs = 0;
  size_t peak_live = 0, peak_in_heaps = 0, peak_driver = 0;
  size_t heaps_created = 0, bytes_created = 0;
  size_t soft_limit = 0, hard_limit = 0;  // 0 turns a limit off
  size_t own_heap_from = 0;               // 2.16's mps_large_alloc_threshold_mb
  bool placement = false;                 // from 2.14: sizes in steps, and freed buffers merge

  size_t driver() const { return in_heaps + in_graphs; }

  // From 2.14 a large size rounds up to one of 32 steps in its doubling, unless that changes its kind of heap.
  size_t rounded(size_t requested) const {
    const size_t n = round_up(requested, 256);
    if (!placement || n <= MiB) return n;
    const size_t stepped = round_up(n, std::bit_floor(n) / 32);
    return shared_heap_size(stepped) == shared_heap_size(n) ? stepped : n;
  }

  // Returns a buffer with no heap when the hard limit refuses the request. That limit applies to reuse too.
  Buffer acquire(size_t requested) {
    const size_t n = rounded(requested);
    Pool& pool = pool_for(n);
    Buffer buffer = within_limit(n) ? reuse(pool, n) : Buffer{};
    if (!buffer.heap) {
      if (under_pressure()) drop_cached(large_, /*until=*/soft_limit);
      if (!within_limit(n)) empty_cache();
      if (within_limit(n)) buffer = place(pool, n);
    }
    live += buffer.size;
    peak_live = std::max(peak_live, live);
    return buffer;
  }

  void release(Buffer buffer) {
    live -= buffer.size;
    if (placement) buffer.heap->restore(buffer.offset, buffer.size);
    else pool_for(buffer.size).cached.emplace(buffer.size, buffer);
  }

  // Metal gives a graph its memory without asking the allocator, so no limit refuses it.
  void hold_for_graph(size_t n) {
    in_graphs += n;
    peak_driver = std::max(peak_driver, driver());
  }

  void empty_cache() {
    drop_cached(small_, 0);
    drop_cached(large_, 0);
  }

  void reset_peaks() { peak_live = live, peak_in_heaps = in_heaps, peak_driver = driver(); }

 private:
  struct Pool {
    std::list<Heap> heaps;
    std::multimap<size_t, Buffer> cached;
  };
  Pool small_, large_;

  Pool& pool_for(size_t n) { return n <= MiB ? small_ : large_; }
  bool under_pressure() const { return soft_limit && driver() >= soft_limit; }
  bool within_limit(size_t n) const { return !hard_limit || driver() + n <= hard_limit; }

  Heap* tightest_heap(Pool& pool, size_t n) const {
    Heap* best = nullptr;
    size_t best_hole = 0;
    for (Heap& heap : pool.heaps) {
      if (heap.largest_hole() < n) continue;
      const size_t hole = placement ? heap.smallest_hole_for(n) : heap.largest_hole();
      if (!best || hole < best_hole) best = &heap, best_hole = hole;
    }
    return best;
  }

  // The smallest cached buffer that is large enough, unless it would waste over 32 MiB.
  Buffer reuse(Pool& pool, size_t n) {
    auto fit = pool.cached.lower_bound(n);
    if (fit == pool.cached.end()) return {};
    const Buffer buffer = fit->second;
    const bool oversize = buffer.size > n + 32 * MiB;
    if (oversize && tightest_heap(pool, n)) return {};
    pool.cached.erase(fit);
    if (!oversize) return buffer;
    buffer.heap->restore(buffer.offset, buffer.size);
    return {};
  }

  // 0 for a buffer that always has a heap to itself.
  static size_t shared_heap_size(size_t n) {
    return n <= MiB ? 8 * MiB : n < 10 * MiB ? 32 * MiB : n < 512 * MiB ? 1024 * MiB : 0;
  }

  size_t heap_size_for(size_t n) const {
    const size_t shared = shared_heap_size(n);
    const bool cut_to_size = shared == 1024 * MiB && (under_pressure() || (own_heap_from && n >= own_heap_from));
    return shared && !cut_to_size ? shared : round_up(n, 2 * MiB);
  }

  Buffer place(Pool& pool, size_t n) {
    Heap* heap = tightest_heap(pool, n);
    if (!heap) {
      heap = &pool.heaps.emplace_back(heap_size_for(n));
      in_heaps += heap->size;
      peak_in_heaps = std::max(peak_in_heaps, in_heaps);
      peak_driver = std::max(peak_driver, driver());
      heaps_created += 1;
      bytes_created += heap->size;
    }
    return {heap, heap->carve(n, /*best_fit=*/placement), n};
  }

  void drop_cached(Pool& pool, size_t until) {
    drop_unused_heaps(pool);
    while (!pool.cached.empty() && driver() >= until) {
      const Buffer buffer = pool.cached.begin()->second;
      pool.cached.erase(pool.cached.begin());
      buffer.heap->restore(buffer.offset, buffer.size);
      if (buffer.heap->unused()) drop_unused_heaps(pool);
    }
  }

  void drop_unused_heaps(Pool& pool) {
    pool.heaps.remove_if([this](const Heap& heap) {
      if (heap.unused()) in_heaps -= heap.size;
      return heap.unused();
    });
  }
};

}  // namespace mpssim
