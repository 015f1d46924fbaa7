// RUN: smalti-opt %s --check-lowered --split-input-file --verify-diagnostics

func.func @vregs() {
  %words = arith.constant dense<1.0> : vector<8x128xf32>
  %packed = arith.constant dense<1> : vector<8x128x4xi8>
  %rolled = "tpu.roll_vectors"(%words, %words) : (vector<8x128xf32>, vector<8x128xf32>) -> vector<16x128xf32>
  %parts:2 = "tpu.unroll_vectors"(%rolled) : (vector<16x128xf32>) -> (vector<8x128xf32>, vector<8x128xf32>)
  return
}

// -----

func.func @half_a_vreg() {
  // expected-error @below {{vector<8x128xbf16> is not a vreg}}
  %x = arith.constant dense<1.0> : vector<8x128xbf16>
  return
}

// -----

func.func @rolled_for_nothing() {
  %words = arith.constant dense<1.0> : vector<8x128xf32>
  // expected-error @below {{vector<16x128xf32> is not a vreg}}
  %rolled = "tpu.roll_vectors"(%words, %words) : (vector<8x128xf32>, vector<8x128xf32>) -> vector<16x128xf32>
  %power = math.exp %rolled : vector<16x128xf32>
  return
}
