#include "ptx/profile.h"

#include <algorithm>
#include <cstdio>
#include <set>

namespace {

constexpr u32 SECTOR_BYTES = 32;
constexpr u32 BANKS = 32;
constexpr u32 BANK_BYTES = 4;

std::set<u64> units_touched(const Warp& warp, LaneMask mask, const Address& address, u32 unit_bytes) {
  std::set<u64> units;
  for (int lane : Lanes{mask}) units.insert(address.in_lane(warp, lane) / unit_bytes);
  return units;
}

void count_sectors(Warp& warp, LaneMask mask, const Address& address, u32 size) {
  u64 distinct_bytes = units_touched(warp, mask, address, 1).size() * size;
  warp.instruction->cost += units_touched(warp, mask, address, SECTOR_BYTES).size();
  warp.instruction->least_cost += (distinct_bytes + SECTOR_BYTES - 1) / SECTOR_BYTES;
}

// As many lanes as fill the banks go together, and take a wavefront for each unit in their busiest bank.
void count_wavefronts(Warp& warp, LaneMask mask, const Address& address, u32 size) {
  u32 unit_bytes = std::max(size, BANK_BYTES), together = BANKS * BANK_BYTES / unit_bytes;
  for (u32 first = 0; first < WARP_SIZE; first += together) {
    auto units = units_touched(warp, mask & low_bits(together) << first, address, unit_bytes);
    u32 units_in_bank[BANKS] = {};
    for (u64 unit : units) units_in_bank[unit % together]++;
    warp.instruction->cost += *std::max_element(units_in_bank, units_in_bank + BANKS);
    warp.instruction->least_cost += !units.empty();
  }
}

}  // namespace

void profile_access(Warp& warp, LaneMask mask, const Address& address, u32 size) {
  if (address.space == Space::GLOBAL) count_sectors(warp, mask, address, size);
  if (address.space == Space::SHARED) count_wavefronts(warp, mask, address, size);
}

void profile_copied(Warp& warp, LaneMask mask, const Address& address) {
  warp.instruction->copied_sectors += units_touched(warp, mask, address, SECTOR_BYTES).size();
}

void profile_copied(Warp& warp, u64 address, u32 size) {
  warp.instruction->copied_sectors += (address % SECTOR_BYTES + size + SECTOR_BYTES - 1) / SECTOR_BYTES;
}

void profile_streamed(Warp& warp, u32 bytes) {
  u32 wavefronts = (bytes + BANKS * BANK_BYTES - 1) / (BANKS * BANK_BYTES);
  warp.instruction->cost += wavefronts;
  warp.instruction->least_cost += wavefronts;
}

void write_profile(const Launch& launch, const char* path) {
  const Kernel& kernel = *launch.kernel;
  FILE* file = fopen(path, "a");
  require(file, INVALID_VALUE, "cannot write to the file that CUDA_DOUBLE_PROFILE names");
  fprintf(file, "kernel %s grid %u %u %u block %u shared %u\n", kernel.name.c_str(), launch.grid[0],
          launch.grid[1], launch.grid[2], launch.block[0], launch.shared_bytes + kernel.static_shared_bytes);
  for (const Instruction& each : kernel.code) {
    if (each.runs)
      fprintf(file, "%lu %lu %lu %s\n", each.runs, each.cost, each.least_cost, each.text.c_str());
    if (u64 sectors = each.copied_sectors) fprintf(file, "0 %lu %lu copied.global\n", sectors, sectors);
  }
  fclose(file);
}
