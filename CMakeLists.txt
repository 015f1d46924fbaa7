# Provides LLVM-style targets for a project that is all Python: `check-smalti` runs lit, and `install` runs pip.
cmake_minimum_required(VERSION 3.20)
project(smalti LANGUAGES NONE)

find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)

set(SMALTI_VENV "${PROJECT_SOURCE_DIR}/.venv" CACHE PATH
    "The virtual environment for the tests. It is made if it does not exist.")
set(SMALTI_LIT_ARGS "-sv" CACHE STRING "Arguments for lit")
separate_arguments(lit_args NATIVE_COMMAND "${SMALTI_LIT_ARGS}")

add_custom_target(check-smalti
  COMMAND Python3::Interpreter "${PROJECT_SOURCE_DIR}/tools/quickstart.py" --venv "${SMALTI_VENV}"
          lit ${lit_args} "--param=output=${PROJECT_BINARY_DIR}/lit" "${PROJECT_SOURCE_DIR}/test/lit"
  COMMENT "Running smalti's lit tests"
  USES_TERMINAL VERBATIM)

# An environment of its own under the prefix keeps smalti's JAX apart from any other. Its commands are linked into bin.
install(CODE "
  set(prefix \"\${CMAKE_INSTALL_PREFIX}\")
  cmake_path(ABSOLUTE_PATH prefix)
  set(prefix \"\$ENV{DESTDIR}\${prefix}\")
  execute_process(COMMAND \"${Python3_EXECUTABLE}\" -m venv \"\${prefix}/lib/smalti\" COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND \"\${prefix}/lib/smalti/bin/python\" -m pip install --quiet \"${PROJECT_SOURCE_DIR}\"
                  COMMAND_ERROR_IS_FATAL ANY)
  file(MAKE_DIRECTORY \"\${prefix}/bin\")
  foreach(command smalti smalti-opt)
    message(STATUS \"Installing: \${prefix}/bin/\${command}\")
    file(CREATE_LINK \"../lib/smalti/bin/\${command}\" \"\${prefix}/bin/\${command}\" SYMBOLIC)
  endforeach()
")
