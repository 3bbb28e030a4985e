// One parsed instruction, on its way to becoming code. Each family in instructions/ decodes some.
#pragma once

#include <initializer_list>
#include <utility>

#include "ptx/memory.h"
#include "ptx/types.h"

struct Operand {
  // Several for {a, b}, for a|b, and for [map, {x, y}].
  std::vector<Register> registers;
  u64 offset = 0;  // Of an address.
  bool is_negated = false;
  // How many of the registers, from the first, are named anywhere else in the kernel.
  u32 used = 0;
};

// "ld.global.v2.f32 {%r1, %r2}, [%rd1]" has the opcode ld, two modifiers, one type and two operands.
struct Statement {
  Kernel& kernel;
  Instruction instruction;
  std::string opcode;
  std::vector<std::string> modifiers;
  std::vector<Type> types;
  std::vector<Operand> operands;

  // A decoder takes each modifier that it understands. One that is left over refuses the module.
  bool take(const std::string& modifier);
  // The position in the list of the one that was there, or -1.
  int take_one_of(std::initializer_list<const char*> choices);
  void ignore(std::initializer_list<const char*> harmless);
  Space take_space();

  Type type(size_t n = 0) const;
  const Operand& operand(size_t n) const;
  // Of an operand that is one register, which must be able to hold `bytes`.
  Register single(size_t n, u32 bytes = 4) const;
  Address address(size_t n, Space space) const;

  // Each of these gives the instruction its behaviour, and returns true.

  bool runs(std::function<void(Warp&, LaneMask)> behaviour, Instruction::Flow flow = Instruction::PLAIN);
  bool does_nothing(Instruction::Flow flow = Instruction::PLAIN);

  // In each lane, operand 0 becomes `function(operand 1, operand 2, ...)`, with the types given.
  template <class Result, class... Sources>
  bool computes(auto function) {
    return computes_from<Result, Sources...>(function, std::index_sequence_for<Sources...>{});
  }

  // The same where all operands have the statement's type, whose elements are T. It may be a pair.
  template <class T, size_t sources>
  bool computes_elements(auto function) {
    return computes_elements_from<T>(function, std::make_index_sequence<sources>{});
  }

 private:
  template <class Result, class... Sources, size_t... n>
  bool computes_from(auto function, std::index_sequence<n...>) {
    require(operands.size() == 1 + sizeof...(Sources), INVALID_PTX, "not implemented with these operands");
    Register to = single(0, sizeof(Result)), from[] = {single(1 + n, sizeof(Sources))...};
    return runs([=](Warp& warp, LaneMask mask) {
      warp.write<Result>(to, mask, [&](int lane) { return function(warp.read<Sources>(from[n], lane)...); });
    });
  }

  template <class T, size_t>
  using Repeated = T;

  template <class T, size_t... n>
  bool computes_elements_from(auto function, std::index_sequence<n...>) {
    if constexpr (sizeof(T) == 2 || std::is_same_v<T, float>) {
      using Pair = std::conditional_t<sizeof(T) == 2, u32, u64>;
      auto on_both = [function](Repeated<Pair, n>... pairs) {
        constexpr u32 WIDTH = 8 * sizeof(T);
        Pair low = to_bits<T>(function(from_bits<T>(pairs)...)) & low_bits(WIDTH);
        Pair high = to_bits<T>(function(from_bits<T>(pairs >> WIDTH)...));
        return high << WIDTH | low;
      };
      if (type().is_pair) return computes<Pair, Repeated<Pair, n>...>(on_both);
    }
    return computes<T, Repeated<T, n>...>(function);
  }
};

// Refuses a statement that no family knows.
Instruction decode(Statement& statement);

// Each returns whether the statement is one of its own.
bool decode_async_copy(Statement&);
bool decode_atomic(Statement&);
bool decode_bitwise(Statement&);
bool decode_bulk_copy(Statement&);
bool decode_comparison(Statement&);
bool decode_control(Statement&);
bool decode_conversion(Statement&);
bool decode_float_arithmetic(Statement&);
bool decode_integer_arithmetic(Statement&);
bool decode_load_or_store(Statement&);
bool decode_mbarrier(Statement&);
bool decode_move(Statement&);
bool decode_tensor_core(Statement&);
bool decode_wgmma(Statement&);
