"""This script in a second process."""

import json
import subprocess
import sys
from typing import Any

from .device import expect


class Child(subprocess.Popen):
    """It starts while the threads rest, since importing torch beside them can take minutes, and waits for a role."""

    def __init__(self) -> None:
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        super().__init__([sys.executable, *sys.argv, "--child"], text=True, **pipes)
        self.await_word("ready")

    def await_word(self, word: str) -> None:
        if (line := self.stdout.readline()) != f"{word}\n":
            self.kill()
            expect(False, f"a child said {line!r}, not {word!r}:\n{self.communicate()[1]}")

    def give_role(self, *role: object) -> None:
        print(json.dumps(role), file=self.stdin, flush=True)

    def expect_end(self, status: int) -> None:
        """It first closes the child's input."""
        _, errors = self.communicate()
        expect(self.returncode == status, f"a child ended with {self.returncode}:\n{errors}")


def await_role() -> list[Any]:
    print("ready", flush=True)
    return json.loads(input())
