// RUN: smalti-opt %s --load-pass-plugin %S/Inputs/plugin.py --test-complain --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: func.func @warnings_do_not_fail
func.func @warnings_do_not_fail() {
  %0 = arith.constant {test.say = "warning"} 0 : i32  // expected-warning {{marked}}
  %1 = arith.constant {test.say = "remark"} 1 : i32
  // expected-remark @above {{marked}}
  return
}

// -----

// CHECK-NOT: @fails
// expected-note @below {{in this function}}
func.func @fails() {
  // expected-error-re @+1 {{'arith.constant': marked {{[0-9]+}}}}
  %0 = arith.constant {test.say = "error"} 0 : i32
  return
}

// -----

func.func @does_not_parse() {
  // expected-error @+1 {{use of undeclared SSA value name}}
  return %missing : i32
}
