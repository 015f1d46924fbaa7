// RUN: smalti-opt %s --debug-assert-insertion --cse --verify-diagnostics | FileCheck %s

// CHECK-LABEL: func.func @rows_at_run_time
// CHECK-SAME:    %[[ROW:[^:]*]]: i32
// CHECK:         %[[ZERO:.*]] = arith.constant 0 : i32
// CHECK:         %[[LOW:.*]] = arith.cmpi sle, %[[ZERO]], %[[ROW]]
// CHECK:         %[[LAST:.*]] = arith.constant 24 : i32
// CHECK:         %[[HIGH:.*]] = arith.cmpi sle, %[[ROW]], %[[LAST]]
// CHECK:         %[[INSIDE:.*]] = arith.andi %[[LOW]], %[[HIGH]]
// CHECK-NEXT:    cf.assert %[[INSIDE]], "vector.load is out of bounds in dimension 0, of size 32 at {{.*}}bounds.mlir:
// CHECK-NEXT:    vector.load
func.func @rows_at_run_time(%row: i32, %ref: memref<32x128xf32, #tpu.memory_space<vmem>>) -> vector<8x128xf32> {
  %zero = arith.constant 0 : index
  %index = arith.index_cast %row : i32 to index
  %rows = vector.load %ref[%index, %zero] : memref<32x128xf32, #tpu.memory_space<vmem>>, vector<8x128xf32>
  return %rows : vector<8x128xf32>
}

// Four rows, three apart, reach over ten.
// CHECK-LABEL: func.func @strided
// CHECK:         arith.constant 22 : i32
// CHECK:         cf.assert %{{.*}}, "tpu.strided_store is out of bounds in dimension 0
func.func @strided(%row: index, %ref: memref<32x128xf32, #tpu.memory_space<vmem>>, %rows: vector<4x128xf32>) {
  %zero = arith.constant 0 : index
  "tpu.strided_store"(%rows, %ref, %row, %zero) <{strides = array<i32: 3, 1>}>
    : (vector<4x128xf32>, memref<32x128xf32, #tpu.memory_space<vmem>>, index, index) -> ()
  return
}

// CHECK-LABEL: func.func @scalar
// CHECK:         arith.constant 5 : i32
// CHECK:         cf.assert %{{.*}}, "memref.store is out of bounds in dimension 0, of size 6
func.func @scalar(%index: index, %value: i32, %ref: memref<6xi32, #tpu.memory_space<smem>>) {
  memref.store %value, %ref[%index] : memref<6xi32, #tpu.memory_space<smem>>
  return
}

// CHECK-LABEL: func.func @slice_of_a_run_time_size
// CHECK-SAME:    %[[SIZE:[^:]*]]: i32
// CHECK:         %[[WHOLE:.*]] = arith.constant 32 : i32
// CHECK:         arith.subi %[[WHOLE]], %[[SIZE]]
// CHECK:         cf.assert %{{.*}}, "tpu.memref_slice is out of bounds in dimension 0, of size 32
func.func @slice_of_a_run_time_size(%size: i32, %ref: memref<32x128xf32, #tpu.memory_space<any>>)
    -> memref<?x128xf32, #tpu.memory_space<any>> {
  %zero = arith.constant 0 : i32
  %slice = "tpu.memref_slice"(%ref, %zero, %zero, %size) <{operandSegmentSizes = array<i32: 1, 2, 1>}>
    : (memref<32x128xf32, #tpu.memory_space<any>>, i32, i32, i32) -> memref<?x128xf32, #tpu.memory_space<any>>
  return %slice : memref<?x128xf32, #tpu.memory_space<any>>
}

// CHECK-LABEL: func.func @static_and_inside
// CHECK-NOT:     cf.assert
// CHECK:         return
func.func @static_and_inside(%ref: memref<32x128xf32, #tpu.memory_space<vmem>>) -> vector<8x128xf32> {
  %zero = arith.constant 0 : index
  %row = arith.constant 24 : index
  %rows = vector.load %ref[%row, %zero] : memref<32x128xf32, #tpu.memory_space<vmem>>, vector<8x128xf32>
  return %rows : vector<8x128xf32>
}

// CHECK-LABEL: func.func @static_and_outside
// CHECK:         cf.assert
func.func @static_and_outside(%ref: memref<32x128xf32, #tpu.memory_space<vmem>>) -> vector<8x128xf32> {
  %zero = arith.constant 0 : index
  %row = arith.constant 25 : index
  // expected-warning @+1 {{vector.load is out of bounds in dimension 0, of size 32, whenever it runs}}
  %rows = vector.load %ref[%row, %zero] : memref<32x128xf32, #tpu.memory_space<vmem>>, vector<8x128xf32>
  return %rows : vector<8x128xf32>
}
