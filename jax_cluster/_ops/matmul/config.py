"""How a product is cut into tiles and spread over the chip."""

import dataclasses

TALLEST_TILE = 384
TILE_WIDTHS = (64, 128, 192, 256)

_ALLOWED = {
    "tile_m": (range(8, TALLEST_TILE + 1, 8), f"a multiple of 8 up to {TALLEST_TILE}"),
    "tile_n": (TILE_WIDTHS, "64, 128, 192 or 256"),
    "stages": (range(2, 33), "None or from 2 to 32"),
    "cluster_m": ((1, 2, 4), "1, 2 or 4"),
    "cluster_n": ((1, 2, 4), "1, 2 or 4"),
    "cluster_k": (range(1, 9), "from 1 to 8"),
    "split_k": (range(1, 1025), "from 1 to 1024"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MatmulConfig:
    """Overrides the choice that `matmul` and `gated_matmul` make from the shapes and the device.

    Attributes:
      tile_m: Rows of the output that a block computes at a time: a multiple of 8, at most 384.
      tile_n: Its columns: 64, 128, 192 or 256.
      stages: Slots of the ring buffer in shared memory. None takes as many as are useful and fit.
      cluster_m: 1, 2 or 4 blocks with neighbouring rows, each of which fetches part of `b`'s tile for all.
      cluster_n: Likewise blocks with neighbouring columns, which share `a`'s tile.
      cluster_k: Blocks of a cluster that divide K, and add up through each other's shared memory.
      split_k: Parts of K whose float32 sums go to global memory, for a second kernel to add up.
    """

    tile_m: int = 128
    tile_n: int = 128
    stages: int | None = None
    cluster_m: int = 1
    cluster_n: int = 1
    cluster_k: int = 1
    split_k: int = 1

    def __post_init__(self) -> None:
        for name, (allowed, description) in _ALLOWED.items():
            value = getattr(self, name)
            if name == "stages" and value is None:
                continue
            if not isinstance(value, int) or isinstance(value, bool):
                raise TypeError(f"MatmulConfig.{name} must be an int, {description}; got {value!r}")
            if value not in allowed:
                raise ValueError(f"MatmulConfig.{name} must be {description}; got {value}")
