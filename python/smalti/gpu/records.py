"""The inputs and results of the GPU models."""

import dataclasses
import operator
import re

_BYTES = {"f64": 8, "f32": 4, "i32": 4, "f16": 2, "bf16": 2, "i16": 2, "f8": 1, "i8": 1, "f4": 0.5}
_SPELLINGS = {"half": "f16", "float": "f32", "double": "f64", "tf32": "f32"}


def dtype_name(dtype: object) -> str:
    """Returns the short name of a dtype of NumPy, JAX, torch, Triton or MLIR, such as "bf16" or "i8"."""
    text = str(getattr(dtype, "__name__", dtype)).lower().rpartition(".")[2]
    parts = re.match(r"(b?)(?:(float|fp|f)|u?(?:int|i))(\d+)", text)
    name = f"{parts[1]}{'f' if parts[2] else 'i'}{parts[3]}" if parts else _SPELLINGS.get(text)
    if name is None or name not in _BYTES:
        raise ValueError(f"the GPU models do not know the type {dtype!r}; they know {', '.join(_BYTES)}")
    return name


def _check_sizes(record: object, names: tuple[str, ...], least: int) -> None:
    """Validates these fields of a frozen record, and converts them to Python integers."""
    for name in names:
        size = getattr(record, name)
        if not hasattr(size, "__index__") or size < least:
            raise ValueError(f"{name} must be an integer of at least {least}, not {size!r}")
        object.__setattr__(record, name, operator.index(size))


@dataclasses.dataclass(frozen=True)
class Matmul:
    """`batch` matmuls of an m by k and a k by n matrix.

    Attributes:
        tensor_cores: False where f32 must be multiplied at full precision.
        output_bytes: The bytes that one matmul writes. By default m by n elements of `dtype`.
    """

    m: int
    n: int
    k: int
    dtype: str = "f16"
    batch: int = 1
    tensor_cores: bool = True
    output_bytes: int | None = None

    def __post_init__(self) -> None:
        _check_sizes(self, ("m", "n", "k", "batch"), 0)
        object.__setattr__(self, "dtype", dtype_name(self.dtype))

    @property
    def element_bytes(self) -> float:
        return element_bytes(self.dtype)


def element_bytes(dtype: object) -> float:
    """Returns the size of one element of a dtype."""
    return _BYTES[dtype_name(dtype)]


@dataclasses.dataclass(frozen=True)
class Blocking:
    """The tile sizes and launch options of a matmul kernel.

    `group_m` rows of output tiles are visited together, column by column, so that they share reads in L2.
    """

    block_m: int
    block_n: int
    block_k: int
    num_warps: int = 4
    num_stages: int = 3
    split_k: int = 1
    group_m: int = 8

    def __post_init__(self) -> None:
        _check_sizes(self, ("block_m", "block_n", "block_k", "num_warps", "split_k", "group_m"), 1)
        _check_sizes(self, ("num_stages",), 0)

    def shared_memory_bytes(self, element_bytes: float) -> int:
        """Returns the shared memory that one CTA needs for its input tiles, over all stages."""
        return int((self.block_m + self.block_n) * self.block_k * max(self.num_stages, 1) * element_bytes)


@dataclasses.dataclass
class Config:
    """Stands in for `triton.Config` where Triton is not installed."""

    kwargs: dict[str, object]
    num_warps: int = 4
    num_stages: int = 3

    def all_kwargs(self) -> dict[str, object]:
        """Returns the kernel's keyword arguments with `num_warps` and `num_stages`, as Triton's method does."""
        return {**self.kwargs, "num_warps": self.num_warps, "num_stages": self.num_stages}


@dataclasses.dataclass(frozen=True)
class Breakdown:
    """A predicted time and its parts, in milliseconds. The parts overlap, so they do not sum to `ms`.

    Attributes:
        ms: Infinite for a configuration that the default model expects not to launch.
        bound: "compute", "shared memory", "latency", "L2", "DRAM" or "launch"; or why it cannot launch.
        compute_ms: The busiest SM's time.
        resident: How many CTAs share an SM. The classic model has neither this nor `waves`.
    """

    model: str
    ms: float
    bound: str
    compute_ms: float = 0
    load_ms: float = 0
    store_ms: float = 0
    launch_ms: float = 0
    dram_bytes: float = 0
    l2_bytes: float = 0
    ctas: int = 0
    resident: int | None = None
    waves: int | None = None

    def __str__(self) -> str:
        parts = {"compute": self.compute_ms, "load": self.load_ms, "store": self.store_ms, "launch": self.launch_ms}
        times = ", ".join(f"{name} {ms:.3g}" for name, ms in parts.items() if ms)
        text = f"{self.ms:.3g} ms, bound by {self.bound}"
        if times:
            text += f" ({times}); {self.ctas} CTAs"
            if self.waves:
                text += f" in {self.waves} wave(s), {self.resident} to an SM"
        return text
