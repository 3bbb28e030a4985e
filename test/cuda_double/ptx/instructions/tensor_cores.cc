// mma.sync, ldmatrix and stmatrix, which move its fragments, and dp4a.
#include "ptx/instructions/fragments.h"

namespace {

using EightColumns [[gnu::vector_size(32)]] = float;

// Adds to eight rows of eight sums.
template <class T>
[[gnu::always_inline]] inline void add_product(Tile<T>& a, Tile<T>& b, float* sums) {
  EightColumns* rows = reinterpret_cast<EightColumns*>(sums);
#pragma GCC unroll 8
  for (int k = 0; k < Tile<T>::DEPTH; k++) {
    EightColumns b_row = {b.at(0, k), b.at(1, k), b.at(2, k), b.at(3, k),
                          b.at(4, k), b.at(5, k), b.at(6, k), b.at(7, k)};
#pragma GCC unroll 8
    for (int row = 0; row < 8; row++) rows[row] += a.at(row, k) * b_row;
  }
}

template <class T>
bool decode_product(Statement& s) {
  std::vector<Register> results = s.operand(0).registers, left = s.operand(1).registers;
  std::vector<Register> right = s.operand(2).registers, addends = s.operand(3).registers;
  if (results.size() != 4 || addends.size() != 4 || right.size() > 2 || left.size() != 2 * right.size())
    return false;

  auto multiply = [=](Warp& warp, LaneMask mask) {
    require_whole_warp(mask);
    LeftMatrix<T> a;
    a.read(warp, left);
    // By row and column: as sum_row and sum_column have it, two registers interleave into eight rows.
    alignas(EightColumns) float sums[2][2 * WARP_SIZE];
    for (int half = 0; half < 2; half++) {
      for (int lane = 0; lane < WARP_SIZE; lane++) {
        sums[half][2 * lane] = warp.read<float>(addends[2 * half], lane);
        sums[half][2 * lane + 1] = warp.read<float>(addends[2 * half + 1], lane);
      }
    }
    for (size_t step = 0; step < right.size(); step++) {
      Tile<T> b;
      b.read(warp, right[step]);
      for (int half = 0; half < 2; half++) add_product(a.tiles[2 * step + half], b, sums[half]);
    }
    for (int n = 0; n < 4; n++) {
      warp.write<float>(results[n], mask, [&](int lane) { return sums[n / 2][2 * lane + n % 2]; });
    }
  };
  return s.runs(multiply, Instruction::WHOLE_WARP);
}

s32 dot_of_bytes(u32 a, u32 b) {
  s32 total = 0;
  for (int shift = 0; shift < 32; shift += 8) total += s8(a >> shift) * s8(b >> shift);
  return total;
}

// Signed bytes into s32, which wraps. A register is 8 rows or columns by 16 bytes, a word to a lane.
bool decode_byte_product(Statement& s) {
  int shape = s.take_one_of({"m8n8k16", "m16n8k32"});
  std::vector<Register> results = s.operand(0).registers, left = s.operand(1).registers;
  std::vector<Register> right = s.operand(2).registers, addends = s.operand(3).registers;
  size_t halves = shape + 1;  // Of 8 rows, and as many steps of 16 bytes.
  if (shape < 0 || results.size() != 2 * halves || addends.size() != 2 * halves) return false;
  if (left.size() != halves * halves || right.size() != halves) return false;
  s.ignore({"sync", "aligned"});

  auto multiply = [=](Warp& warp, LaneMask mask) {
    require_whole_warp(mask);
    u32 sums[4][WARP_SIZE];
    for (size_t n = 0; n < results.size(); n++) {
      for (int lane = 0; lane < WARP_SIZE; lane++) {
        sums[n][lane] = warp.read<u32>(addends[n], lane);
        for (size_t step = 0; step < halves; step++) {
          for (int word = 0; word < 4; word++) {
            u32 a = warp.read<u32>(left[step * halves + n / 2], lane / 4 * 4 + word);
            sums[n][lane] += dot_of_bytes(a, warp.read<u32>(right[step], sum_column(n, lane) * 4 + word));
          }
        }
      }
    }
    for (size_t n = 0; n < results.size(); n++) {
      warp.write<u32>(results[n], mask, [&](int lane) { return sums[n][lane]; });
    }
  };
  return s.runs(multiply, Instruction::WHOLE_WARP);
}

bool has_types(const Statement& s, std::initializer_list<Type::Element> wanted) {
  return std::equal(s.types.begin(), s.types.end(), wanted.begin(), wanted.end(),
                    [](Type type, Type::Element element) { return type.element == element; });
}

// Eight rows of eight 16-bit elements. Untransposed, it is the same bytes as a register's Row.
struct Matrix {
  u16 elements[8][8];

  Matrix transposed() const {
    Matrix result;
    for (int row = 0; row < 8; row++) {
      for (int column = 0; column < 8; column++) result.elements[column][row] = elements[row][column];
    }
    return result;
  }
};

// Lanes 8m to 8m + 7 give the addresses of the rows of matrix m.
bool decode_matrix_transfer(Statement& s) {
  bool is_load = s.opcode == "ldmatrix", transposes = s.take("trans");
  std::vector<Register> registers = s.operand(is_load ? 0 : 1).registers;
  Address rows = s.address(is_load ? 1 : 0, s.take_space());
  s.ignore({"sync", "aligned", "m8n8", "x1", "x2", "x4"});
  if (registers.size() > 4) return false;

  auto transfer = [=](Warp& warp, LaneMask mask) {
    require_whole_warp(mask);
    constexpr u32 ROW_BYTES = 16;
    LaneMask with_address = low_bits(8 * registers.size());
    Matrix matrices[4];
    if (is_load) load(warp, with_address, rows, ROW_BYTES, ROW_BYTES, matrices);
    for (size_t m = 0; m < registers.size(); m++) {
      Row& fragment = warp.rows[registers[m].row];
      if (!is_load) matrices[m] = std::bit_cast<Matrix>(fragment);
      if (transposes) matrices[m] = matrices[m].transposed();
      if (is_load) fragment = std::bit_cast<Row>(matrices[m]);
    }
    if (!is_load) store(warp, with_address, rows, ROW_BYTES, matrices);
  };
  return s.runs(transfer, Instruction::WHOLE_WARP);
}

}  // namespace

bool decode_tensor_core(Statement& s) {
  if (s.opcode == "ldmatrix" || s.opcode == "stmatrix") return decode_matrix_transfer(s);
  if (s.opcode == "dp4a" && has_types(s, {Type::S32, Type::S32}))
    return s.computes<u32, u32, u32, u32>([](u32 a, u32 b, u32 c) { return dot_of_bytes(a, b) + c; });
  if (s.opcode == "mma" && has_types(s, {Type::S32, Type::S8, Type::S8, Type::S32}))
    return s.take("row") && s.take("col") && decode_byte_product(s);
  if (s.opcode != "mma" || s.type(0).element != Type::F32 || s.type(3).element != Type::F32) return false;
  if (!s.take("row") || !s.take("col")) return false;
  s.ignore({"sync", "aligned", "m16n8k8", "m16n8k16"});
  return with_operand_type(s.type(1), [&]<class T>() { return decode_product<T>(s); });
}
