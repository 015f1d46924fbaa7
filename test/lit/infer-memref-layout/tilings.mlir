// RUN: smalti-opt %s --infer-memref-layout --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: func.func @operands
// CHECK-SAME:  memref<32x256xf32, #tpu.tiled<(8,128),[2,1]>, #tpu.memory_space<vmem>>
// CHECK-SAME:  memref<3x2x200xf32, #tpu.tiled<(2,128),[2,2,1]>
// CHECK-SAME:  memref<32x128xbf16, #tpu.tiled<(8,128)(2,1),[1,1]>
// CHECK-SAME:  memref<64x128xi8, #tpu.tiled<(32,128)(4,1),[1,1]>
// CHECK-SAME:  memref<1000xbf16, #tpu.tiled<(256)(128)(2,1),[1]>
// CHECK-SAME:  #tpu.memory_space<hbm>> {llo.passthrough_operand, llo.unspecified_memory_space}
func.func @operands(%a: memref<32x256xf32>, %b: memref<3x2x200xf32>, %c: memref<32x128xbf16>, %d: memref<64x128xi8>,
                    %e: memref<1000xbf16>, %f: memref<8x256xf32, #tpu.memory_space<any>>) {
  return
}

// -----

// Scratch that is only loaded and stored gets tiles of a whole vreg.
// CHECK-LABEL: func.func @scratch
// CHECK:       %[[SCRATCH:.*]] = memref.alloca() : memref<32x256xbf16, #tpu.tiled<(16,128)(2,1),[2,1]>
// CHECK:       %[[PLAIN:.*]] = tpu.erase_memref_layout %[[SCRATCH]]
// CHECK:       vector.load %[[PLAIN]]
func.func @scratch() -> vector<32x256xbf16> {
  %zero = arith.constant 0 : index
  %scratch = memref.alloca() : memref<32x256xbf16>
  %value = vector.load %scratch[%zero, %zero] : memref<32x256xbf16>, vector<32x256xbf16>
  return %value : vector<32x256xbf16>
}

// -----

// CHECK-LABEL: func.func @views
// CHECK:       tpu.memref_slice {{.*}} -> memref<1x32x256xbf16, #tpu.tiled<(8,128)(2,1),[8,2,1]>
// CHECK:       tpu.memref_squeeze {{.*}} -> memref<32x256xbf16, #tpu.tiled<(8,128)(2,1),[2,1]>
// CHECK:       tpu.memref_reshape {{.*}} -> memref<2x16x256xbf16, #tpu.tiled<(8,128)(2,1),[4,2,1]>
// CHECK:       tpu.memref_bitcast {{.*}} -> memref<2x8x256xi32, #tpu.tiled<(4,128),[4,2,1]>
func.func @views(%ref: memref<4x32x256xbf16>, %at: i32) {
  %zero = arith.constant 0 : i32
  %slice = tpu.memref_slice %ref[%at, %zero, %zero] : memref<4x32x256xbf16> -> memref<1x32x256xbf16>
  %squeezed = tpu.memref_squeeze %slice : memref<1x32x256xbf16> -> memref<32x256xbf16>
  %reshaped = tpu.memref_reshape %squeezed : memref<32x256xbf16> -> memref<2x16x256xbf16>
  %words = tpu.memref_bitcast %reshaped : memref<2x16x256xbf16> -> memref<2x8x256xi32>
  return
}

// -----

// expected-error @below {{its elements take 2 to 32 bits}}
func.func @too_wide(%ref: memref<8x128xf64>) {
  return
}

// -----

func.func @chosen(%a: memref<8x128xf32>, %b: memref<8x128xf32>, %which: i1) {
  // expected-error @below {{a ref cannot be passed on or chosen at run time}}
  %ref = arith.select %which, %a, %b : memref<8x128xf32>
  return
}
