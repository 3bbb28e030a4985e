// wgmma. Each of a warpgroup's four warps computes its own 16 rows.
#include "ptx/instructions/fragments.h"
#include "ptx/instructions/hopper/hopper.h"

namespace {

// A matrix that a descriptor names. See "Shared Memory Layout", under wgmma in the PTX manual.
template <class T>
struct SharedMatrix {
  u32 start, leading_offset, stride_offset, span;
  bool is_transposed;

  SharedMatrix(u64 descriptor, bool is_transposed) : is_transposed(is_transposed) {
    constexpr u32 SPANS[] = {16, 128, 64, 32};  // By swizzling mode.
    auto field = [&](int position) { return u32(descriptor >> position & 0x3fff) * 16; };
    start = field(0);
    leading_offset = field(16);
    stride_offset = field(32);
    span = SPANS[descriptor >> 62];
    if (is_transposed && span == 16) std::swap(leading_offset, stride_offset);
  }

  float read(Warp& warp, u32 row, u32 k) const {
    u32 byte = (is_transposed ? row : k) * sizeof(T), line = is_transposed ? k : row;
    u32 address =
        start + line / 8 * stride_offset + line % 8 * span + byte / span * leading_offset + byte % span;
    u32 word = 0;
    memcpy(&word, reach(warp, 0, Space::SHARED, swizzled(address, span), sizeof(T), Access::READ), sizeof(T));
    return element_of<T>(word, 0);
  }
};

// The operands: sums, A, B, whether to add, the signs of A and B, and for halves which to transpose.
template <class T>
bool decode_product(Statement& s) {
  constexpr u32 DEPTH = 32 / sizeof(T), MOST_COLUMNS = 256;
  std::vector<Register> sums = s.operand(0).registers, left = s.operand(1).registers;
  u32 columns = 2 * sums.size();
  if (columns > MOST_COLUMNS || left.size() > 4 ||
      !s.take("m64n" + std::to_string(columns) + "k" + std::to_string(DEPTH)))
    return false;
  bool is_left_in_registers = left.size() > 1;
  Register right = s.single(2, 8), adds = s.single(3), left_sign = s.single(4), right_sign = s.single(5);
  std::optional<Register> transposes_left, transposes_right;
  if (is_half<T>) transposes_right = s.single(is_left_in_registers ? 6 : 7);
  if (is_half<T> && !is_left_in_registers) transposes_left = s.single(6);

  auto multiply = [=](Warp& warp, LaneMask mask) {
    require_whole_warp(mask);
    auto described = [&](Register descriptor, std::optional<Register> transposes) {
      return SharedMatrix<T>(warp.read<u64>(descriptor, 0), transposes && warp.read<u32>(*transposes, 0));
    };
    LeftMatrix<T> a;
    if (is_left_in_registers) {
      a.read(warp, left);
    } else {
      auto matrix = described(left[0], transposes_left);
      u32 first_row = warp.first_thread / WARP_SIZE % 4 * 16;
      for (u32 row = 0; row < 16; row++) {
        for (u32 k = 0; k < DEPTH; k++) a.at(row, k) = matrix.read(warp, first_row + row, k);
      }
    }
    float b[MOST_COLUMNS][DEPTH], sign = warp.read<s32>(left_sign, 0) * warp.read<s32>(right_sign, 0);
    auto matrix = described(right, transposes_right);
    for (u32 column = 0; column < columns; column++) {
      for (u32 k = 0; k < DEPTH; k++) b[column][k] = sign * matrix.read(warp, column, k);
    }
    bool keeps_sums = warp.read<u32>(adds, 0) & 1;
    for (size_t n = 0; n < sums.size(); n++) {
      warp.write<float>(sums[n], mask, [&](int lane) {
        float sum = keeps_sums ? warp.read<float>(sums[n], lane) : 0;
        for (u32 k = 0; k < DEPTH; k++) sum += a.at(sum_row(n, lane), k) * b[sum_column(n, lane)][k];
        return sum;
      });
    }
  };
  return s.runs(multiply, Instruction::WHOLE_WARP);
}

}  // namespace

bool decode_wgmma(Statement& s) {
  if (s.opcode != "wgmma") return false;
  begin_hopper_statement(s);
  if (s.take_one_of({"fence", "commit_group", "wait_group"}) >= 0)
    return s.does_nothing(Instruction::WHOLE_WARP);
  if (!s.take("mma_async") || s.type(0).element != Type::F32) return false;
  return with_operand_type(s.type(1), [&]<class T>() { return decode_product<T>(s); });
}
