"""Starts the server."""

import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import uvicorn

from tutelage.console import Reporter
from tutelage.errors import UserError
from tutelage.options import ServeOptions
from tutelage.server.app import create_app
from tutelage.server.guard import Keys, is_loopback
from tutelage.server.models import ServedModels
from tutelage.server.traffic.routing import RoutingFile

GRACE_SECONDS = 30  # for answers in progress, after Ctrl-C or SIGTERM


def serve(given: Sequence[str | Path], options: ServeOptions, reporter: Reporter) -> None:
    """Serve until Ctrl-C. The port is taken first, so that a busy one is known before the model loads."""
    with _listen(options) as listener:
        models = ServedModels(given, options, reporter)
        host = f"[{options.host}]" if listener.family == socket.AF_INET6 else options.host
        url = f"http://{host}:{listener.getsockname()[1]}"
        for llm in models.all():
            reporter.say(f"Serving {llm.name} ({llm.description}).")
        if options.upstream:
            reporter.say(_upstream_notice(options, models.workspace.folder))
        invitation = f"Chat and rate at {url}/ ; ratings" if models.all() else f"Train a model at {url}/ ; its files"
        settings = _client_settings(url, "<your key>" if Keys(options).required else "unused")
        reporter.say(f"{invitation} go to {models.workspace.folder}. For an OpenAI client:\n  {settings}")
        config = uvicorn.Config(
            create_app(models, options), log_level="warning", ws="none", timeout_graceful_shutdown=GRACE_SECONDS
        )
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _client_settings(url: str, key: str) -> str:
    if sys.platform == "win32":  # PowerShell
        return f'$env:OPENAI_BASE_URL="{url}/v1"; $env:OPENAI_API_KEY="{key}"'
    return f"export OPENAI_BASE_URL={url}/v1 OPENAI_API_KEY={key}"


def _upstream_notice(options: ServeOptions, workspace: Path) -> str:
    notice = f"Requests for any other model are passed on to {options.upstream}."
    if (routing := RoutingFile(workspace).routing).mode == "take_over":
        notice += f" {routing.model} has taken over those for {routing.replaces or 'every chat model'}."
    if not options.store_mb:
        return f"{notice} They are not recorded."
    return (
        f"{notice}\nTheir messages and answers are RECORDED in {workspace}, up to {options.store_mb:,} MB. "
        "DELETE /v1/traffic erases them, and --store-mb 0 records none."
    )


def _listen(options: ServeOptions) -> socket.socket:
    if not (Keys(options).required or is_loopback(options.host)):
        raise UserError(f"--host {options.host} lets other machines in, so it needs --api-key or TUTELAGE_API_KEY.")
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise UserError(
            f"Cannot listen on {options.host}:{options.port}: {error}. Choose another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each token goes out as it is made
    return listener
