"""Times all-reduces on the slow-link bed, and checks their results. docs/benchmarking.md has the method."""

import argparse
import ctypes
import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

# One way, in ns. The first is the bed with no delay, and the second that of the targets.
DELAYS = (0, 1000, 2000)


@dataclass(frozen=True)
class Bed:
    allfold: str
    folder: Path

    def run(self, ranks: int, flags: str, algorithm: str = "", /, **variables: object) -> list[float]:
        """The µs of `allfold bench` for each size. It fails if an element is wrong, or if not that algorithm has run."""
        command = ["timeout", "60", self.allfold, "bench", "--json", "--out-of-place-only", *flags.split()]
        with tempfile.TemporaryDirectory() as libraries:
            Path(libraries, "libcuda-real.so").symlink_to(real_driver())
            for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
                Path(libraries, name).symlink_to(self.folder.resolve() / "driver.so")
            # The port only names the job.
            job = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_PORT": os.getpid() % 60000}
            bed = {"LD_LIBRARY_PATH": libraries, "SLOW_LINK_KERNELS": self.folder, "NCCL_SOCKET_IFNAME": "lo"}

            def start(rank: int) -> subprocess.Popen[bytes]:
                own = {name: str(value) for name, value in (job | bed | variables | {"RANK": rank}).items()}
                return subprocess.Popen(command, env=os.environ | own, stdout=subprocess.PIPE)

            children = [start(rank) for rank in range(ranks)]
            outputs = [child.communicate()[0] for child in children]
        if any(child.returncode for child in children):
            raise RuntimeError(f"{command} has failed with {variables}")
        results = [it["out_of_place"] for it in json.loads(outputs[0])["rows"]]
        if algorithm and any(it["choice"]["algorithm"] != algorithm for it in results):
            raise RuntimeError(f"{command} has not run {algorithm}")
        return [it["time_us"] for it in results]

    def at_each_delay(self, ranks: int, flags: str, **variables: object) -> list[float]:
        return [self.run(ranks, flags, SLOW_LINK_NANOSECONDS=delay, **variables)[0] for delay in DELAYS]


def real_driver() -> str:
    ctypes.CDLL("libcuda.so.1")
    return next(word for word in Path("/proc/self/maps").read_text().split() if "/libcuda.so" in word)


def row(*cells: object) -> None:
    print("|", " | ".join(f"{it:.2f}" if isinstance(it, float) else str(it) for it in cells), "|", flush=True)


def rates(beds: list[Bed], name: str, flags: str = "", **variables: object) -> None:
    """The bus bandwidth of 256 MiB for each block. With more ranks the GPU's memory would be the bound."""
    for blocks in (4, 8, 16, 32):
        ranks = max(2, 32 // blocks)
        work = f"--sizes 256M --rounds 3 --iters 3 -w 1 {flags}"
        times = beds[0].at_each_delay(ranks, work, NCCL_MAX_CTAS=blocks, **variables)
        times += [
            it.run(ranks, work, SLOW_LINK_NANOSECONDS=DELAYS[1], NCCL_MAX_CTAS=blocks, **variables)[0]
            for it in beds[1:]
        ]
        speeds = [(256 << 20) * 2 * (ranks - 1) / ranks / blocks / time / 1e3 for time in times]
        row(name, blocks, ranks, *speeds[:3], speeds[1] / speeds[0], *(speeds[1] / it for it in speeds[3:]))


def large_calls(beds: list[Bed]) -> None:
    row(
        "GB/s of a block",
        "Blocks",
        "Ranks",
        "No delay",
        "1 µs",
        "2 µs",
        "Kept at 1 µs",
        *["Over the baseline"] * (len(beds) - 1),
    )
    rates(beds, "Default")
    rates(beds, "Simple", NCCL_PROTO="Simple")
    rates(beds, "Ring, Simple", NCCL_ALGO="Ring", NCCL_PROTO="Simple")
    rates(beds, "On windows", "-R 2")


def small_calls(beds: list[Bed]) -> None:
    row("µs of 1 KiB", "Ranks", "No delay", "1 µs", "2 µs")
    for ranks in (2, 4, 8):
        row("In a graph", ranks, *beds[0].at_each_delay(ranks, "--sizes 1K -G 2", NCCL_MAX_CTAS=16))


def pcie(beds: list[Bed]) -> None:
    """Slots in host memory, beside the bed with slots that take a round trip to read."""
    bed, small = beds[0], "--sizes 1K -G 2"
    work = {"NCCL_MAX_CTAS": 1, "NCCL_PROTO": "Simple", "NCCL_ALGO": "TwoShot"}
    # A small call's message is written one way, and then read there and back.
    real, undelayed = (bed.run(2, small, NCCL_P2P_DISABLE=it)[0] for it in (1, 0))
    delay = {"SLOW_LINK_NANOSECONDS": round(1000 * (real - undelayed) / 3), "SLOW_LINK_REMOTE_SLOTS": 1}
    row(f"µs with one block, and {delay['SLOW_LINK_NANOSECONDS']} ns", "Real PCIe", "The bed", "No delay")
    sizes = ("4K", "64K", "1M", "16M")
    flags = f"--sizes {','.join(sizes)} -G 2 --rounds 3"
    columns = [bed.run(2, flags, **(work | it)) for it in ({"NCCL_P2P_DISABLE": 1}, delay, {})]
    for cells in zip(sizes, *columns, strict=True):
        row(*cells)


def nvls(beds: list[Bed]) -> None:
    """Loops stand in for the switch, so only the results mean anything."""
    settings = {
        "NCCL_NVLS_ENABLE": 1,
        "NCCL_ALGO": "NVLS",
        "NCCL_MAX_CTAS": 16,
        "SLOW_LINK_NANOSECONDS": DELAYS[1],
    }
    for call in ("all_reduce", "reduce_scatter", "all_gather", "broadcast"):
        for windows in ("", "-R 2"):
            beds[0].run(8, f"{call} {windows} --sizes 4K,1000032,64M --rounds 1 -w 1", "NVLS", **settings)
        print(f"NVLS: {call} is right, through scratch and on windows", flush=True)


def main() -> None:
    parts = {it.__name__: it for it in (small_calls, large_calls, pcie, nvls)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allfold", help="the command")
    parser.add_argument("folder", type=Path, help="what benches/slow_link/build has made")
    parser.add_argument(
        "--baseline", nargs=2, metavar=("ALLFOLD", "FOLDER"), help="the same of another build"
    )
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    beds = [Bed(options.allfold, options.folder)]
    beds += [Bed(options.baseline[0], Path(options.baseline[1]))] if options.baseline else []
    for name in options.parts:
        parts[name](beds)


if __name__ == "__main__":
    main()
