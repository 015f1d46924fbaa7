// RUN: smalti-opt %s --infer-vector-layout --split-input-file --verify-diagnostics

// expected-error @below {{run infer-memref-layout first}}
func.func @untiled(%ref: memref<8x128xf32>) {
  %zero = arith.constant 0 : index
  %x = vector.load %ref[%zero, %zero] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

func.func @not_narrowed() {
  %mask = arith.constant dense<true> : vector<8x128xi1>
  // expected-error @below {{run canonicalize-mosaic first}}
  %words = arith.extui %mask : vector<8x128xi1> to vector<8x128xi32>
  return
}

// -----

func.func @unknown_op() {
  %x = arith.constant dense<1.0> : vector<8x128xf32>
  // expected-error @below {{'math.acosh' is not supported: it has no layout rule}}
  %y = math.acosh %x : vector<8x128xf32>
  return
}

// -----

func.func @far_too_large() {
  // expected-error @below {{more than 1,000,000 vreg-level ops}}
  %x = arith.constant dense<1.0> : vector<1048576x1048576xf32>
  return
}
