"""`smalti targets`: lists the known TPUs and GPUs."""

import argparse
import dataclasses

from smalti.gpu import DEVICES
from smalti.report.terminal import figure, show, table
from smalti.targets import DEFAULT_TARGET, TARGETS
from smalti_tools.cli import flags
from smalti_tools.console import write_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print every property of each chip, as JSON")
    flags.add_plugins(parser)


def main(arguments: argparse.Namespace) -> None:
    if arguments.json:
        chips = {
            "tpus": [dataclasses.asdict(chip) for chip in TARGETS.values()],
            "gpus": [dataclasses.asdict(device) for device in DEVICES.values()],
        }
        write_json("-", {"schema": "smalti-targets", "version": 1, **chips})
        return
    headings = "cores", "bf16\nTFLOP/s", "int8\nTOP/s", "HBM\nGB", "HBM\nGB/s", "VMEM\nMiB", "VMEM per\nkernel, MiB"
    tpus = table("TPU", *map(figure, headings))
    for name, chip in TARGETS.items():
        rates = chip.bf16_flops_per_second / 1e12, chip.int8_flops_per_second / 1e12
        memory = chip.hbm_bytes / 1e9, chip.hbm_bytes_per_second / 1e9, chip.vmem_bytes >> 20
        label = f"{name} (default)" if name == DEFAULT_TARGET else name
        tpus.add_row(label, *map(_rounded, (chip.cores, *rates, *memory, chip.scoped_vmem_bytes >> 20)))
    gpus = table("GPU\n(report only)", *map(figure, ("SMs", "16-bit\nTFLOP/s", "DRAM\nGB", "DRAM\nGB/s", "L2\nMiB")))
    for name, device in DEVICES.items():
        memory = device.dram_bytes / 1e9, device.dram_gbps, device.l2_bytes >> 20
        gpus.add_row(name, *map(_rounded, (device.sms, device.tensor_tflops, *memory)))
    show(tpus, "", gpus)


def _rounded(number: float) -> str:
    return f"{number:.0f}" if number else "-"
