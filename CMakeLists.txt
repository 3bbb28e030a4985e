# fxkiln is pure Python, so nothing is built here. This file has two jobs:
#   - as the top project, it provides `check-fxkiln`, which runs the lit tests through CTest;
#   - under add_subdirectory(), it provides fxkiln_add_module().
cmake_minimum_required(VERSION 3.21)
project(fxkiln LANGUAGES NONE)

# The checkout's own environment, which scripts/setup makes, comes before PATH.
find_program(FXKILN_EXECUTABLE fxkiln HINTS "${PROJECT_SOURCE_DIR}/.venv/bin" DOC "The fxkiln program")
if(NOT FXKILN_EXECUTABLE)
  message(FATAL_ERROR "fxkiln was not found: run ${PROJECT_SOURCE_DIR}/scripts/setup, or set FXKILN_EXECUTABLE")
endif()

# fxkiln_add_module(<name> SOURCE <dump | .pt2 | file.py:factory>
#                   [OUTPUT <file.vmfb>] [TARGET <target>] [WEIGHTS <file.safetensors>]
#                   [SHAPES <name=type>...] [SELECT <n>] [FLAGS <flag>...] [DEPENDS <file>...])
#
# Adds the target <name>, part of `all`, which compiles SOURCE to OUTPUT (by default <name>.vmfb in the
# current binary directory). Its property FXKILN_MODULE holds the path. Weights go to an .irpa beside it.
function(fxkiln_add_module name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "SOURCE;OUTPUT;TARGET;WEIGHTS;SELECT" "SHAPES;FLAGS;DEPENDS")
  if(DEFINED arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "fxkiln_add_module(${name}): unknown arguments: ${arg_UNPARSED_ARGUMENTS}")
  endif()
  if(NOT DEFINED arg_SOURCE)
    message(FATAL_ERROR "fxkiln_add_module(${name}): SOURCE is required")
  endif()
  if(NOT DEFINED arg_OUTPUT)
    set(arg_OUTPUT "${name}.vmfb")
  endif()
  cmake_path(ABSOLUTE_PATH arg_SOURCE BASE_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
  cmake_path(ABSOLUTE_PATH arg_OUTPUT BASE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
  cmake_path(GET arg_OUTPUT PARENT_PATH directory)
  cmake_path(REPLACE_EXTENSION arg_OUTPUT LAST_ONLY ".irpa" OUTPUT_VARIABLE weights_output)
  string(REGEX REPLACE "\\.py:[^/]+$" ".py" source_file "${arg_SOURCE}")

  set(options ${arg_FLAGS})
  if(DEFINED arg_TARGET)
    list(APPEND options "--target=${arg_TARGET}")
  endif()
  if(DEFINED arg_SELECT)
    list(APPEND options "--select=${arg_SELECT}")
  endif()
  if(DEFINED arg_WEIGHTS)
    cmake_path(ABSOLUTE_PATH arg_WEIGHTS BASE_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
    list(APPEND options "--weights=${arg_WEIGHTS}")
  endif()
  foreach(shape IN LISTS arg_SHAPES)
    list(APPEND options "--shape=${shape}")
  endforeach()

  add_custom_command(
    OUTPUT "${arg_OUTPUT}"
    COMMAND "${CMAKE_COMMAND}" -E make_directory "${directory}"
    COMMAND "${FXKILN_EXECUTABLE}" compile "${arg_SOURCE}" -o "${arg_OUTPUT}" ${options}
    DEPENDS "${source_file}" ${arg_WEIGHTS} ${arg_DEPENDS}
    COMMENT "Compiling ${name} with fxkiln"
    VERBATIM)
  add_custom_target("${name}" ALL DEPENDS "${arg_OUTPUT}")
  set_target_properties("${name}" PROPERTIES FXKILN_MODULE "${arg_OUTPUT}" ADDITIONAL_CLEAN_FILES "${weights_output}")
endfunction()

if(PROJECT_IS_TOP_LEVEL)
  cmake_path(GET FXKILN_EXECUTABLE PARENT_PATH fxkiln_programs)
  find_program(FXKILN_LIT lit HINTS "${fxkiln_programs}" NO_DEFAULT_PATH DOC "lit, from fxkiln's environment")
  if(NOT FXKILN_LIT)
    message(FATAL_ERROR "lit was not found beside ${FXKILN_EXECUTABLE}: run `scripts/setup test`")
  endif()
  enable_testing()
  add_test(
    NAME fxkiln-lit
    COMMAND "${FXKILN_LIT}" --succinct --verbose "--param=output=${PROJECT_BINARY_DIR}/lit" "${PROJECT_SOURCE_DIR}/test")
  # A generator with several configurations runs no test unless one is named.
  add_custom_target(
    check-fxkiln
    COMMAND "${CMAKE_CTEST_COMMAND}" --verbose --no-tests=error --build-config "$<IF:$<BOOL:$<CONFIG>>,$<CONFIG>,Release>"
    USES_TERMINAL VERBATIM)
endif()
