"""The peak memory of each contender of `benchmarks.model`, without timing it: `python -m benchmarks.model_memory`."""

import argparse

from benchmarks import model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs=2, metavar=("WORKLOAD", "CONTENDER"), help="print just this peak")
    if only := parser.parse_args().only:
        workload = model.WORKLOADS[only[0]]()
        step = model.lower(workload, only[1]).compile(workload.contenders[only[1]].compiler_options)
        return print(model.peak_bytes(step))
    for name in model.installed_workloads():
        workload = model.WORKLOADS[name]()
        model.record_memory(workload, model.compile_contenders(workload))


if __name__ == "__main__":
    main()
