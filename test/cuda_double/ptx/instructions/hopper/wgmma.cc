// wgmma. Each of a warpgroup's four warps computes its own 16 rows.
#include "ptx/instructions/fragments.h"
#include "ptx/instructions/hopper/hopper.h"
#include "ptx/profile.h"

namespace {

constexpr u32 MOST_COLUMNS = 256;
template <class T>
constexpr u32 DEPTH = 32 / sizeof(T);
// By k, then row or column. The padding keeps the lines in different sets of the cache.
template <class T>
using Operands = float[DEPTH<T>][MOST_COLUMNS + 16];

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

  // Sets `to[k][row]` for `rows` from `first_row` on. The memory is the product's until it is awaited.
  void read(Warp& warp, u32 first_row, u32 rows, Operands<T>& to) const {
    constexpr u32 PER_PIECE = 16 / sizeof(T);
    u32 lines = is_transposed ? DEPTH<T> : rows, length = is_transposed ? rows : DEPTH<T>;
    for (u32 n = 0; n < lines; n++) {
      for (u32 first = 0; first < length; first += PER_PIECE) {
        u32 line = is_transposed ? n : first_row + n,
            byte = (is_transposed ? first_row + first : first) * sizeof(T);
        u32 address =
            start + line / 8 * stride_offset + line % 8 * span + byte / span * leading_offset + byte % span;
        Span piece{swizzled(address, span), 16};
        std::conditional_t<sizeof(T) == 2, u16, u32> bits[PER_PIECE];
        memcpy(bits, warp.block->shared.reach_async(piece), sizeof bits);
        warp.products.start_reading(ordering_of(warp), warp.number(), piece);
        float values[PER_PIECE];
        for (u32 e = 0; e < PER_PIECE; e++) values[e] = element_of<T>(bits[e], 0);
        for (u32 e = 0; e < PER_PIECE; e++) (is_transposed ? to[n][first + e] : to[first + e][n]) = values[e];
      }
    }
  }
};

// Two registers of sums interleave into eight rows of eight columns.
template <class T>
void add_block(Warp& warp, const Register* pair, bool keeps_sums, Operands<T>& a, u32 row, Operands<T>& b,
               u32 column) {
  using EightColumns [[gnu::vector_size(32), gnu::aligned(4)]] = float;
  float sums[2 * WARP_SIZE] = {};
  for (int lane = 0; lane < WARP_SIZE && keeps_sums; lane++) {
    sums[2 * lane] = warp.read<float>(pair[0], lane);
    sums[2 * lane + 1] = warp.read<float>(pair[1], lane);
  }
  EightColumns rows[8];
  memcpy(rows, sums, sizeof sums);
  for (u32 k = 0; k < DEPTH<T>; k++) {
    EightColumns right = *reinterpret_cast<EightColumns*>(&b[k][column]);
#pragma GCC unroll 8
    for (u32 n = 0; n < 8; n++) rows[n] += a[k][row + n] * right;
  }
  memcpy(sums, rows, sizeof sums);
  for (int n = 0; n < 2; n++)
    warp.write<float>(pair[n], ALL_LANES, [&](int lane) { return sums[2 * lane + n]; });
}

// The operands: sums, A, B, whether to add, the signs of A and B, and for halves which to transpose.
template <class T>
bool decode_product(Statement& s) {
  s.instruction.rows.clear();
  std::vector<Register> sums = s.operand(0).registers, left = s.operand(1).registers;
  u32 columns = 2 * sums.size();
  if (columns > MOST_COLUMNS || left.size() > 4 ||
      !s.take("m64n" + std::to_string(columns) + "k" + std::to_string(DEPTH<T>)))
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
    Operands<T> a, b;
    u32 group = warp.products.open_group(), quarter = warp.number() % 4;
    warp.products.start();
    if (is_left_in_registers) {
      LeftMatrix<T> held;
      held.read(warp, left);
      for (u32 n = 0; n < 16 * DEPTH<T>; n++) a[n / 16][n % 16] = held.at(n % 16, n / 16);
      for (Register each : left) warp.product_groups[each.row] = group;
    } else {
      described(left[0], transposes_left).read(warp, 16 * quarter, 16, a);
    }
    described(right, transposes_right).read(warp, 0, columns, b);
    // The four warps share one reading of B.
    if (warp.block->is_profiled)
      profile_streamed(warp, 32 * (16 * !is_left_in_registers + columns * !quarter));
    float sign = warp.read<s32>(left_sign, 0) * warp.read<s32>(right_sign, 0);
    for (u32 n = 0; n < 16 * DEPTH<T>; n++) a[n / 16][n % 16] *= sign;
    bool keeps_sums = warp.read<u32>(adds, 0) & 1;
    for (size_t n = 0; n < sums.size(); n += 2)
      add_block<T>(warp, &sums[n], keeps_sums, a, sum_row(n, 0), b, sum_column(n, 0));
    for (Register each : sums) warp.product_groups[each.row] = group;
  };
  return s.runs(multiply, Instruction::WHOLE_WARP);
}

}  // namespace

bool decode_wgmma(Statement& s) {
  if (s.opcode != "wgmma") return false;
  begin_hopper_statement(s);
  if (s.take("fence")) return s.does_nothing(Instruction::WHOLE_WARP);
  if (int control = s.take_one_of({"commit_group", "wait_group"}); control >= 0) {
    auto groups_of = [](Warp& warp, int) -> AsyncGroups& { return warp.products; };
    return decode_group_control(s, control == 0, Instruction::WHOLE_WARP, groups_of);
  }
  if (!s.take("mma_async") || s.type(0).element != Type::F32) return false;
  return with_operand_type(s.type(1), [&]<class T>() { return decode_product<T>(s); });
}
