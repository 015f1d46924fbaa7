// RUN: smalti-opt %s --split-input-file --verify-execution --legalize-mosaic --check-mosaic=strict=true | FileCheck %s

// Whole words at a run-time row are the same store through an i32 view, with no load of the buffer.
// CHECK-LABEL: func.func @whole_words
// CHECK:       %[[WORDS:.*]] = tpu.memref_bitcast %arg2 {{.*}} -> memref<32x128xi32
// CHECK-NOT:   vector.load
// CHECK:       tpu.vector_store %[[WORDS]]{{.*}} vector<1x128xi32>
func.func @whole_words(%at: memref<1xi32, #tpu.memory_space<smem>>, %x: memref<2x128xbf16>, %out: memref<64x128xbf16>) {
  %zero = arith.constant 0 : index
  %even = arith.constant 31 : i32
  %two = arith.constant 2 : i32
  %given = memref.load %at[%zero] : memref<1xi32, #tpu.memory_space<smem>>
  %pair = arith.andi %given, %even : i32
  %start = arith.muli %pair, %two : i32
  %row = arith.index_cast %start : i32 to index
  %rows = vector.load %x[%zero, %zero] : memref<2x128xbf16>, vector<2x128xbf16>
  vector.store %rows, %out[%row, %zero] : memref<64x128xbf16>, vector<2x128xbf16>
  return
}

// -----

// A mask is applied within each word by a blend, and only the words that it touches are stored.
// CHECK-LABEL: func.func @masked
// CHECK:       %[[WORDS:.*]] = tpu.memref_bitcast %arg2 {{.*}} -> memref<8x128xi32
// CHECK:       vector.load %[[WORDS]]
// CHECK:       %[[TOUCHED:.*]] = arith.cmpi ne, {{.*}} : vector<8x128xi32>
// CHECK:       tpu.vector_store %[[WORDS]]{{.*}} masked %[[TOUCHED]]
func.func @masked(%flags: memref<32x128xf32>, %x: memref<32x128xi8>, %out: memref<32x128xi8>) {
  %zero = arith.constant 0 : index
  %limit = arith.constant dense<0.5> : vector<32x128xf32>
  %given = vector.load %flags[%zero, %zero] : memref<32x128xf32>, vector<32x128xf32>
  %mask = arith.cmpf ogt, %given, %limit : vector<32x128xf32>
  %bytes = vector.load %x[%zero, %zero] : memref<32x128xi8>, vector<32x128xi8>
  vector.maskedstore %out[%zero, %zero], %mask, %bytes : memref<32x128xi8>, vector<32x128xi1>, vector<32x128xi8>
  return
}

// -----

// The mask of a store through a view that does not keep its tiles goes to the buffer beneath.
// CHECK-LABEL: func.func @through_a_view
// CHECK-NOT:   vector.load %arg1
// CHECK:       tpu.vector_store %arg1{{.*}} masked
func.func @through_a_view(%x: memref<2x128xf32>, %out: memref<8x256xf32>) {
  %zero = arith.constant 0 : index
  %five = arith.constant 5 : index
  %view = tpu.memref_reshape %out : memref<8x256xf32> -> memref<16x128xf32>
  %rows = vector.load %x[%zero, %zero] : memref<2x128xf32>, vector<2x128xf32>
  vector.store %rows, %view[%five, %zero] : memref<16x128xf32>, vector<2x128xf32>
  return
}

// -----

// A ref of rank 1 has no i32 view. With no DMA in flight, its sublanes are read and written back.
// CHECK-LABEL: func.func @no_word_view
// CHECK-NOT:   scf.if
// CHECK:       vector.load %arg1{{.*}} vector<256xbf16>
// CHECK-NOT:   scf.if
// CHECK:       tpu.vector_store %arg1{{.*}} vector<256xbf16>
func.func @no_word_view(%x: memref<100xbf16>, %out: memref<1024xbf16>) {
  %zero = arith.constant 0 : index
  %start = arith.constant 300 : index
  %part = vector.load %x[%zero] : memref<100xbf16>, vector<100xbf16>
  vector.store %part, %out[%start] : memref<1024xbf16>, vector<100xbf16>
  return
}
