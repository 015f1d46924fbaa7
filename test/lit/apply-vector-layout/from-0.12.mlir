// REQUIRES: jaxlib-0.12
// RUN: smalti-opt %s --split-input-file --infer-memref-layout --infer-vector-layout --insert-relayouts \
// RUN:   --apply-vector-layout --check-lowered | FileCheck %s

// Ops as they are spelled from jaxlib 0.12.

// An argmax keeps the better of two vregs, finds the best lane, and looks up its index.
// CHECK-LABEL: func.func @argmax(
// CHECK:       arith.cmpf oge
// CHECK-COUNT-2: arith.select
// CHECK-NEXT:  tpu.all_reduce {{.*}}arg_max
// CHECK-NEXT:  tpu.dynamic_gather
func.func @argmax(%x_ref: memref<8x256xf32>, %out: memref<8x1xi32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x256xf32>, vector<8x256xf32>
  %r = "tpu.reduce_index"(%x) {axis = 1 : i32, kind = #tpu.reduction_kind<arg_max>} : (vector<8x256xf32>) -> vector<8x1xi32>
  vector.store %r, %out[%c0, %c0] : memref<8x1xi32>, vector<8x1xi32>
  return
}
