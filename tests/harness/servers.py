"""This module starts Valkey and nginx."""

import re
import signal

from .process import Sandbox, Server, program


class Valkey(Server):
    """A Valkey server listens on `port`, or else on a new port. `settings` are added to its command line."""

    def __init__(self, sandbox: Sandbox, *settings: str, port: int | None = None) -> None:
        port = port or sandbox.reserve_port().port
        process = sandbox.spawn(program("valkey-server"), *settings, "--bind", "127.0.0.1", "--port", str(port))
        process.wait_for_output("Ready to accept connections")
        super().__init__(process, port, "redis")


class Nginx(Server):
    """An nginx server runs with `http` as the contents of its `http` block, which must listen on `port`.

    Relative paths are in the process's folder. Unless nginx is `reloadable`, it is a single process, so that its
    CPU time and memory can be measured.
    """

    def __init__(
        self, sandbox: Sandbox, port: int, http: str, *, connections: int = 1024, reloadable: bool = False
    ) -> None:
        folder = sandbox.new_folder()
        mode = "user root; error_log stderr notice;" if reloadable else "master_process off; error_log stderr;"
        temporary = "".join(
            f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        (folder / "nginx.conf").write_text(f"""
            daemon off; pid nginx.pid; {mode}
            events {{ worker_connections {connections}; }}
            http {{
                access_log off; keepalive_requests 100000000; proxy_http_version 1.1; {temporary}
                {http}
            }}""")
        process = sandbox.spawn(program("nginx"), "-e", "stderr", "-p", folder, "-c", "nginx.conf", folder=folder)
        super().__init__(process, port)
        # nginx writes its pid file after it has opened its ports.
        process.wait_for(self._workers if reloadable else (folder / "nginx.pid").exists, "its start")

    def reload(self) -> str:
        """Reloads the configuration, and returns the new worker's process id."""
        earlier = len(self._workers())
        self.process.child.send_signal(signal.SIGHUP)
        return self.process.wait_for(lambda: self._workers()[earlier:], "a new worker")[0]

    def _workers(self) -> list[str]:
        return re.findall(r"start worker process (\d+)\n", self.process.stderr())
