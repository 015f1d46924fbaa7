// RUN: smalti-opt %s --split-input-file --cost-annotate --verify-diagnostics

// expected-warning @+1 {{large needs about 32.0 MiB of VMEM, over its limit of 16.0 MiB on v5e}}
func.func @large(%x: memref<4096x2048xf32, #tpu.memory_space<vmem>>) {
  return
}

// -----

// expected-warning @+1 {{trips=kernel-diagnostics.mlir:16=N}}
func.func @unknown_trips(%table: memref<1xi32, #tpu.memory_space<smem>>) {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %count = memref.load %table[%c0] : memref<1xi32, #tpu.memory_space<smem>>
  scf.for %i = %zero to %count step %one : i32 {
  }
  return
}

// -----

// expected-error @+1 {{window_params has 0 entries for 1 inputs and outputs}}
func.func @too_few_windows(%x: memref<8x128xf32, #tpu.memory_space<vmem>>) attributes {window_params = []} {
  return
}

// -----

func.func @bad_layout(%x: memref<8x128xf32, #tpu.memory_space<vmem>>) {
  // expected-error @+1 {{cannot have the layout 16,{0,0},(16,128)}}
  %zeros = arith.constant {smalti.out_layout = ["16,{0,0},(16,128)"]} dense<0.0> : vector<8x128xf32>
  return
}

// -----

func.func @unstructured(%x: memref<8x128xf32, #tpu.memory_space<vmem>>) {
  // expected-error @+1 {{write its branches and loops with the scf dialect}}
  cf.br ^end
^end:
  return
}
