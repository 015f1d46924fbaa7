// RUN: smalti-opt %s --extract-kernels --split-input-file --verify-diagnostics
// RUN: smalti-opt %s --lower-kernels=pipeline=cse --split-input-file --verify-diagnostics

// expected-error @+1 {{the module has no tpu_custom_call}}
module {
  func.func @main() {
    stablehlo.custom_call @something_else() : () -> ()
    return
  }
}

// -----

func.func @main() {
  // expected-error @+1 {{cannot read the kernel: it has no backend_config string}}
  stablehlo.custom_call @tpu_custom_call() : () -> ()
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{its backend_config is not JSON}}
  stablehlo.custom_call @tpu_custom_call() {backend_config = "{"} : () -> ()
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{its backend_config has no custom_call_config.body}}
  stablehlo.custom_call @tpu_custom_call() {backend_config = "[]"} : () -> ()
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{its body is not base64}}
  stablehlo.custom_call @tpu_custom_call() {backend_config = "{\"custom_call_config\": {\"body\": \"?\"}}"} : () -> ()
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{its body is not a Mosaic module that this jaxlib can read}}
  stablehlo.custom_call @tpu_custom_call() {backend_config = "{\"custom_call_config\": {\"body\": \"TUzvUgFN\"}}"}
    : () -> ()
  return
}
