"""The constants of the cost model: least-squares fits to timings of configs on random shapes.

`benchmarks/fit_matmul_cost.py` fits them again.
"""

import dataclasses

from jax_cluster._runtime.hardware import DeviceInfo

_FAST_MEMORY = 4e12  # In bytes a second, between an H100's and an H200's.


@dataclasses.dataclass(frozen=True)
class Rates:
    """The defaults are an H200's.

    Times are in cycles unless named otherwise. A row is 128 bytes of an operand.
    """

    cycles_per_us: float = 1650
    launch_us: float = 1.76
    cluster_launch_us: float = 0.302

    least_step: float = 220  # The latency of a step's wgmmas, however narrow.
    promotion: float = 0.161  # The slowdown from adding up float8 sums, with two consumers.
    power: float = 0.987  # Time for a cycle of the tensor cores' work, at the power limit.

    # These are below the noise of the fit, and come from comparing configs on large products.
    wgmma_rows: float = 6  # A wgmma's fixed cost, as further rows.
    row_energy: float = 0.16  # For loading a row, in cycles of the tensor cores' work.
    column_energy: float = 0.13  # For reading a row of `b` once more from shared memory.
    multicast: float = 0.004  # The slowdown from keeping in step with other blocks.
    short_ring: float = 0.015  # From waiting for every step's wgmmas.
    further_span: float = 0.01  # From a tile too tall for one wgmma.

    delivered_row: float = 0.639  # For TMA to write a row.
    fetched_row: float = 0.722  # And to ask for one.
    straddling_row: float = 1.54  # More, if it lies across two cache lines.
    split_sector_row: float = 2.36  # And more again, if it starts within a sector.
    missing_row: float = 10  # To fill a row past the edge with zeros.
    distinct_row: float = 3.46  # For L2 to serve each SM a row that no SM nearby asks for too.
    distinct_split_sector: float = 0.873  # The share by which that grows for one that starts within a sector.
    missed_sharing: float = 0.373  # The share of common requests that come too far apart to be served once.
    chance_sharing: float = 1.81  # Between clusters that happen to be in one GPC.
    latency: float = 1180  # Of a load from L2, until its slot is free again.
    memory_latency: float = 742  # More, from memory.

    tile: float = 971  # Between one tile's last step and the next one's first.
    exposed_byte: float = 0.0517  # For a consumer to store a byte that cannot wait in registers.
    first_byte: float = 0.03  # Of the first step's operands.
    last_byte: float = 0.035  # Of the last tile's results.
    stored_byte: float = 0.0539  # For L2 to take a byte from each SM.

    memory_bytes_per_us: float = 4.27e6
    written_byte: float = 1.23  # As bytes read.
    reread: float = 0.376  # The further traffic if both operands are read more than once.
    narrow_tile: float = 0.0595  # And if blocks that have drifted apart read single lines of `b`.

    # Of the soft maxima: among a step's bounds, and between the steps, the stores and the memory.
    step_sharpness: float = 12
    sharpness: float = 12

    exchange_us: float = 0.146  # Within a cluster that splits K.
    exchanged_byte: float = 0.0594
    second_kernel_us: float = 1.66
    partial_bytes_per_us: float = 4.92e6

    # These have not been measured on an H200.
    saturating_share: float = 0  # Of the SMs, below which they draw less from memory.
    consumer_us: float = 0  # To start and end each consumer.
    drain_us: float = 0  # For a block that multicasts to wait for its peers' last releases.
    starved_ring: float = 0  # The slowdown if a lone consumer holds two of three slots.
    serial_loading: float = 0  # Of TMA's time and L2's, the share of the shorter that adds to the longer.
    drift: float = 0  # What `missed_sharing` grows by once blocks have more than one tile.
    both_multicast: float = 0  # The share by which L2's time grows if a cluster shares both operands.


H200_RATES = Rates()
H100_RATES = Rates(
    launch_us=1.6,
    cluster_launch_us=0.0742,
    least_step=178,
    delivered_row=0.233,
    fetched_row=0.759,
    straddling_row=1.43,
    split_sector_row=2.12,
    missing_row=13.1,
    distinct_row=3.06,
    distinct_split_sector=0.00622,
    missed_sharing=0.325,
    chance_sharing=1.1,
    latency=1340,
    memory_latency=200,  # Least squares gives 580, which predicts times better and picks worse configs.
    tile=363,
    exposed_byte=0.0238,
    first_byte=0.0304,
    last_byte=0.0279,
    stored_byte=0.0268,
    memory_bytes_per_us=3.26e6,
    saturating_share=0.75,  # From thin products, which take 1.2 times as long on 64 SMs as on 128.
    written_byte=1.39,
    reread=0.112,
    narrow_tile=0.00919,
    step_sharpness=11,
    sharpness=3.97,
    exchange_us=0.0273,
    exchanged_byte=0.0494,
    second_kernel_us=1,
    partial_bytes_per_us=3.01e6,
    consumer_us=0.191,
    drain_us=0.254,
    starved_ring=0.15,
    serial_loading=0.545,
    drift=0.269,
    both_multicast=0.26,
)
# On any card, for grouped and quantised products, whose own constants were measured against these.
REFERENCE_RATES = H200_RATES


def rates_for(device: DeviceInfo) -> Rates:
    """Those of the card whose memory is more like this one's. The two have the same SMs."""
    return H200_RATES if has_fast_memory(device) else H100_RATES


def has_fast_memory(device: DeviceInfo) -> bool:
    return device.memory_bandwidth > _FAST_MEMORY
