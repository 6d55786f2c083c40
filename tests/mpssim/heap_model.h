// Book-keeping model of a caching allocator that packs buffers into heaps and reuses a
// freed buffer only whole. It holds numbers, never memory. Policy and sizes: docs/simulated-device.md.
#pragma once

#include <algorithm>
#include <cstddef>
#include <list>
#include <map>

namespace mpssim {

constexpr size_t MiB = size_t{1} << 20;

inline size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

struct Heap {
  size_t size;
  std::map<size_t, size_t> holes;  // offset -> length

  size_t largest_hole() const {
    size_t best = 0;
    for (auto [_, length] : holes) best = std::max(best, length);
    return best;
  }
  bool unused() const { return largest_hole() == size; }

  size_t carve(size_t n) {
    auto hole = std::find_if(holes.begin(), holes.end(), [n](auto h) { return h.second >= n; });
    auto [offset, length] = *hole;
    holes.erase(hole);
    if (length > n) holes[offset + n] = length - n;
    return offset;
  }

  void restore(size_t offset, size_t n) {
    if (auto next = holes.find(offset + n); next != holes.end()) {
      n += next->second;
      holes.erase(next);
    }
    auto after = holes.lower_bound(offset);
    if (after != holes.begin()) {
      auto before = std::prev(after);
      if (before->first + before->second == offset) {
        before->second += n;
        return;
      }
    }
    holes[offset] = n;
  }
};

struct Buffer {
  Heap* heap = nullptr;
  size_t offset = 0;
  size_t size = 0;
};

class HeapModel {
 public:
  size_t live = 0, reserved = 0;  // bytes in tensors; bytes in heaps
  size_t peak_live = 0, peak_reserved = 0;
  size_t heaps_created = 0, bytes_created = 0;
  size_t soft_limit = 0, hard_limit = 0;  // 0 turns a limit off
  bool coalesce = false;                  // freed buffers merge back into their heap at once

  // Returns a buffer with no heap when the hard limit refuses the request.
  Buffer acquire(size_t requested) {
    const size_t n = round_up(requested, 256);
    Pool& pool = pool_for(n);
    Buffer buffer = reuse(pool, n);
    if (!buffer.heap) {
      if (under_pressure()) drop_cached(large_, /*until=*/soft_limit);
      buffer = place(pool, n);
    }
    if (!buffer.heap) {
      empty_cache();
      buffer = place(pool, n);
    }
    live += buffer.size;
    peak_live = std::max(peak_live, live);
    return buffer;
  }

  void release(Buffer buffer) {
    live -= buffer.size;
    if (coalesce) buffer.heap->restore(buffer.offset, buffer.size);
    else pool_for(buffer.size).cached.emplace(buffer.size, buffer);
  }

  void empty_cache() {
    drop_cached(small_, 0);
    drop_cached(large_, 0);
  }

 private:
  struct Pool {
    std::list<Heap> heaps;
    std::multimap<size_t, Buffer> cached;
  };
  Pool small_, large_;

  Pool& pool_for(size_t n) { return n <= MiB ? small_ : large_; }
  bool under_pressure() const { return soft_limit && reserved >= soft_limit; }

  static Heap* tightest_heap(Pool& pool, size_t n) {
    Heap* best = nullptr;
    size_t best_hole = 0;
    for (Heap& heap : pool.heaps) {
      const size_t hole = heap.largest_hole();
      if (hole >= n && (!best || hole < best_hole)) best = &heap, best_hole = hole;
    }
    return best;
  }

  // The smallest cached buffer that is large enough, unless it would waste over 32 MiB.
  static Buffer reuse(Pool& pool, size_t n) {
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

  size_t heap_size_for(size_t n) const {
    if (n <= MiB) return 8 * MiB;
    if (n < 10 * MiB) return 32 * MiB;
    if (n < 512 * MiB && !under_pressure()) return 1024 * MiB;
    return round_up(n, 2 * MiB);
  }

  Buffer place(Pool& pool, size_t n) {
    Heap* heap = tightest_heap(pool, n);
    // The older allocator applies the limit even to a buffer that fits in a heap it already has.
    if (hard_limit && reserved + n > hard_limit && !(heap && coalesce)) return {};
    if (!heap) {
      const size_t size = heap_size_for(n);
      heap = &pool.heaps.emplace_back(Heap{size, {{0, size}}});
      reserved += size;
      peak_reserved = std::max(peak_reserved, reserved);
      heaps_created += 1;
      bytes_created += size;
    }
    return {heap, heap->carve(n), n};
  }

  void drop_cached(Pool& pool, size_t until) {
    drop_unused_heaps(pool);
    while (!pool.cached.empty() && reserved >= until) {
      const Buffer buffer = pool.cached.begin()->second;
      pool.cached.erase(pool.cached.begin());
      buffer.heap->restore(buffer.offset, buffer.size);
      if (buffer.heap->unused()) drop_unused_heaps(pool);
    }
  }

  void drop_unused_heaps(Pool& pool) {
    pool.heaps.remove_if([this](const Heap& heap) {
      if (heap.unused()) reserved -= heap.size;
      return heap.unused();
    });
  }
};

}  // namespace mpssim
