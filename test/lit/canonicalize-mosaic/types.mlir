// RUN: smalti-opt %s --canonicalize-mosaic=target=v5e | FileCheck %s --check-prefixes=CHECK,V5
// RUN: smalti-opt %s --canonicalize-mosaic=hardware-generation=6 | FileCheck %s --check-prefixes=CHECK,V6

// CHECK-LABEL: func.func @bf16_arithmetic
// V5:          %[[WIDE:.*]] = arith.extf %{{.*}} to vector<16x128xf32>
// V5:          %[[SUM:.*]] = arith.addf %[[WIDE]], %{{.*}} : vector<16x128xf32>
// V5:          arith.truncf %[[SUM]]
// V6-NOT:      arith.extf
// V6:          arith.addf %{{.*}} : vector<16x128xbf16>
func.func @bf16_arithmetic(%x: vector<16x128xbf16>) -> vector<16x128xbf16> {
  %sum = arith.addf %x, %x : vector<16x128xbf16>
  return %sum : vector<16x128xbf16>
}

// CHECK-LABEL: func.func @unsigned_bytes
// CHECK:       arith.extui %{{.*}} to vector<32x128xi32>
// CHECK:       %[[QUOTIENT:.*]] = arith.divui %{{.*}} : vector<32x128xi32>
// CHECK:       arith.trunci %[[QUOTIENT]]
func.func @unsigned_bytes(%x: vector<32x128xi8>, %y: vector<32x128xi8>) -> vector<32x128xi8> {
  %quotient = arith.divui %x, %y : vector<32x128xi8>
  return %quotient : vector<32x128xi8>
}

// CHECK-LABEL: func.func @f16_by_its_bits
// CHECK:       arith.bitcast %{{.*}} to vector<16x128xi16>
// CHECK-NOT:   arith.extf
// CHECK:       return
func.func @f16_by_its_bits(%x: vector<16x128xf16>) -> vector<16x128xf32> {
  %wide = arith.extf %x : vector<16x128xf16> to vector<16x128xf32>
  return %wide : vector<16x128xf32>
}

// CHECK-LABEL: func.func @saturating_cast
// CHECK:       arith.maximumf
// CHECK:       arith.minimumf
// CHECK:       tpu.fptosi
// CHECK:       arith.trunci
func.func @saturating_cast(%x: vector<32x128xf32>) -> vector<32x128xi8> {
  %bytes = arith.fptosi %x : vector<32x128xf32> to vector<32x128xi8>
  return %bytes : vector<32x128xi8>
}

// CHECK-LABEL: func.func @choosing_masks
// CHECK-NOT:   arith.select
// CHECK:       arith.ori
func.func @choosing_masks(%a: vector<8x128xi1>, %b: vector<8x128xi1>, %c: vector<8x128xi1>) -> vector<8x128xi1> {
  %chosen = arith.select %a, %b, %c : vector<8x128xi1>, vector<8x128xi1>
  return %chosen : vector<8x128xi1>
}

// CHECK-LABEL: func.func @narrow_table
// CHECK:       %[[WORDS:.*]] = arith.constant dense<[16256, 49152]> : vector<2xi32>
// CHECK:       arith.trunci %[[WORDS]]
func.func @narrow_table() -> vector<2xbf16> {
  %table = arith.constant dense<[1.0, -2.0]> : vector<2xbf16>
  return %table : vector<2xbf16>
}
