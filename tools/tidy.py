"""Runs clang-tidy on every C++ source that the build compiles.

Nearly all of its time goes to torch's headers, so the sources are joined into a few units: the
engine with what is linked to it, and the programs that only use it, with one `main` in each.
"""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

BUILD = Path(__file__).resolve().parents[1] / "build"
# The unit of each CMake target that is not part of the engine's.
UNITS = {
    "sim_device": "outside",
    "raw_kernel": "outside",
    "libtorch_example": "outside",
    "header_program": "header",
}
NARROWING = "narrow_includes|AT_PER_OPERATOR_HEADERS"


def flags_of(command: str) -> list[str]:
    """Those that decide what is included and what is warned of, each as one word."""
    words = shlex.split(command.replace("-isystem ", "-isystem"))
    return [word for word in words if word.startswith(("-D", "-I", "-isystem", "-std", "-W"))]


def start(name: str, entries: list[dict[str, str]]) -> subprocess.Popen[str]:
    unit = BUILD / f"tidy_{name}.cpp"
    unit.write_text("".join(f'#include "{entry["file"]}"\n' for entry in entries))
    flags = dict.fromkeys(flag for entry in entries for flag in flags_of(entry["command"]))
    if name != "engine":  # Programs need all of ATen.
        flags = dict.fromkeys(flag for flag in flags if not re.search(NARROWING, flag))
    command = ["clang-tidy", "--quiet", str(unit), "--", *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def main() -> int:
    units: dict[str, list[dict[str, str]]] = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        if "_deps" not in entry["file"] and not entry["file"].endswith(".cu"):
            found = (
                unit for target, unit in UNITS.items() if f"/{target}.dir/" in entry["command"]
            )
            units.setdefault(next(found, "engine"), []).append(entry)
    status = 0
    for run in [start(name, entries) for name, entries in units.items()]:
        output = run.communicate()[0]
        if run.returncode != 0:
            print(output)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
