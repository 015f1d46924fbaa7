// RUN: smalti-opt %s --assign-layouts --split-input-file --verify-diagnostics

func.func @main(%x: tensor<8x8xf32>) -> tensor<8x8xf32> {
  // expected-error @+1 {{'{0,0}' is not a layout}}
  %y = stablehlo.tanh %x {smalti.layouts = ["{0,0}"]} : tensor<8x8xf32>
  return %y : tensor<8x8xf32>
}

// -----

func.func @main(%x: tensor<8x8xf32>) -> tensor<8x8xf32> {
  // expected-error @+1 {{smalti.layouts must list one layout for each result}}
  %y = stablehlo.tanh %x {smalti.layouts = "{1,0}"} : tensor<8x8xf32>
  return %y : tensor<8x8xf32>
}

// -----

// expected-error @+1 {{has 1 dimensions, and its array has 2}}
func.func @main(%x: tensor<8x8xf32> {smalti.layout = "{0}"}) -> tensor<8x8xf32> {
  return %x : tensor<8x8xf32>
}

// -----

// expected-error @+1 {{this is a kernel}}
func.func @main(%x: memref<8x128xf32>) {
  return
}
