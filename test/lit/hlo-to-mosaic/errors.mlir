// RUN: smalti-opt %s --hlo-to-mosaic --split-input-file --verify-diagnostics

// expected-error @+1 {{a kernel's arguments are refs, not tensors}}
func.func @a_whole_program(%x: tensor<8xf32>) -> tensor<8xf32> {
  return %x : tensor<8xf32>
}

// -----

func.func @no_rule() {
  %x = stablehlo.constant dense<1.0> : tensor<8x8xf32>
  // expected-error @+1 {{'stablehlo.cholesky' is not supported}}
  %root = stablehlo.cholesky %x : tensor<8x8xf32>
  return
}

// -----

func.func @too_wide() {
  // expected-error @+1 {{a kernel cannot hold values of type f64}}
  %x = stablehlo.constant dense<1.0> : tensor<8xf64>
  return
}

// -----

func.func @empty() {
  // expected-error @+1 {{needs a static shape that is not empty}}
  %x = stablehlo.iota dim = 0 : tensor<0xi32>
  return
}

// -----

func.func @cast_to_another_shape(%vector: vector<8x128xf32>) {
  // expected-error @+1 {{must keep the shape and the element type}}
  %x = builtin.unrealized_conversion_cast %vector : vector<8x128xf32> to tensor<1024xf32>
  return
}

// -----

func.func @no_such_operand_type() {
  %x = stablehlo.constant dense<2> : tensor<8xi32>
  // expected-error @+1 {{there is no rewrite for operands of type i32}}
  %power = stablehlo.power %x, %x : tensor<8xi32>
  return
}

// -----

func.func @unusual_reduction() {
  %x = stablehlo.constant dense<2.0> : tensor<8xf32>
  %one = stablehlo.constant dense<1.0> : tensor<f32>
  // expected-error @+1 {{the body must be one of add, maximum, minimum}}
  %product = stablehlo.reduce(%x init: %one) applies stablehlo.multiply across dimensions = [0]
    : (tensor<8xf32>, tensor<f32>) -> tensor<f32>
  return
}
