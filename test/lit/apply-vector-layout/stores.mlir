// RUN: smalti-opt %s --mosaic-pipeline=target=v4 --check-lowered | FileCheck %s --check-prefixes=CHECK,BLEND
// RUN: smalti-opt %s --mosaic-pipeline=target=v6e --check-lowered | FileCheck %s --check-prefixes=CHECK,PACKED

// A v4's masks cannot tell the halves of a word apart. It blends them, and stores only the words that the mask touches.
// CHECK-LABEL: func.func @masked
// BLEND:       tpu.load %arg2
// BLEND:       %[[MASK:.*]] = arith.cmpi ne, {{.*}} : vector<8x128xi32>
// PACKED-NOT:  tpu.load %arg2
// PACKED:      %[[MASK:.*]] = arith.cmpi ne, {{.*}} : vector<8x128x2xi16>
// CHECK:       tpu.store %arg2{{.*}} masked %[[MASK]]
func.func @masked(%flags: memref<16x128xf32>, %x: memref<16x128xbf16>, %out: memref<16x128xbf16>) {
  %zero = arith.constant 0 : index
  %limit = arith.constant dense<0.5> : vector<16x128xf32>
  %given = vector.load %flags[%zero, %zero] : memref<16x128xf32>, vector<16x128xf32>
  %mask = arith.cmpf ogt, %given, %limit : vector<16x128xf32>
  %rows = vector.load %x[%zero, %zero] : memref<16x128xbf16>, vector<16x128xbf16>
  vector.maskedstore %out[%zero, %zero], %mask, %rows : memref<16x128xbf16>, vector<16x128xi1>, vector<16x128xbf16>
  return
}

// A run-time row can lie in either of two sublanes. Each is stored under a mask.
// CHECK-LABEL: func.func @run_time_row
// CHECK-COUNT-2: tpu.store {{.*}} masked
// CHECK-NOT:   tpu.store
func.func @run_time_row(%row: index, %x: memref<2x128xbf16>, %out: memref<64x128xbf16>) {
  %zero = arith.constant 0 : index
  %rows = vector.load %x[%zero, %zero] : memref<2x128xbf16>, vector<2x128xbf16>
  vector.store %rows, %out[%row, %zero] : memref<64x128xbf16>, vector<2x128xbf16>
  return
}

// Whole words at a fixed row need neither a load nor a mask.
// CHECK-LABEL: func.func @whole_words
// CHECK-NOT:   tpu.load %arg1
// CHECK:       tpu.store %arg1
// CHECK-NOT:   masked
// CHECK:       return
func.func @whole_words(%x: memref<2x128xbf16>, %out: memref<64x128xbf16>) {
  %zero = arith.constant 0 : index
  %row = arith.constant 26 : index
  %rows = vector.load %x[%zero, %zero] : memref<2x128xbf16>, vector<2x128xbf16>
  vector.store %rows, %out[%row, %zero] : memref<64x128xbf16>, vector<2x128xbf16>
  return
}
