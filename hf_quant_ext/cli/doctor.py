"""`doctor`."""

import json
import warnings
from typing import Any

from hf_quant_kernels import diagnosis
from hf_quant_kernels.faults import WRONG_NUMBERS

from ..tools.doctor import describe_machine, examine_device
from ..utils.devices import CPU, all_accelerators
from ..utils.messages import size
from ..utils.tables import print_table


def _print_device(report: dict[str, Any]) -> None:
    about = [
        size(value) if name == "memory" else value if isinstance(value, str) else f"{value} {name}"
        for name, value in report["about"].items()
        if value
    ]
    print(f"\n{report['device']} ({', '.join(about)}): ", end="")
    print(report.get("error") or f"layers run on the {report['kernel']} kernel. Checked in {report['dtype']}:")
    if report["checks"]:
        print_table(
            [
                (c["subject"], c["kernel"], f"WRONG: {c['problem']}" if c["wrong"] else c["problem"] or "ok")
                for c in report["checks"]
            ]
        )
    rows = []
    for timing in report["timings"]:
        for suffix in ("", "_in_a_graph"):
            if (ours := timing[f"ours{suffix}"]) is not None:
                dense = timing[f"dense{suffix}"]
                rows.append((f"{timing['rows']}{suffix.replace('_', ' ')}", ours, dense, f"{dense / ours:.2f}"))
    if rows:
        print("\nOne {}x{} layer, in microseconds:".format(*diagnosis.TIMED_SHAPE))
        print_table(rows, ["rows", "4-bit", report["dtype"], "times as fast"])


def run(as_json: bool) -> bool:
    """False if a kernel gave wrong numbers."""
    report = describe_machine()
    if not as_json:
        print(", ".join(f"{name} {version}" for name, version in report["versions"].items() if version))
        print(report["platform"], *(f"{name}={value}" for name, value in report["environment"].items()), flush=True)
    report["devices"] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for device in (CPU, *all_accelerators()):
            report["devices"].append(examine_device(device))
            if not as_json:
                _print_device(report["devices"][-1])
    report["warnings"] = list(dict.fromkeys(str(warning.message) for warning in caught))
    # The timed layer has binaries of its own, and a wrong one shows as a warning.
    wrong = any(check["wrong"] for device in report["devices"] for check in device["checks"])
    report["ok"] = not (wrong or any(WRONG_NUMBERS in message for message in report["warnings"]))
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        for message in report["warnings"]:
            warnings.warn(message, stacklevel=1)
        print("\ntorch sees no GPU." if len(report["devices"]) == 1 else "")
        print("No kernel gave wrong numbers." if report["ok"] else "A kernel gave wrong numbers. Please report --json.")
    return report["ok"]
