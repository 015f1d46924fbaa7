// RUN: smalti-opt %s --keep-resident="signature='(tensor<64x128xf32>) -> tensor<64x128xf32>'" --canonicalize | FileCheck %s

// A rotated block becomes the whole array, and the body takes its part. The output's block can grow, so it stays.
// CHECK-LABEL: func.func @rotated
// CHECK-SAME:    (%[[I:.*]]: i32, %[[IN:.*]]: memref<64x128xf32>, %{{.*}}: memref<8x128xf32>)
// CHECK:         %[[BLOCK:.*]] = arith.remsi
// CHECK:         %[[ROW:.*]] = arith.muli %[[BLOCK]], %c8
// CHECK:         tpu.memref_slice %[[IN]][%[[ROW]], %c0
// CHECK:       func.func @ahead
// CHECK:         return %[[ZERO:.*]], %[[ZERO]] :
func.func @rotated(%i: i32, %in: memref<8x128xf32>, %out: memref<8x128xf32>) attributes {
    iteration_bounds = array<i64: 8>, window_params = [
      {transform_indices = @ahead, window_bounds = array<i64: 8, 128>},
      {transform_indices = @rows, window_bounds = array<i64: 8, 128>}]} {
  %0 = arith.constant 0 : index
  %x = vector.load %in[%0, %0] : memref<8x128xf32>, vector<8x128xf32>
  vector.store %x, %out[%0, %0] : memref<8x128xf32>, vector<8x128xf32>
  return
}
func.func @ahead(%i: i32) -> (i32, i32) {
  %0 = arith.constant 0 : i32
  %3 = arith.constant 3 : i32
  %8 = arith.constant 8 : i32
  %sum = arith.addi %i, %3 : i32
  %row = arith.remsi %sum, %8 : i32
  return %row, %0 : i32, i32
}
func.func @rows(%i: i32) -> (i32, i32) {
  %0 = arith.constant 0 : i32
  return %i, %0 : i32, i32
}
