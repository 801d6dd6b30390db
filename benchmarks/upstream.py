"""What `serve --upstream` adds to the time to first token. The provider is a stub on loopback that answers at once."""

import http.client
import json
import re
import statistics
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from common import ENVIRONMENT, TUTELAGE, print_table

CALLS, TOKENS, PAUSE = 300, 50, 0.02
REQUEST = json.dumps({"model": "m", "stream": True, "messages": [{"role": "user", "content": "word " * 400}]})


def _event(finish: str | None) -> bytes:
    choice = {"index": 0, "delta": {"content": "word "}, "finish_reason": finish}
    return f"data: {json.dumps({'id': 'a', 'model': 'm', 'created': 1, 'choices': [choice]})}\n\n".encode()


class Provider(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    answer = _event(None) * (TOKENS - 1) + _event("stop") + b"data: [DONE]\n\n"

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Content-Length", str(len(self.answer)))
        self.end_headers()
        self.wfile.write(self.answer)


def _gateway(stack: ExitStack, provider: int, *flags: str) -> int:
    workspace = stack.enter_context(tempfile.TemporaryDirectory())
    command = [*TUTELAGE, "serve", f"--upstream=http://127.0.0.1:{provider}", f"--workspace={workspace}", "--port=0"]
    process = subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True, env=ENVIRONMENT)
    stack.enter_context(process)
    stack.callback(process.terminate)
    return next(int(found[1]) for line in process.stderr if (found := re.search(r":(\d+)/v1", line)))


def _first_token_ms(connection: http.client.HTTPConnection) -> float:
    time.sleep(PAUSE)
    began = time.perf_counter()
    connection.request("POST", "/v1/chat/completions", REQUEST)
    response = connection.getresponse()
    assert response.readline().startswith(b"data:")
    elapsed = time.perf_counter() - began
    response.read()
    return 1000 * elapsed


def main() -> None:
    with ThreadingHTTPServer(("127.0.0.1", 0), Provider) as provider, ExitStack() as stack:
        threading.Thread(target=provider.serve_forever, daemon=True).start()
        ports = {"Straight to the provider": (port := provider.server_port)}
        ports |= {"Passed on": _gateway(stack, port, "--store-mb=0"), "Passed on and recorded": _gateway(stack, port)}
        connections = {name: http.client.HTTPConnection("127.0.0.1", port) for name, port in ports.items()}
        rounds = [list(map(_first_token_ms, connections.values())) for _ in range(CALLS + 1)][1:]  # after a warm-up
    rows = [
        [name, f"{statistics.median(times):.2f}", f"{statistics.quantiles(times, n=20)[-1]:.2f}"]
        for name, times in zip(ports, zip(*rounds, strict=True), strict=True)
    ]
    print_table("Milliseconds to the first token", [["", "Median", "95th percentile"], *rows])


if __name__ == "__main__":
    main()
