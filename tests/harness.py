"""Private daemons, and Python processes that use them. conftest.py offers these as fixtures."""

from __future__ import annotations

import os
import pickle
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from uopd.library import Session

ROOT = Path(__file__).resolve().parent.parent
BINARY = Path(os.environ.get("UOPD_BINARY", ROOT / "build" / "uopd")).absolute()
# TEST_DEVICE=cuda or hip puts a real card in the place of the CPU that poses as one, and of the CPU
# where any device will do. A test that hangs a kernel or injects a fault is marked `harmful`.
GPU = os.environ.get("TEST_DEVICE") or "cpu:gpu"
DEVICE = os.environ.get("TEST_DEVICE") or "cpu"
ANY_KIND = ("cpu" if DEVICE == "cpu" else "cpu:gpu", "interpret")  # the shared daemon on DEVICE
SANITIZER_REPORT = re.compile(r"Sanitizer|runtime error:")
START_SECONDS = STOP_SECONDS = 30

Result = TypeVar("Result")

CALL_A_FUNCTION = """
    import pickle, sys
    with open(sys.argv[1], "r+b") as file:
        sys.path[:] = pickle.load(file)
        function, arguments = pickle.load(file)
        result = function(*arguments)
        file.seek(0)
        pickle.dump(result, file)
"""


class Daemon:
    """A running `uopd serve`, with a socket and a compile cache of its own."""

    def __init__(
        self,
        device: str = "cpu",
        tier: str = "auto",
        *flags: str,
        env: Mapping[str, str] | None = None,
    ) -> None:
        assert BINARY.is_file(), f"{BINARY} is missing: run `make`, or set UOPD_BINARY"
        self.device, self.tier = device, tier
        # Not pytest's tmp_path, which may be too long for a socket's address.
        self.folder = Path(tempfile.mkdtemp(prefix="uopd-test-"))
        self.socket = str(self.folder / "socket")
        self.env = {
            **os.environ,
            "DEV": "UOPD",
            "UOPD_SOCKET": self.socket,
            "XDG_CACHE_HOME": str(self.folder / "cache"),
            "PARALLEL": "0",  # starting tinygrad's compile processes takes longer than most tests
            **(env or {}),
        }
        self.ended = False
        command = [str(BINARY), "serve", "--device", device, "--tier", tier, *flags]
        with open(self.folder / "log", "wb") as log:
            self.process = subprocess.Popen(
                [*command, "--socket", self.socket],
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._wait_until_listening()

    def __enter__(self) -> Daemon:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.stop()
        finally:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _wait_until_listening(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(self.socket) == 0:
                    return
            time.sleep(0.005)
        self.kill()
        log = self.log()
        shutil.rmtree(self.folder)
        raise AssertionError(f"the daemon did not start:\n{log}")

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def session(self) -> Session:
        return Session(self.socket)

    def status(self) -> dict[str, Any]:
        with self.session() as session:
            return session.status()

    def stop(self) -> None:
        """Asks it to drain. It must exit with 0, and no sanitizer may have spoken."""
        if not self.ended:
            self.process.terminate()
            try:
                code = self.process.wait(STOP_SECONDS)
            finally:
                self.kill()
            assert code == 0, f"the daemon exited with {code}:\n{self.log()}"
        assert not SANITIZER_REPORT.search(self.log()), self.log()

    def kill(self) -> None:
        """Ends it and its children at once. Its exit status is then not checked."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.ended = True

    def importing_from(self, folder: Path) -> dict[str, str]:
        """An `env` for `run`, under which Python looks in `folder` before its other paths."""
        return {"PYTHONPATH": f"{folder}:{self.env.get('PYTHONPATH', '')}"}

    def run(
        self,
        script: str | Path,
        *arguments: str,
        env: Mapping[str, str] | None = None,
        timeout: float = 120,
        check: bool = True,
    ) -> subprocess.CompletedProcess[str]:
        """Runs Python source, a file, or "-m" and a module, in a new process with DEV=UOPD."""
        named = isinstance(script, Path) or script == "-m"
        source = [str(script)] if named else ["-c", textwrap.dedent(str(script))]
        done = subprocess.run(
            [sys.executable, *source, *arguments],
            env={**self.env, **(env or {})},
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert not check or done.returncode == 0, f"{done.stdout}{done.stderr}{self.log()}"
        return done

    def call(
        self,
        function: Callable[..., Result],
        *arguments: object,
        env: Mapping[str, str] | None = None,
        timeout: float = 120,
    ) -> Result:
        """Calls a module's top-level function in a new process with DEV=UOPD."""
        with tempfile.NamedTemporaryFile(dir=self.folder) as file:
            file.write(pickle.dumps(sys.path) + pickle.dumps((function, arguments)))
            file.flush()
            self.run(CALL_A_FUNCTION, file.name, env=env, timeout=timeout)
            result: Result = pickle.loads(Path(file.name).read_bytes())
        return result
