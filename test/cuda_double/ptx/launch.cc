// Checks a launch, sets up its warps, and runs its blocks one at a time.
#include <algorithm>
#include <array>
#include <chrono>
#include <utility>

#include "ptx/interpreter.h"
#include "ptx/profile.h"
#include "ptx/warp.h"

namespace {

u64 volume(const u32 (&sizes)[3]) { return u64(sizes[0]) * sizes[1] * sizes[2]; }

std::array<u32, 3> coordinates(u64 number, const u32 (&sizes)[3]) {
  return {u32(number % sizes[0]), u32(number / sizes[0] % sizes[1]), u32(number / sizes[0] / sizes[1])};
}

u32 round_up_to_16(u32 bytes) { return (bytes + 15) / 16 * 16; }

u32 dynamic_shared_start(const Kernel& kernel) {
  return SHARED_START + round_up_to_16(kernel.static_shared_bytes);
}

void fill_row(Warp& warp, u32 row, u32 value) { std::fill_n(warp.rows[row].lanes, WARP_SIZE, value); }

void fill_wide(Warp& warp, u32 row, u64 value) {
  fill_row(warp, row, value);
  fill_row(warp, row + 1, value >> 32);
}

// In a kernel that declares bounds, every 64-bit parameter is a pointer.
void tag_pointers(const Kernel& kernel, std::vector<u8>& parameters) {
  for (u32 n = 0; n < kernel.parameters.size(); n++) {
    if (kernel.parameters[n].bytes != 8) continue;
    u64& pointer = *reinterpret_cast<u64*>(&parameters[kernel.parameters[n].offset]);
    pointer = GlobalMemory::tagged(pointer, n);
  }
}

// Registers and local memory start as NaNs.
void add_warp(Block& block, const Launch& launch, u32 first_thread) {
  const Kernel& kernel = block.kernel;
  Warp& warp = block.warps.emplace_back();
  warp.block = &block;
  warp.first_thread = first_thread;
  warp.local_memory.assign(WARP_SIZE * round_up_to_16(kernel.local_bytes), 0xff);
  Row unwritten;
  std::fill_n(unwritten.lanes, WARP_SIZE, ~0u);
  warp.rows.assign(kernel.rows, unwritten);
  warp.product_groups.assign(kernel.rows, 0);

  for (auto [value, holder] : kernel.constants) fill_wide(warp, holder.row, value);
  fill_wide(warp, DYNAMIC_SHARED, dynamic_shared_start(kernel));
  fill_row(warp, WARPID, first_thread / WARP_SIZE);
  for (int axis = 0; axis < 3; axis++) {
    fill_row(warp, NTID + axis, launch.block[axis]);
    fill_row(warp, NCTAID + axis, launch.grid[axis]);
  }
  for (int lane = 0; lane < WARP_SIZE; lane++) {
    warp.rows[LANEID].lanes[lane] = lane;
    auto thread = coordinates(first_thread + lane, launch.block);
    for (int axis = 0; axis < 3; axis++) warp.rows[TID + axis].lanes[lane] = thread[axis];
  }
}

void start_block(Block& block, const Launch& launch, u64 number) {
  block.global.start_block();
  block.shared.start_block();
  std::fill_n(block.barriers, Block::BARRIERS, Block::Barrier{});
  auto position = coordinates(number, launch.grid);
  for (Warp& warp : block.warps) {
    warp.alive = low_bits(volume(launch.block) - warp.first_thread);
    warp.parked = 0;
    warp.awaited_barrier = Warp::NO_BARRIER;
    std::fill_n(warp.next, WARP_SIZE, 0);
    for (int axis = 0; axis < 3; axis++) fill_row(warp, CTAID + axis, position[axis]);
  }
}

// Copies that nobody awaited still happen.
void finish_block(Block& block) {
  if (block.shared.ordering) block.shared.ordering->finish_block();
  block.shared.pass_barrier();
  for (Warp& warp : block.warps) {
    for (int lane = 0; lane < WARP_SIZE; lane++) {
      if (warp.pending_copies[lane].empty()) continue;
      warp.committed_groups[lane]++;
      land_copies(warp, lane, 0);
    }
  }
  for (auto& [mbarrier, land] : std::exchange(block.bulk_copies, {})) land();
}

}  // namespace

void allow_shared_memory(Kernel& kernel, u32 bytes, u32 device_limit) {
  bool fits =
      kernel.static_shared_bytes <= MOST_STATIC_SHARED && kernel.static_shared_bytes + bytes <= device_limit;
  require(fits, INVALID_VALUE, "too much shared memory");
  kernel.most_dynamic_shared = bytes;
}

void prepare(Launch& launch, void** arguments) {
  const Kernel& kernel = *launch.kernel;
  auto [x, y, z] = launch.grid;
  require(x && y && z, INVALID_VALUE, "an empty grid");
  require(x <= INT32_MAX && y <= 65535 && z <= 65535, INVALID_VALUE, "too large a grid");
  require(volume(launch.block), INVALID_VALUE, "an empty block");
  require(volume(launch.block) <= kernel.most_threads, INVALID_VALUE, "too many threads");
  require(launch.shared_bytes <= kernel.most_dynamic_shared, INVALID_VALUE, "too much shared memory");
  launch.parameters.resize(kernel.parameter_bytes);
  for (auto [offset, bytes] : kernel.parameters) memcpy(&launch.parameters[offset], *arguments++, bytes);
}

void execute(const Launch& launch) {
  auto started = std::chrono::steady_clock::now();
  Kernel& kernel = *launch.kernel;
  const char* profile_path = getenv("CUDA_DOUBLE_PROFILE");
  u64 blocks = std::min(volume(launch.grid), settings.blocks);
  Block block{
      .kernel = kernel,
      .global = GlobalMemory(launch.device, settings.races && blocks > 1 && !kernel.syncs_blocks),
      .shared =
          SharedMemory(dynamic_shared_start(kernel) + launch.shared_bytes, volume(launch.block), kernel),
      .parameters = launch.parameters,
      .is_profiled = profile_path != nullptr,
  };
  if (kernel.declares_bounds) tag_pointers(kernel, block.parameters);
  for (u32 first = 0; first < volume(launch.block); first += WARP_SIZE) add_warp(block, launch, first);
  for (Instruction& each : kernel.code) each.runs = each.cost = each.least_cost = each.copied_sectors = 0;

  // Backwards, so that nothing can rely on the order of blocks.
  for (u64 number = blocks; number--;) {
    try {
      start_block(block, launch, number);
      run_block(block);
      finish_block(block);
    } catch (Fault& fault) {
      fault.what = kernel.name + ", block " + std::to_string(number) + ": " + fault.what;
      throw;
    }
  }

  u64 runs = 0;
  for (const Instruction& each : kernel.code) runs += each.runs;
  count("warp_instructions", runs);
  count("kernel_ns", std::chrono::nanoseconds(std::chrono::steady_clock::now() - started).count());
  if (profile_path) write_profile(launch, profile_path);
}
