#include "ptx/statement.h"

bool Statement::take(const std::string& modifier) { return std::erase(modifiers, modifier); }

int Statement::take_one_of(std::initializer_list<const char*> choices) {
  for (size_t n = 0; n < choices.size(); n++) {
    if (take(choices.begin()[n])) return n;
  }
  return -1;
}

void Statement::ignore(std::initializer_list<const char*> harmless) {
  for (const char* modifier : harmless) take(modifier);
}

Space Statement::take_space() {
  if (take_one_of({"global", "const"}) >= 0) return Space::GLOBAL;
  if (take_one_of({"shared", "shared::cta", "shared::cluster"}) >= 0) return Space::SHARED;
  if (take_one_of({"param", "param::entry"}) >= 0) return Space::PARAM;
  return take("local") ? Space::LOCAL : Space::GENERIC;
}

Type Statement::type(size_t n) const {
  require(n < types.size(), INVALID_PTX, "a type is missing or not implemented");
  return types[n];
}

const Operand& Statement::operand(size_t n) const {
  require(n < operands.size(), INVALID_PTX, "an operand is missing");
  return operands[n];
}

Register Statement::single(size_t n, u32 bytes) const {
  const auto& registers = operand(n).registers;
  require(registers.size() == 1, INVALID_PTX, "not implemented with these operands");
  require(bytes <= 4 || registers[0].is_wide, INVALID_PTX, "a register is too narrow");
  return registers[0];
}

Address Statement::address(size_t n, Space space) const {
  return {space, operand(n).registers[0], operand(n).offset};
}

bool Statement::runs(std::function<void(Warp&, LaneMask)> behaviour, Instruction::Flow flow) {
  instruction.run = std::move(behaviour);
  instruction.flow = flow;
  return true;
}

bool Statement::does_nothing(Instruction::Flow flow) {
  return runs([](Warp&, LaneMask) {}, flow);
}

Instruction decode(Statement& statement) {
  constexpr bool (*FAMILIES[])(Statement&) = {
      decode_control,
      decode_load_or_store,
      decode_atomic,
      decode_bulk_copy,
      decode_async_copy,
      decode_mbarrier,
      decode_tensor_core,
      decode_wgmma,
      decode_move,
      decode_conversion,
      decode_comparison,
      decode_bitwise,
      decode_float_arithmetic,
      decode_integer_arithmetic,
  };
  Instruction& instruction = statement.instruction;
  for (const Operand& operand : statement.operands) {
    for (Register named : operand.registers) instruction.rows.push_back(named.row);
  }
  instruction.is_plain_move = statement.opcode == "mov" && instruction.rows.size() == 2;
  for (auto family : FAMILIES) {
    if (!family(statement)) continue;
    if (statement.modifiers.empty()) return std::move(statement.instruction);
    fail(INVALID_PTX, "not implemented with ." + statement.modifiers[0]);
  }
  fail(INVALID_PTX, "not implemented");
}
