"""A real S3 server on loopback, behind a relay whose line can be cut."""

import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

WEED = shutil.which("weed") or shutil.which("weed", path=Path(sys.prefix, "seaweedfs/bin"))


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def seaweedfs(folder):
    """Gives the S3 port."""
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(names))
    command = [
        WEED,
        "server",
        "-s3",
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
    ]
    command += ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-volume.max=50"]
    command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
        try:
            yield ports[0]
        finally:
            server.kill()


class Relay:
    def __init__(self, target_port):
        self.is_cut = False
        self.cut_on = None  # cuts the line in the middle of the first request that holds these bytes
        self._target_port = target_port
        self._server = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._server.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._server.close()

    def _accept(self):
        while self._server.fileno() >= 0:
            with suppress(OSError):
                client, _ = self._server.accept()
                with ExitStack() as stack:
                    stack.callback(client.close)
                    target = socket.create_connection(("127.0.0.1", self._target_port))
                    stack.pop_all()
                for pair in ((client, target), (target, client)):
                    threading.Thread(target=self._pass_on, args=pair, daemon=True).start()

    def _pass_on(self, source, sink):
        with suppress(OSError):
            while (chunk := source.recv(16384)) and not self.is_cut:
                sink.sendall(chunk)
                if self.cut_on and self.cut_on in chunk:
                    self.is_cut, self.cut_on = True, None
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()
