// RUN: smalti-opt %s --cost-annotate --split-input-file --verify-diagnostics

// expected-error @+1 {{the module has no function to cost}}
module {}

// -----

// expected-error @+1 {{tensor<?xf32> has a dynamic shape, and costs need static ones}}
func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
  return %x : tensor<?xf32>
}

// -----

func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @+1 {{the function calls itself, so its cost has no bound}}
  %y = call @main(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

// expected-error @+1 {{the function has several blocks}}
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  cf.br ^next
^next:
  return %x : tensor<8xf32>
}

// -----

// expected-error @+1 {{smalti.value of argument 0 must be dense<...> : tensor<8xi32>}}
func.func @main(%x: tensor<8xi32> {smalti.value = dense<1> : tensor<4xi32>}) -> tensor<8xi32> {
  return %x : tensor<8xi32>
}

// -----

func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @+1 {{it has no field flop}}
  %y = stablehlo.custom_call @solve(%x) {smalti.given_cost = {flop = 1}} : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @+1 {{flops must be a number from 0 up}}
  %y = stablehlo.custom_call @solve(%x) {smalti.given_cost = {flops = -1}} : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @+1 {{cannot read the kernel}}
  %y = stablehlo.custom_call @tpu_custom_call(%x) {backend_config = "{}"} : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
