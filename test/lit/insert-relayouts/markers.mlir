// RUN: smalti-opt %s --insert-relayouts --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: func.func @shared
// CHECK:       %[[X:.*]] = arith.constant
// CHECK:       %[[MOVED:.*]] = tpu.assume_layout %[[X]] {smalti.in_layout = ["32,{*,*},(8,128)"], smalti.out_layout = ["32,{3,0},(8,128)"]}
// CHECK-NEXT:  math.exp %[[MOVED]]
// CHECK-NEXT:  math.log %[[MOVED]]
func.func @shared() {
  %x = arith.constant {smalti.out_layout = ["32,{*,*},(8,128)"]} dense<1.0> : vector<8x128xf32>
  %a = math.exp %x {smalti.in_layout = ["32,{3,0},(8,128)"], smalti.out_layout = ["32,{3,0},(8,128)"]} : vector<8x128xf32>
  %b = math.log %x {smalti.in_layout = ["32,{3,0},(8,128)"], smalti.out_layout = ["32,{3,0},(8,128)"]} : vector<8x128xf32>
  return
}

// -----

func.func @too_early() {
  // expected-error @below {{run infer-vector-layout first}}
  %x = arith.constant dense<1.0> : vector<8x128xf32>
  return
}

// -----

func.func @wrong_width() {
  // expected-error @below {{cannot have the layout 16,{0,0},(16,128)}}
  %x = arith.constant {smalti.out_layout = ["16,{0,0},(16,128)"]} dense<1.0> : vector<8x128xf32>
  return
}

// -----

func.func @misspelled() {
  // expected-error @below {{is not a vector layout}}
  %x = arith.constant {smalti.out_layout = ["32,(8,128)"]} dense<1.0> : vector<8x128xf32>
  return
}
