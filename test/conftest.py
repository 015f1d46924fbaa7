"""Sets up every test: no accelerator, no network, and repeatable property tests."""

import os

import hypothesis

# Without these, an installed libtpu asks the cloud's metadata server which machine it is on.
os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="8",
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
)
# Tests run side by side, one on each core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

hypothesis.settings.register_profile("smalti", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("smalti")
