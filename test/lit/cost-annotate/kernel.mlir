// RUN: smalti-opt %s --split-input-file --cost-annotate | FileCheck %s

// The grid and the loop multiply an op's cost: 4 steps of 3 trips on 2 vregs.
// CHECK-LABEL: func.func @multiplied
// CHECK-SAME:    smalti.kernel_cost = {
// CHECK-SAME:    bytes_accessed = 32768 : i64
// CHECK-SAME:    grid = [4]
// CHECK:         math.tanh {{.*}}transcendentals = 24576 : i64{{.*}}work = {transcendental = 24 : i64, vector = 24 : i64}
!block = memref<16x128xf32, #tpu.memory_space<vmem>>
func.func @multiplied(%step: i32, %out: !block) attributes {
    iteration_bounds = array<i64: 4>, window_params = [{transform_indices = @rows}]} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  scf.for %i = %c0 to %c3 step %c1 {
    %x = vector.load %out[%c0, %c0] : !block, vector<16x128xf32>
    %y = math.tanh %x : vector<16x128xf32>
    vector.store %y, %out[%c0, %c0] : !block, vector<16x128xf32>
  }
  return
}
func.func @rows(%step: i32) -> (i32, i32) {
  %c0 = arith.constant 0 : i32
  return %step, %c0 : i32, i32
}

// -----

// One step of 8 takes the first branch, and none the second.
// CHECK-LABEL: func.func @skipped
// CHECK:         arith.addf {{.*}}{smalti.cost = {flops = 1024 : i64
// CHECK:         arith.mulf %{{[0-9]+}}, %{{[0-9]+}} : vector
!tile = memref<8x128xf32, #tpu.memory_space<vmem>>
func.func @skipped(%step: i32, %out: !tile) attributes {iteration_bounds = array<i64: 8>} {
  %c0 = arith.constant 0 : index
  %last = arith.constant 7 : i32
  %x = vector.load %out[%c0, %c0] : !tile, vector<8x128xf32>
  %once = arith.cmpi eq, %step, %last : i32
  scf.if %once {
    %y = arith.addf %x, %x : vector<8x128xf32>
    vector.store %y, %out[%c0, %c0] : !tile, vector<8x128xf32>
  }
  %never = arith.cmpi sgt, %step, %last : i32
  scf.if %never {
    %y = arith.mulf %x, %x : vector<8x128xf32>
    vector.store %y, %out[%c0, %c0] : !tile, vector<8x128xf32>
  }
  return
}
