"""One result file per card: `{operation: {"environment": ..., "rows": {label: row}}}`.

A row is `{"table": title, "microseconds": {contender: time}}` with, where they apply, `"flops"` or `"bytes"`
of one call. Our default is the contender `"ours"`; variants of it start with `"ours "`.
"""

import datetime
import json
import os
import pathlib
import re
from typing import Any

import filelock
import jax

import jax_cluster

Row = dict[str, Any]

FOLDER = pathlib.Path(os.environ.get("JAX_CLUSTER_RESULTS", pathlib.Path(__file__).parent / "results"))


def record(operation: str, table: str, label: str, microseconds: dict[str, float], **facts: Any) -> None:
    """Prints one measured row, and stores it in place of this card's earlier row of that label."""
    times = {name: round(time, 2) for name, time in microseconds.items()}
    print(f"{label}: " + ", ".join(f"{name} {time:.1f} us" for name, time in times.items()), flush=True)
    card = jax_cluster.device_info().name
    path = FOLDER / (re.sub(r"\W+", "-", card).lower() + ".json")
    FOLDER.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        results = json.loads(path.read_text()) if path.exists() else {}
        section = results.setdefault(operation, {"rows": {}})
        section["environment"] = {"card": card, "jax": jax.__version__, "date": str(datetime.date.today())}
        section["rows"][label] = {"table": table, "microseconds": times, **facts}
        path.write_text(json.dumps(results, indent=1) + "\n")
