#include "ptx/kernel_parser.h"

#include <algorithm>

#include "ptx/statement.h"

namespace {

using std::string;

class KernelParser {
 public:
  KernelParser(Kernel& kernel, const ModuleNames& module) : kernel(kernel), module(module) {}

  void parse(const string& text, size_t& at) {
    kernel.name = split(take_until(text, at, '('), SPACES).back();
    parse_parameters(take_until(text, at, ')'));
    parse_directives(take_until(text, at, '{'));
    parse_body(text, at);
    parse_statement("ret");
    resolve_branches();
    decode_statements();
  }

 private:
  // A pair of braces.
  struct Scope {
    int parent = -1;
    std::map<string, Register> registers;
    std::map<string, bool> is_family_wide;  // ".reg .b64 %rd<9>" declares the family %rd.
    std::map<string, u32> labels;
  };

  struct Branch {
    size_t statement;
    int scope;
    std::vector<string> labels;
  };

  void parse_parameters(const string& list) {
    for (const string& declaration : split(list, ",")) {
      if (declaration.find(".param") == string::npos) continue;
      Variable variable = parse_variable(declaration);
      u32 offset = variable.append_to(kernel.parameter_bytes);
      addresses[variable.name] = offset;
      kernel.parameters.push_back({offset, variable.bytes});
    }
  }

  void parse_directives(const string& lines) {
    for (const string& line : split(lines, "\n")) {
      auto words = split(line, " \t,");
      if (words.empty() || (words[0] != ".maxntid" && words[0] != ".reqntid")) continue;
      kernel.most_threads = 1;
      for (size_t n = 1; n < words.size(); n++) kernel.most_threads *= parse_number(words[n]);
    }
  }

  void parse_body(const string& text, size_t& at) {
    while (scope >= 0) {
      at = text.find_first_not_of(SPACES, at);
      require(at != string::npos, INVALID_PTX, "a kernel has no end");
      size_t word_end = std::min(text.find_first_of(" \t\n:;.", at), text.size());
      if (text[at] == '{') {
        scopes.push_back({scope});
        scope = scopes.size() - 1;
        at++;
      } else if (text[at] == '}') {
        scope = scopes[scope].parent;
        at++;
      } else if (text[word_end] == ':') {
        last_label = take_until(text, at, ':');
        scopes[scope].labels[last_label] = statements.size();
      } else if (text.compare(at, 4, ".loc") == 0 && isspace(text[at + 4])) {
        take_until(text, at, '\n');
      } else {
        parse_statement(take_until(text, at, ';'));
      }
    }
  }

  void parse_statement(const string& text) {
    if (text.empty() || text.starts_with(".pragma")) return;
    if (text.starts_with(".reg")) return declare_registers(text);
    if (text.starts_with(".shared")) return place_shared(parse_variable(text));
    if (text.starts_with(".branchtargets")) {
      auto words = split(text, " \t\n,");
      jump_tables[last_label].assign(words.begin() + 1, words.end());
      return;
    }
    if (text.starts_with(".local")) {
      Variable variable = parse_variable(text);
      addresses[variable.name] = variable.append_to(kernel.local_bytes);
      return;
    }
    Statement& statement = statements.emplace_back(kernel);
    auto words = split(text, SPACES);
    for (const string& word : words) statement.instruction.text += word + " ";
    naming_the_instruction(statement, [&] { parse_instruction(statement, words); });
  }

  void parse_instruction(Statement& statement, const std::vector<string>& words) {
    auto word = words.begin();
    if (word->starts_with('@') && words.size() > 1) {
      bool is_negated = word->starts_with("@!");
      statement.instruction.is_guard_negated = is_negated;
      statement.instruction.guard_row = register_for(word++->substr(1 + is_negated)).row;
    }
    for (const string& part : split(*word++, ".")) {
      if (statement.opcode.empty()) {
        statement.opcode = part;
      } else if (auto type = type_named(part)) {
        statement.types.push_back(*type);
      } else {
        statement.modifiers.push_back(part);
      }
    }
    string operands;
    while (word != words.end()) operands += *word++;
    if (statement.opcode == "bra") return branches.push_back({statements.size() - 1, scope, {operands}});
    if (size_t comma = operands.find(','); statement.opcode == "brx" && comma != string::npos) {
      branches.push_back({statements.size() - 1, scope, jump_tables[operands.substr(comma + 1)]});
      operands.resize(comma);
    }
    for (size_t start = 0; start < operands.size();) {
      char opening = operands[start];
      size_t closing = opening == '['   ? operands.find(']', start)
                       : opening == '{' ? operands.find('}', start)
                                        : start;
      size_t end = std::min(operands.find(',', closing), operands.size());
      statement.operands.push_back(parse_operand(operands.substr(start, end - start)));
      start = end + 1;
    }
  }

  Operand parse_operand(const string& text) {
    Operand operand{.is_negated = text.starts_with('!')};
    auto names = split(text, "[]{},|!");
    require(!names.empty(), INVALID_PTX, "an operand is empty");
    if (size_t plus = names[0].find('+'); text.starts_with('[') && plus != string::npos) {
      operand.offset = parse_number(names[0].substr(plus + 1));
      names[0].resize(plus);
    }
    for (const string& name : names) {
      operand.registers.push_back(register_for(name));
      mentions[operand.registers.back().row]++;
    }
    return operand;
  }

  void declare_registers(const string& declaration) {
    bool is_wide = false;
    for (const string& word : split(declaration.substr(4), " \t\n,")) {
      if (word.starts_with('.')) {
        auto type = type_named(word.substr(1));
        if (!type) fail(INVALID_PTX, "not implemented: " + declaration);
        is_wide = type->bytes() == 8;
      } else if (word.ends_with('>')) {
        scopes[scope].is_family_wide[word.substr(0, word.find('<'))] = is_wide;
      } else {
        scopes[scope].registers[word] = new_register(is_wide);
      }
    }
  }

  void place_shared(const Variable& variable) {
    addresses[variable.name] = SHARED_START + variable.append_to(kernel.static_shared_bytes);
  }

  Register new_register(bool is_wide) {
    return {std::exchange(kernel.rows, kernel.rows + 1 + is_wide), is_wide};
  }

  Register constant(u64 value) {
    if (!kernel.constants.count(value)) kernel.constants[value] = new_register(true);
    return kernel.constants[value];
  }

  Register register_for(const string& name) {
    if (name == "_") return {SINK};
    if (isdigit(name[0]) || name[0] == '-') return constant(parse_number(name));
    if (auto found = declared_register(name)) return *found;
    if (auto found = special_register(name)) return *found;
    return address_of(name);
  }

  std::optional<Register> declared_register(const string& name) {
    string family = name.substr(0, name.find_last_not_of("0123456789") + 1);
    for (int outer = scope; outer >= 0; outer = scopes[outer].parent) {
      auto& [parent, registers, is_family_wide, labels] = scopes[outer];
      if (auto found = registers.find(name); found != registers.end()) return found->second;
      if (is_family_wide.count(family)) return registers[name] = new_register(is_family_wide[family]);
    }
    return std::nullopt;
  }

  static std::optional<Register> special_register(const string& name) {
    if (name == "%laneid") return Register{LANEID, false};
    if (name == "%warpid") return Register{WARPID, false};
    for (auto [prefix, x_row] :
         {std::pair{"%tid.", TID}, {"%ntid.", NTID}, {"%ctaid.", CTAID}, {"%nctaid.", NCTAID}}) {
      if (name.starts_with(prefix)) return Register{x_row + name.back() - 'x', false};
    }
    return std::nullopt;
  }

  // A module's shared variable takes room only in the kernels that name it.
  Register address_of(const string& name) {
    if (!addresses.count(name) && module.shared_variables.count(name)) {
      if (module.shared_variables.at(name).has_no_size) return {DYNAMIC_SHARED};
      place_shared(module.shared_variables.at(name));
    }
    if (addresses.count(name)) return constant(addresses[name]);
    if (module.global_addresses.count(name)) return constant(module.global_addresses.at(name));
    fail(INVALID_PTX, "unknown name " + name);
  }

  u32 position_of(const string& label, int from_scope) const {
    for (int outer = from_scope; outer >= 0; outer = scopes[outer].parent) {
      if (scopes[outer].labels.count(label)) return scopes[outer].labels.at(label);
    }
    fail(INVALID_PTX, "no label " + label);
  }

  void resolve_branches() {
    for (const Branch& branch : branches) {
      auto& targets = statements[branch.statement].instruction.branch_targets;
      for (const string& label : branch.labels) targets.push_back(position_of(label, branch.scope));
    }
  }

  void decode_statements() {
    for (Statement& statement : statements) {
      for (Operand& operand : statement.operands) {
        for (u32 n = 0; n < operand.registers.size(); n++) {
          u32 row = operand.registers[n].row;
          if (row != SINK && mentions[row] > 1) operand.used = n + 1;
        }
      }
      naming_the_instruction(statement, [&] { kernel.code.push_back(decode(statement)); });
    }
  }

  static void naming_the_instruction(const Statement& statement, auto action) {
    try {
      action();
    } catch (Fault& fault) {
      fault.what += ": " + statement.instruction.text;
      throw;
    }
  }

  Kernel& kernel;
  const ModuleNames& module;
  std::vector<Scope> scopes{1};
  int scope = 0;
  std::map<string, u64> addresses;  // Of parameters, and of local and shared variables.
  std::map<u32, u32> mentions;      // By row.
  std::vector<Statement> statements;
  std::vector<Branch> branches;
  std::map<string, std::vector<string>> jump_tables;  // By their own labels.
  string last_label;
};

}  // namespace

std::shared_ptr<Kernel> parse_kernel(const string& text, size_t& at, const ModuleNames& module) {
  auto kernel = std::make_shared<Kernel>();
  KernelParser(*kernel, module).parse(text, at);
  return kernel;
}
