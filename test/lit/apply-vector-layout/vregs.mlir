// RUN: smalti-opt %s --mosaic-layout-pipeline | smalti-opt --apply-vector-layout --check-lowered | FileCheck %s

// Only the vreg that is stored is loaded and computed.
// CHECK-LABEL: func.func @unused_vregs
// CHECK-SAME:  smalti.lowered
// CHECK:       %[[X:.*]] = tpu.load
// CHECK-NOT:   tpu.load
// CHECK:       %[[Y:.*]] = math.exp %[[X]] : vector<8x128xf32>
// CHECK-NOT:   math.exp
// CHECK:       tpu.store %{{.*}}, %[[Y]]
func.func @unused_vregs(%ref: memref<64x256xf32>) {
  %zero = arith.constant 0 : index
  %x = vector.load %ref[%zero, %zero] : memref<64x256xf32>, vector<64x256xf32>
  %y = math.exp %x : vector<64x256xf32>
  %part = "vector.extract_strided_slice"(%y) {offsets = [8, 128], sizes = [8, 128], strides = [1, 1]} : (vector<64x256xf32>) -> vector<8x128xf32>
  vector.store %part, %ref[%zero, %zero] : memref<64x256xf32>, vector<8x128xf32>
  return
}

// A reshape straight from memory is done by the loads.
// CHECK-LABEL: func.func @reshape_by_loading
// CHECK-COUNT-2: tpu.load {{.*}}sublane_stride{{[ =]+}}2
// CHECK-NOT:   rotate
// CHECK-NOT:   arith.select
// CHECK:       return
func.func @reshape_by_loading(%in: memref<16x128xf32>, %out: memref<8x128xf32>) {
  %zero = arith.constant 0 : index
  %x = vector.load %in[%zero, %zero] : memref<16x128xf32>, vector<16x128xf32>
  %wide = vector.shape_cast %x : vector<16x128xf32> to vector<8x256xf32>
  %even = "vector.extract_strided_slice"(%wide) {offsets = [0, 0], sizes = [8, 128], strides = [1, 1]} : (vector<8x256xf32>) -> vector<8x128xf32>
  %odd = "vector.extract_strided_slice"(%wide) {offsets = [0, 128], sizes = [8, 128], strides = [1, 1]} : (vector<8x256xf32>) -> vector<8x128xf32>
  %sum = arith.addf %even, %odd : vector<8x128xf32>
  vector.store %sum, %out[%zero, %zero] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// CHECK-LABEL: func.func @padding_is_hidden
// CHECK:       %[[MASK:.*]] = tpu.create_mask
// CHECK:       %[[CLEAN:.*]] = arith.select %[[MASK]]
// CHECK:       tpu.all_reduce %[[CLEAN]]
func.func @padding_is_hidden(%in: memref<8x100xf32>, %out: memref<8x1xf32>) {
  %zero = arith.constant 0 : index
  %start = arith.constant dense<0.0> : vector<8xf32>
  %x = vector.load %in[%zero, %zero] : memref<8x100xf32>, vector<8x100xf32>
  %sum = vector.multi_reduction <add>, %x, %start [1] : vector<8x100xf32> to vector<8xf32>
  %column = vector.shape_cast %sum : vector<8xf32> to vector<8x1xf32>
  vector.store %column, %out[%zero, %zero] : memref<8x1xf32>, vector<8x1xf32>
  return
}

// CHECK-LABEL: func.func @hoisted
// CHECK:       tpu.dynamic_rotate
// CHECK:       scf.for {{.*}} -> (vector<8x128xf32>, vector<8x128xf32>)
// CHECK-NOT:   tpu.dynamic_rotate
// CHECK:       scf.yield
func.func @hoisted(%ref: memref<16x128xf32>, %steps: index) {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %three = arith.constant 3 : i32
  %x = vector.load %ref[%zero, %zero] : memref<16x128xf32>, vector<16x128xf32>
  %last = scf.for %i = %zero to %steps step %one iter_args(%y = %x) -> vector<16x128xf32> {
    %turned = "tpu.dynamic_rotate"(%x, %three) {dimension = 1 : si32} : (vector<16x128xf32>, i32) -> vector<16x128xf32>
    %next = arith.mulf %y, %turned : vector<16x128xf32>
    scf.yield %next : vector<16x128xf32>
  }
  vector.store %last, %ref[%zero, %zero] : memref<16x128xf32>, vector<16x128xf32>
  return
}
