// RUN: smalti-opt %s --load-pass-plugin %S/Inputs/rules.py --cost-annotate --verify-diagnostics | FileCheck %s
// RUN: smalti-opt %s --load-pass-plugin %S/Inputs/rules.py --cost-annotate=target=a100 | FileCheck %s --check-prefixes=GPU,CHECK

// GPU: target = "a100"
// CHECK: @solve{{.*}}smalti.cost = {bytes_accessed = 64 : i64, flops = 512 : i64
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %y = stablehlo.custom_call @solve(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
