// RUN: smalti-opt %s --assign-layouts --split-input-file | FileCheck %s
// RUN: smalti-opt %s --assign-layouts --assign-layouts --split-input-file | FileCheck %s

// An argument has the layout that pads least. Narrow types pack rows, and few rows get low tiles.
// CHECK-LABEL: module @defaults
// CHECK: tensor<256x256xf32> {smalti.layout = "{1,0:T(8,128)}"}
// CHECK-SAME: tensor<2048x16xf32> {smalti.layout = "{0,1:T(8,128)}"}
// CHECK-SAME: tensor<1x2048xbf16> {smalti.layout = "{1,0:T(2,128)(2,1)}"}
// CHECK-SAME: tensor<4x8192xi32> {smalti.layout = "{1,0:T(4,128)}"}
// CHECK-SAME: tensor<2048xbf16> {smalti.layout = "{0:T(1024)(128)(2,1)}"}
// CHECK-SAME: tensor<f32> {smalti.layout = "{:T(128)}"}
module @defaults {
  func.func @main(%a: tensor<256x256xf32>, %b: tensor<2048x16xf32>, %c: tensor<1x2048xbf16>, %d: tensor<4x8192xi32>,
                  %e: tensor<2048xbf16>, %f: tensor<f32>) {
    return
  }
}

// -----

// A transpose that feeds a dot is a bitcast.
// CHECK-LABEL: module @transposed_operand
// CHECK-NOT: smalti.copies
// CHECK: stablehlo.transpose {{.*}}smalti.layouts = ["{0,1:T(8,128)}"]
// CHECK-NOT: smalti.copies
module @transposed_operand {
  func.func @main(%x: tensor<256x256xf32>) -> tensor<256x256xf32> {
    %t = stablehlo.transpose %x, dims = [1, 0] : (tensor<256x256xf32>) -> tensor<256x256xf32>
    %y = stablehlo.dot_general %t, %x, contracting_dims = [1] x [0] : (tensor<256x256xf32>, tensor<256x256xf32>) -> tensor<256x256xf32>
    return %y : tensor<256x256xf32>
  }
}

// -----

// A custom call fixes the layouts of its operands and results, which here are not the defaults.
// CHECK-LABEL: module @custom_call
// CHECK: stablehlo.custom_call
// CHECK-SAME: smalti.copies = ["f32[2048,64]{0,1:T(8,128)} -> f32[2048,64]{1,0:T(8,128)}",
// CHECK-SAME: "f32[2048,64]{1,0:T(8,128)} -> f32[2048,64]{0,1:T(8,128)}"]
module @custom_call {
  func.func @main(%x: tensor<2048x64xf32>) -> tensor<2048x64xf32> {
    %y = stablehlo.custom_call @kernel(%x) {operand_layouts = [dense<[1, 0]> : tensor<2xindex>], result_layouts = [dense<[1, 0]> : tensor<2xindex>]} : (tensor<2048x64xf32>) -> tensor<2048x64xf32>
    return %y : tensor<2048x64xf32>
  }
}

// -----

// JAX's layouts for arguments and results take the place of the defaults.
// CHECK-LABEL: module @formats
// CHECK-NOT: smalti.copies
module @formats {
  func.func @main(%x: tensor<2048x64xf32> {mhlo.layout_mode = "{1,0}"}) -> (tensor<2048x64xf32> {mhlo.layout_mode = "auto"}) {
    %y = stablehlo.custom_call @kernel(%x) {operand_layouts = [dense<[1, 0]> : tensor<2xindex>], result_layouts = [dense<[1, 0]> : tensor<2xindex>]} : (tensor<2048x64xf32>) -> tensor<2048x64xf32>
    return %y : tensor<2048x64xf32>
  }
}

// -----

// A convolution has its batch and features in the tiles, and passes that on. Its image is rounded as it is copied.
// CHECK-LABEL: module @convolution
// CHECK: stablehlo.convolution
// CHECK-SAME: smalti.copies = ["f32[8,128,16,128]{3,2,1,0:T(8,128)} -> f32[8,128,16,128]{1,0,3,2:T(8,128)(2,1)}",
// CHECK-SAME: smalti.layouts = ["{1,0,3,2:T(8,128)}"]
// CHECK: stablehlo.tanh {{.*}}smalti.layouts = ["{1,0,3,2:T(8,128)}"]
module @convolution {
  func.func @main(%x: tensor<8x128x16x128xf32>, %w: tensor<128x128x1x1xf32>) -> tensor<8x128x16x128xf32> {
    %y = stablehlo.convolution(%x, %w) dim_numbers = [b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1], window = {} {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (tensor<8x128x16x128xf32>, tensor<128x128x1x1xf32>) -> tensor<8x128x16x128xf32>
    %z = stablehlo.tanh %y : tensor<8x128x16x128xf32>
    return %z : tensor<8x128x16x128xf32>
  }
}

// -----

// Merging whole tiles moves nothing, and merging rows into lanes does.
// CHECK-LABEL: module @reshapes
// CHECK-NOT: smalti.copies
// CHECK: stablehlo.reshape {{.*}} -> tensor<64x256xf32>
// CHECK: stablehlo.reshape {{.*}}smalti.copies = ["f32[8,8,256]{2,1,0:T(8,128)} -> f32[8,2048]{1,0:T(8,128)}"]
module @reshapes {
  func.func @main(%x: tensor<8x8x256xf32> {jax.buffer_donor = true}) -> (tensor<64x256xf32>, tensor<8x2048xf32>) {
    %rows = stablehlo.reshape %x : (tensor<8x8x256xf32>) -> tensor<64x256xf32>
    %lanes = stablehlo.reshape %x : (tensor<8x8x256xf32>) -> tensor<8x2048xf32>
    return %rows, %lanes : tensor<64x256xf32>, tensor<8x2048xf32>
  }
}

// -----

// A layout that is already there stays, and the copies follow from it.
// CHECK-LABEL: module @given
// CHECK: stablehlo.tanh {{.*}}smalti.copies{{.*}}smalti.layouts = ["{0,1:T(8,128)}"]
module @given {
  func.func @main(%x: tensor<256x256xf32>) -> tensor<256x256xf32> {
    %y = stablehlo.tanh %x {smalti.layouts = ["{0,1}"]} : tensor<256x256xf32>
    return %y : tensor<256x256xf32>
  }
}
