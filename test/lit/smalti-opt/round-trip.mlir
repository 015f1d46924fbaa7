// RUN: smalti-opt %s --emit-bytecode | smalti-opt -pass-pipeline='builtin.module(func.func(cse))' | FileCheck %s

// CHECK-LABEL: func.func @twice
// CHECK-SAME:    (%[[X:.*]]: i32)
// CHECK-NEXT:    %[[SUM:.*]] = arith.addi %[[X]], %[[X]]
// CHECK-NEXT:    return %[[SUM]], %[[SUM]]
func.func @twice(%x: i32) -> (i32, i32) {
  %0 = arith.addi %x, %x : i32
  %1 = arith.addi %x, %x : i32
  return %0, %1 : i32, i32
}
