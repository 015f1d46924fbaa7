// RUN: smalti-opt %s --infer-memref-layout --apply-vector-layout=op-budget=100 --split-input-file --verify-diagnostics

func.func @too_early() {
  %x = arith.constant {smalti.out_layout = ["32,{*,*},(8,128)"]} dense<1.0> : vector<8x128xf32>
  // expected-error @below {{run insert-relayouts first}}
  %y = math.exp %x {smalti.in_layout = ["32,{0,0},(8,128)"], smalti.out_layout = ["32,{0,0},(8,128)"]} : vector<8x128xf32>
  return
}

// -----

func.func @illegal_layouts() {
  %x = arith.constant {smalti.out_layout = ["32,{*,*},(8,128)"]} dense<1.0> : vector<8x128xf32>
  // expected-error @below {{the op cannot go from the layouts 32,{*,*},(8,128) to 32,{1,0},(8,128)}}
  %y = math.exp %x {smalti.in_layout = ["32,{*,*},(8,128)"], smalti.out_layout = ["32,{1,0},(8,128)"]} : vector<8x128xf32>
  return
}

// -----

func.func @not_replicated(%ref: memref<8x128xf32>) {
  %zero = arith.constant 0 : index
  %x = vector.load %ref[%zero, %zero] {smalti.in_layout = ["none", "none", "none"], smalti.out_layout = ["32,{*,0},(8,128)"]} : memref<8x128xf32>, vector<8x128xf32>
  // expected-error @below {{an operand is not replicated}}
  %y = math.exp %x {smalti.in_layout = ["32,{*,0},(8,128)"], smalti.out_layout = ["32,{*,0},(8,128)"]} : vector<8x128xf32>
  return
}

// -----

func.func @over_budget() {
  // expected-error @below {{'tpu.iota': the kernel would take more than 100 vreg-level ops}}
  %x = "tpu.iota"() {dimensions = array<i32: 0, 1>, smalti.out_layout = ["32,{0,0},(8,128)"]} : () -> vector<128x1024xi32>
  return
}
