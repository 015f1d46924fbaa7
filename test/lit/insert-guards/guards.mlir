// RUN: smalti-opt %s --insert-guards --split-input-file | FileCheck %s
// RUN: smalti-opt %s --insert-guards=only-if-masked=true --split-input-file | FileCheck %s --check-prefix=MASKED

// A guard has a start, a size and a limit for each axis that may be left. The store is proven to fit.
// CHECK-LABEL: func.func @row
// CHECK-NOT:     smalti.overruns
// CHECK:         %[[START:.*]] = arith.index_cast %{{.*}} : index to i32
// CHECK-NEXT:    %[[SIZE:.*]] = arith.constant 8 : i32
// CHECK-NEXT:    %[[LIMIT:.*]] = arith.constant 64 : i32
// CHECK-NEXT:    tpu.log "smalti.guard vector.load unmasked argument 1"{{.*}}%[[START]], %[[SIZE]], %[[LIMIT]]
// CHECK-NEXT:    vector.load
// CHECK-NEXT:    vector.store
// MASKED-LABEL: func.func @row
// MASKED-NOT:     tpu.log
func.func @row(%at: memref<1xi32, #tpu.memory_space<smem>>, %in: memref<64x128xf32>, %out: memref<8x128xf32>) {
  %0 = arith.constant 0 : index
  %word = memref.load %at[%0] : memref<1xi32, #tpu.memory_space<smem>>
  %row = arith.index_cast %word : i32 to index
  %x = vector.load %in[%row, %0] : memref<64x128xf32>, vector<8x128xf32>
  vector.store %x, %out[%0, %0] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

// A loop's counter is proven to fit, and a load that nothing uses is no access.
// CHECK-LABEL: func.func @proven
// CHECK-NOT:     tpu.log
// MASKED-LABEL: func.func @proven
func.func @proven(%ref: memref<64x128xf32>) {
  %0 = arith.constant 0 : index
  %8 = arith.constant 8 : index
  %64 = arith.constant 64 : index
  scf.for %row = %0 to %64 step %8 {
    %unused = vector.load %ref[%64, %0] : memref<64x128xf32>, vector<8x128xf32>
    %x = vector.load %ref[%row, %0] : memref<64x128xf32>, vector<8x128xf32>
    vector.store %x, %ref[%0, %0] : memref<64x128xf32>, vector<8x128xf32>
  }
  return
}

// -----

// A select masks the load. The guard covers the first to the last row that it enables, and the load itself may overrun.
// CHECK-LABEL: func.func @masked
// CHECK-SAME:    smalti.overruns
// CHECK:         vector.multi_reduction <minsi>
// CHECK:         vector.multi_reduction <maxsi>
// CHECK:         "smalti.guard vector.load masked argument 0"
// CHECK-NEXT:    arith.select
// MASKED-LABEL: func.func @masked
// MASKED:         "smalti.guard vector.load masked argument 0"
func.func @masked(%in: memref<12x128xf32>, %out: memref<8x128xf32>) {
  %0 = arith.constant 0 : index
  %8 = arith.constant 8 : index
  %four = arith.constant dense<4> : vector<8x128xi32>
  %zeros = arith.constant dense<0.0> : vector<8x128xf32>
  %rows = "tpu.iota"() <{dimensions = array<i32: 0>}> : () -> vector<8x128xi32>
  %mask = arith.cmpi slt, %rows, %four : vector<8x128xi32>
  %x = vector.load %in[%8, %0] : memref<12x128xf32>, vector<8x128xf32>
  %y = arith.select %mask, %x, %zeros : vector<8x128xi1>, vector<8x128xf32>
  vector.store %y, %out[%0, %0] : memref<8x128xf32>, vector<8x128xf32>
  return
}
