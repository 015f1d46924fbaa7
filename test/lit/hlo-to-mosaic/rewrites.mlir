// RUN: smalti-opt %s --hlo-to-mosaic | FileCheck %s

// CHECK-LABEL: func.func @elementwise
// CHECK-SAME:    (%[[X:.*]]: vector<8x128xf32>)
// CHECK-NEXT:    %[[EXP:.*]] = math.exp %[[X]]
// CHECK-NEXT:    %[[SUM:.*]] = arith.addf %[[EXP]], %[[X]]
// CHECK-NEXT:    return %[[SUM]]
func.func @elementwise(%vector: vector<8x128xf32>) -> vector<8x128xf32> {
  %x = builtin.unrealized_conversion_cast %vector : vector<8x128xf32> to tensor<8x128xf32>
  %exp = stablehlo.exponential %x : tensor<8x128xf32>
  %sum = stablehlo.add %exp, %x : tensor<8x128xf32>
  %result = builtin.unrealized_conversion_cast %sum : tensor<8x128xf32> to vector<8x128xf32>
  return %result : vector<8x128xf32>
}

// Signedness moves from the type to the op.
// CHECK-LABEL: func.func @unsigned
// CHECK-NEXT:    arith.divui
// CHECK-NEXT:    arith.cmpi ult
func.func @unsigned(%vector: vector<8x128xi32>) -> vector<8x128xi1> {
  %x = builtin.unrealized_conversion_cast %vector : vector<8x128xi32> to tensor<8x128xui32>
  %quotient = stablehlo.divide %x, %x : tensor<8x128xui32>
  %less = stablehlo.compare LT, %quotient, %x : (tensor<8x128xui32>, tensor<8x128xui32>) -> tensor<8x128xi1>
  %result = builtin.unrealized_conversion_cast %less : tensor<8x128xi1> to vector<8x128xi1>
  return %result : vector<8x128xi1>
}

// CHECK-LABEL: func.func @reduce_and_broadcast
// CHECK:         %[[MAX:.*]] = vector.multi_reduction <maximumf>, {{.*}} [1] : vector<8x128xf32> to vector<8xf32>
// CHECK-NEXT:    %[[COLUMN:.*]] = vector.shape_cast %[[MAX]] : vector<8xf32> to vector<8x1xf32>
// CHECK-NEXT:    vector.broadcast %[[COLUMN]] : vector<8x1xf32> to vector<8x128xf32>
func.func @reduce_and_broadcast(%vector: vector<8x128xf32>) -> vector<8x128xf32> {
  %x = builtin.unrealized_conversion_cast %vector : vector<8x128xf32> to tensor<8x128xf32>
  %lowest = stablehlo.constant dense<0xFF800000> : tensor<f32>
  %max = stablehlo.reduce(%x init: %lowest) applies stablehlo.maximum across dimensions = [1]
    : (tensor<8x128xf32>, tensor<f32>) -> tensor<8xf32>
  %wide = stablehlo.broadcast_in_dim %max, dims = [0] : (tensor<8xf32>) -> tensor<8x128xf32>
  %result = builtin.unrealized_conversion_cast %wide : tensor<8x128xf32> to vector<8x128xf32>
  return %result : vector<8x128xf32>
}

// CHECK-LABEL: func.func @dot
// CHECK-SAME:    (%[[X:.*]]: vector<8x128xf32>)
// CHECK-NEXT:    %[[RIGHT:.*]] = tpu.transpose %[[X]], [1, 0]
// CHECK-NEXT:    %[[ZERO:.*]] = arith.constant dense<0.000000e+00> : vector<8x8xf32>
// CHECK-NEXT:    tpu.matmul %[[X]], %[[RIGHT]], %[[ZERO]] {{.*}}fp32
func.func @dot(%vector: vector<8x128xf32>) -> vector<8x8xf32> {
  %x = builtin.unrealized_conversion_cast %vector : vector<8x128xf32> to tensor<8x128xf32>
  %product = stablehlo.dot_general %x, %x, contracting_dims = [1] x [1], precision = [HIGHEST, HIGHEST]
    : (tensor<8x128xf32>, tensor<8x128xf32>) -> tensor<8x8xf32>
  %result = builtin.unrealized_conversion_cast %product : tensor<8x8xf32> to vector<8x8xf32>
  return %result : vector<8x8xf32>
}

// CHECK-LABEL: func.func @carried
// CHECK:         scf.for {{.*}} -> (vector<8x128xf32>)
// CHECK-NEXT:      arith.mulf
func.func @carried(%vector: vector<8x128xf32>, %low: i32, %high: i32, %step: i32) -> vector<8x128xf32> {
  %x = builtin.unrealized_conversion_cast %vector : vector<8x128xf32> to tensor<8x128xf32>
  %power = scf.for %i = %low to %high step %step iter_args(%so_far = %x) -> tensor<8x128xf32> : i32 {
    %next = stablehlo.multiply %so_far, %x : tensor<8x128xf32>
    scf.yield %next : tensor<8x128xf32>
  }
  %result = builtin.unrealized_conversion_cast %power : tensor<8x128xf32> to vector<8x128xf32>
  return %result : vector<8x128xf32>
}
