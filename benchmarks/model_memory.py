"""The peak memory of each contender of `benchmarks.model`, in a process each: `python -m benchmarks.model_memory`."""

import argparse
import concurrent.futures
import os
import subprocess
import sys

import jax

from benchmarks import model, results, timer

PLAIN = "plain JAX"


def print_peak_bytes(workload: model.Workload, contender: str) -> None:
    # The buffers of XLA's autotuner would count towards the peak.
    step = model.lower(workload, contender).compile({"xla_gpu_autotune_level": 0})
    with timer.exclusive_gpu():
        jax.block_until_ready(step(*workload.make_arguments(model.state_dtype(contender))))
        print(jax.devices()[0].memory_stats()["peak_bytes_in_use"], flush=True)
        os._exit(0)  # Still holding the lock, so that the next process finds the memory free.


def peak_bytes(workload: str, contender: str) -> int:
    command = [sys.executable, "-m", "benchmarks.model_memory", "--only", workload, contender]
    return int(subprocess.check_output(command).split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs=2, metavar=("WORKLOAD", "CONTENDER"), help="print just this peak")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The processes compile side by side.
    if only := parser.parse_args().only:
        return print_peak_bytes(model.WORKLOADS[only[0]](), only[1])
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        jobs = {
            make().label: {who: pool.submit(peak_bytes, name, who) for who in (*make().our_contenders, PLAIN)}
            for name, make in model.WORKLOADS.items()
        }
    for label, peaks in jobs.items():
        row = {who: job.result() for who, job in peaks.items()}
        print(label, row)
        results.record("model_memory", "A whole model's memory", label, {}, peak_bytes=row)


if __name__ == "__main__":
    main()
