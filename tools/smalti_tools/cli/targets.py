"""`smalti targets`."""

import argparse
import dataclasses
import json

from rich import box
from rich.console import Console
from rich.table import Table

from smalti.targets import DEFAULT_TARGET, TARGETS


def main(arguments: argparse.Namespace) -> None:
    if arguments.json:
        print(json.dumps({name: dataclasses.asdict(chip) for name, chip in TARGETS.items()}, indent=2))
        return
    table = Table("TPU", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in ("Cores", "bf16\nTFLOP/s", "int8\nTOP/s", "HBM\nGB", "HBM\nGB/s", "VMEM\nMiB", "Kernel's\nMiB"):
        table.add_column(heading, justify="right")
    for name, chip in TARGETS.items():
        figures = (
            chip.cores,
            chip.bf16_flops_per_second / 1e12,
            chip.int8_flops_per_second / 1e12,
            chip.hbm_bytes / 1e9,
            chip.hbm_bytes_per_second / 1e9,
            chip.vmem_bytes >> 20,
            chip.scoped_vmem_bytes >> 20,
        )
        label = f"{name} (default)" if name == DEFAULT_TARGET else name
        table.add_row(label, *(f"{figure:.0f}" if figure else "-" for figure in figures))
    Console().print(table)
