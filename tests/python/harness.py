"""Runs the real binary: as a broker, as a command, and beside kcat."""

import os
import random
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TARGET = ROOT / "target"
KAFKA_FILES = ROOT / "tests/kafka-files"
BUILT = Path(os.environ.get("CARGO_TARGET_DIR", TARGET)) / "debug/corelog"
BINARY = Path(os.environ.get("CORELOG_BIN", BUILT)).resolve()
CPUS = sorted(os.sched_getaffinity(0))
# Only a failing test waits this long.
PATIENCE_S = 30


def wait_until(condition, what):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.01)
    return value


def run(*command, check=True, text=True, **options):
    """Runs a command to its end, with its output captured. `options` go to `subprocess.run`."""
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    options.setdefault("timeout", 2 * PATIENCE_S)
    result = subprocess.run(list(map(str, command)), capture_output=True, text=text, **options)
    assert not check or result.returncode == 0, (
        f"{command} gave {result.returncode}: {result.stderr}"
    )
    return result


def corelog(*args, **options):
    return run(BINARY, *args, **options)


def free_port():
    """A port below the ephemeral range, so that no client takes it while its broker restarts."""
    while True:
        port = random.SystemRandom().randrange(10_000, 30_000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


class Broker:
    """One `corelog serve`, which keeps its port and data over restarts."""

    def __init__(self, directory, settings=None):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.data = directory / "data"
        self.port = free_port()
        self.settings = {
            "listeners": f"PLAINTEXT://127.0.0.1:{self.port}",
            "log.dirs": self.data,
            "cpu.set": ",".join(map(str, CPUS[:2])),
            **(settings or {}),
        }
        self.process = None

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    @property
    def overrides(self):
        """The settings as arguments, without those that are None."""
        pairs = [f"{key}={value}" for key, value in self.settings.items() if value is not None]
        return [word for pair in pairs for word in ("--override", pair)]

    @property
    def log(self):
        """What the broker has printed since it last started."""
        return (self.directory / "stderr").read_text(errors="replace")

    def start(self, *args, under=()):
        return self.launch(*args, under=under).await_ready()

    def launch(self, *args, under=()):
        with open(self.directory / "stderr", "wb") as log:
            command = [*under, BINARY, "serve", *args, *self.overrides]
            self.process = subprocess.Popen(
                command, cwd=self.directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        return self

    def await_ready(self):
        def ready():
            assert self.process.poll() is None, f"the broker did not start:\n{self.log}"
            return re.search(r"ready on 127\.0\.0\.1:(\d+)\D", self.log)

        self.port = int(wait_until(ready, "the broker to be ready")[1])
        return self

    def stop(self, how=signal.SIGTERM):
        """Stops the broker cleanly, and fails if it had crashed."""
        process, self.process = self.process, None
        process.send_signal(how)
        try:
            code = process.wait(PATIENCE_S)
        finally:
            process.kill()
        assert code == 0 and "panicked" not in self.log, f"exit code {code}:\n{self.log}"

    def kill(self):
        """Does `kill -9`, and fails if the broker had already ended."""
        process, self.process = self.process, None
        process.kill()
        assert process.wait() == -signal.SIGKILL, self.log

    def kcat(self, *args, **options):
        return run("kcat", "-b", self.address, *args, **options)

    def segments(self, topic, partition=0):
        """The partition's `.log` files, oldest first."""
        return sorted((self.data / f"{topic}-{partition}").glob("*.log"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process:
            self.stop()
