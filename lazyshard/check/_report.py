"""Collects the results, and prints them as text while they come or as JSON at the end."""

import json
import textwrap
from typing import Any


class Report:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._data: dict[str, Any] = {"checks": []}

    @property
    def failures(self) -> list[str]:
        return [check["name"] for check in self._data["checks"] if check["status"] == "failed"]

    def say(self, text: str) -> None:
        if not self._as_json:
            print(text, flush=True)

    def keep(self, key: str, value: Any) -> None:
        self._data[key] = value

    def add_fact(self, key: str, value: Any, text: str) -> None:
        self.keep(key, value)
        self.say(f"{key:10}{text}")

    def add_check(
        self, name: str, status: str, detail: str, seconds: float = 0, outputs: Any = ()
    ) -> None:
        """`outputs` has what each rank printed, its stacks included."""
        check = {"name": name, "status": status, "detail": detail, "seconds": seconds}
        self._data["checks"].append(check | {"outputs": list(outputs)})
        self.say(f"{'FAILED' if status == 'failed' else status:10}{name:13}{detail} ({seconds} s)")
        for rank, output in enumerate(outputs):
            self.say(f"  rank {rank}:\n{textwrap.indent(output.strip() or 'no output', '    ')}")

    def finish(self) -> int:
        """Returns the exit status."""
        if self._as_json:
            print(json.dumps({"ok": not self.failures} | self._data, indent=2, allow_nan=False))
        self.say(
            f"\nFailed: {', '.join(self.failures)}." if self.failures else "\nAll checks passed."
        )
        return 1 if self.failures else 0
