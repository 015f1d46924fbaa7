// RUN: smalti-opt %s --mosaic-pipeline --check-lowered --split-input-file --verify-diagnostics

func.func @slow_reshape(%in: memref<10x36xf32>, %out: memref<36x10xf32>) {
  %zero = arith.constant 0 : index
  %x = vector.load %in[%zero, %zero] : memref<10x36xf32>, vector<10x36xf32>
  // expected-remark-re @below {{slow path: 'vector.shape_cast' takes {{[0-9]+}} instructions {{.*}} for 5 vregs; to make it cheap, keep the last dimension}}
  %y = vector.shape_cast %x : vector<10x36xf32> to vector<36x10xf32>
  vector.store %y, %out[%zero, %zero] : memref<36x10xf32>, vector<36x10xf32>
  return
}

// -----

func.func @unaligned_lanes(%in: memref<32x1024xf32>, %out: memref<32x128xf32>, %at: index) {
  %zero = arith.constant 0 : index
  // expected-remark @below {{say so with pl.multiple_of}}
  %x = vector.load %in[%zero, %at] : memref<32x1024xf32>, vector<32x128xf32>
  vector.store %x, %out[%zero, %zero] : memref<32x128xf32>, vector<32x128xf32>
  return
}

// -----

func.func @aligned_lanes(%in: memref<32x1024xf32>, %out: memref<32x128xf32>, %block: index) {
  %zero = arith.constant 0 : index
  %lanes = arith.constant 128 : index
  %at = arith.muli %block, %lanes : index
  %x = vector.load %in[%zero, %at] : memref<32x1024xf32>, vector<32x128xf32>
  vector.store %x, %out[%zero, %zero] : memref<32x128xf32>, vector<32x128xf32>
  return
}

// -----

func.func @out_of_bounds(%ref: memref<8x128xf32>) {
  %zero = arith.constant 0 : index
  %four = arith.constant 4 : index
  // expected-error @below {{the access to indices 4 to 11 is out of bounds}}
  %x = vector.load %ref[%four, %zero] : memref<8x128xf32>, vector<8x128xf32>
  vector.store %x, %ref[%zero, %zero] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

func.func @guarded(%ref: memref<8x128xf32>, %taken: i1) {
  %zero = arith.constant 0 : index
  %eight = arith.constant 8 : index
  %x = arith.constant dense<1.0> : vector<8x128xf32>
  scf.if %taken {
    // expected-warning @below {{this access is out of bounds}}
    vector.store %x, %ref[%eight, %zero] : memref<8x128xf32>, vector<8x128xf32>
  }
  return
}
