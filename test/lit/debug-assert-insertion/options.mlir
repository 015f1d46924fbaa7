// RUN: smalti-opt %s --debug-assert-insertion=checks=multiples --split-input-file --verify-diagnostics | FileCheck %s
// RUN: not smalti-opt %s --debug-assert-insertion=checks=bounds,overflow 2>&1 | FileCheck %s --check-prefix=UNKNOWN

// UNKNOWN: error: {{.*}}overflow

// CHECK-LABEL: func.func @multiple
// CHECK-SAME:    %[[ROW:[^:]*]]: i32
// CHECK:         %[[EIGHT:.*]] = arith.constant 8 : i32
// CHECK:         arith.remsi %[[ROW]], %[[EIGHT]]
// CHECK:         cf.assert %{{.*}}, "the value is not a multiple of 8
// CHECK-NOT:     cf.assert
func.func @multiple(%row: i32, %ref: memref<32xi32, #tpu.memory_space<smem>>) -> i32 {
  %aligned = tpu.assume_multiple %row, 8 : i32
  %index = arith.index_cast %aligned : i32 to index
  %value = memref.load %ref[%index] : memref<32xi32, #tpu.memory_space<smem>>
  return %value : i32
}

// -----

// expected-error @+1 {{run debug-assert-insertion before apply-vector-layout}}
func.func @too_late() attributes {smalti.lowered} {
  return
}
