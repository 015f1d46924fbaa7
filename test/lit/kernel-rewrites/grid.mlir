// RUN: smalti-opt %s --reorder-grid --verify-execution | FileCheck %s --check-prefix=ORDER
// RUN: smalti-opt %s --double-buffer-blocks | FileCheck %s --check-prefix=BUFFERS
// RUN: smalti-opt %s --optimize-mosaic=target=v6e --verify-execution 2>&1 | FileCheck %s --check-prefix=BEST
// RUN: smalti-opt %s --optimize-mosaic=aliases=0:0 2>&1 | FileCheck %s --check-prefix=ALIASED

// ORDER: iteration_bounds = array<i64: 2, 16>
// ORDER: func.func @tile(%[[J:.*]]: i32, %[[I:.*]]: i32)
// ORDER:   return %[[I]], %[[J]]

// BUFFERS:     func.func @copy
// BUFFERS-NOT: pipeline_mode

// BEST-DAG: remark: gave input 0 a second buffer: predicted {{.*}} before, {{.*}} after
// BEST-DAG: remark: coarsened the grid from
// BEST-DAG: note: in Pallas, set the grid to

// ALIASED-DAG: remark: the grid is not coarsened: input 0 is aliased to output 0
// ALIASED-DAG: iteration_bounds = array<i64: 16, 2>
func.func @copy(%i: i32, %j: i32, %in: memref<8x128xf32>, %out: memref<8x128xf32>) attributes {
    iteration_bounds = array<i64: 16, 2>, window_params = [
      {transform_indices = @column, window_bounds = array<i64: 8, 128>, pipeline_mode = #tpu.pipeline_mode<synchronous>},
      {transform_indices = @tile, window_bounds = array<i64: 8, 128>}]} {
  %0 = arith.constant 0 : index
  %x = vector.load %in[%0, %0] : memref<8x128xf32>, vector<8x128xf32>
  vector.store %x, %out[%0, %0] : memref<8x128xf32>, vector<8x128xf32>
  return
}
func.func @column(%i: i32, %j: i32) -> (i32, i32) {
  %0 = arith.constant 0 : i32
  return %0, %j : i32, i32
}
func.func @tile(%i: i32, %j: i32) -> (i32, i32) {
  return %i, %j : i32, i32
}
