"""An MPI program that checks every byte, and that the bytes went through the RDMA device."""

import glob
import random
from pathlib import Path

from mpi4py import MPI

# Inline, eager, several packets, and rendezvous.
SIZES: list[int] = [0, 1, 100, 4096, 9000, 70_001, 1 << 20]


def message(sender: int, size: int) -> bytes:
    return random.Random(f"{sender} {size}").randbytes(size)


def bytes_received() -> int:
    """What the port's counters say. InfiniBand counts words of four bytes."""
    port = "/sys/class/infiniband/*/ports/1"
    counters = [(f"{port}/counters/port_rcv_data", 4), (f"{port}/hw_counters/rx_bytes", 1)]
    return sum(int(Path(file).read_text()) * unit for name, unit in counters for file in glob.glob(name))


def check(holds: bool, fault: str) -> None:
    if not holds:
        print(fault, flush=True)
        MPI.COMM_WORLD.Abort(1)


def main() -> None:
    world = MPI.COMM_WORLD
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    for size in SIZES:
        arrived = bytearray(size)
        world.Sendrecv(message(world.rank, size), after, recvbuf=arrived, source=before)
        check(arrived == message(before, size), f"a message of {size} bytes arrived changed")
        gathered = bytearray(size * world.size)
        world.Allgather(message(world.rank, size), gathered)
        expected = b"".join(message(rank, size) for rank in range(world.size))
        check(gathered == expected, f"an allgather of {size} bytes arrived changed")
    check(bytes_received() >= sum(SIZES) * world.size, "the data took another way than the device")
    world.Barrier()
    if world.rank == 0:
        print("every byte arrived", flush=True)


main()
