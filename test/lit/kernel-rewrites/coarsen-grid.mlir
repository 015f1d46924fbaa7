// RUN: smalti-opt %s --coarsen-grid=factors=4 --canonicalize --split-input-file --verify-diagnostics --verify-execution | FileCheck %s

// Elementwise ops are widened, and an index map that returns the index stays as it is.
// CHECK-LABEL: func.func @widened
// CHECK-SAME:    memref<32x128xf32>
// CHECK-SAME:    iteration_bounds = array<i64: 2>
// CHECK-SAME:    window_bounds = array<i64: 32, 128>
// CHECK-NOT:     scf.for
// CHECK:         arith.mulf {{.*}} : vector<32x128xf32>
// CHECK:       func.func @rows(%[[I:.*]]: i32)
// CHECK:         return %[[I]], %c0
func.func @widened(%i: i32, %in: memref<8x128xf32>, %out: memref<8x128xf32>) attributes {
    iteration_bounds = array<i64: 8>, window_params = [
      {transform_indices = @rows, window_bounds = array<i64: 8, 128>},
      {transform_indices = @rows, window_bounds = array<i64: 8, 128>}]} {
  %0 = arith.constant 0 : index
  %three = arith.constant dense<3.0> : vector<8x128xf32>
  %x = vector.load %in[%0, %0] : memref<8x128xf32>, vector<8x128xf32>
  %y = arith.mulf %x, %three : vector<8x128xf32>
  vector.store %y, %out[%0, %0] : memref<8x128xf32>, vector<8x128xf32>
  return
}
func.func @rows(%i: i32) -> (i32, i32) {
  %0 = arith.constant 0 : i32
  return %i, %0 : i32, i32
}

// -----

// Steps that share their output run in a loop, in their old order, with the index 4 * outer + inner.
// CHECK-LABEL: func.func @looped
// CHECK-SAME:    (%[[OUTER:.*]]: i32, %[[IN:.*]]: memref<32x128xf32>, %{{.*}}: memref<8x128xf32>)
// CHECK:         %[[FIRST:.*]] = arith.muli %[[OUTER]], %c4
// CHECK:         scf.for %[[INNER:.*]] = %c0{{.*}} to %c4
// CHECK:           %[[INDEX:.*]] = arith.addi %[[FIRST]], %[[INNER]]
// CHECK:           %[[ROW:.*]] = arith.muli %[[INNER]], %c8
// CHECK:           tpu.memref_slice %[[IN]][%[[ROW]], %c0
// CHECK:           arith.cmpi eq, %[[INDEX]], %c5
func.func @looped(%i: i32, %in: memref<8x128xf32>, %out: memref<8x128xf32>) attributes {
    iteration_bounds = array<i64: 8>, window_params = [
      {transform_indices = @rows, window_bounds = array<i64: 8, 128>}, {}]} {
  %0 = arith.constant 0 : index
  %5 = arith.constant 5 : i32
  %is_chosen = arith.cmpi eq, %i, %5 : i32
  scf.if %is_chosen {
    %x = vector.load %in[%0, %0] : memref<8x128xf32>, vector<8x128xf32>
    vector.store %x, %out[%0, %0] : memref<8x128xf32>, vector<8x128xf32>
  }
  return
}
func.func @rows(%i: i32) -> (i32, i32) {
  %0 = arith.constant 0 : i32
  return %i, %0 : i32, i32
}

// -----

// CHECK-LABEL: func.func @strided
// CHECK-SAME:    iteration_bounds = array<i64: 8>
func.func @strided(%i: i32, %in: memref<8x128xf32>, %out: memref<8x128xf32>) attributes {
    iteration_bounds = array<i64: 8>, window_params = [
      {transform_indices = @even_rows, window_bounds = array<i64: 8, 128>}, {}]} {
  %0 = arith.constant 0 : index
  %x = vector.load %in[%0, %0] : memref<8x128xf32>, vector<8x128xf32>
  vector.store %x, %out[%0, %0] : memref<8x128xf32>, vector<8x128xf32>
  return
}
// expected-remark @+1 {{4 steps along axis 0 do not take adjacent, aligned blocks of input 0}}
func.func @even_rows(%i: i32) -> (i32, i32) {
  %0 = arith.constant 0 : i32
  %row = arith.addi %i, %i : i32
  return %row, %0 : i32, i32
}
