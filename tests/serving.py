"""A server on loopback, in a thread."""

import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import openai
import uvicorn

from tutelage.console import Terminal
from tutelage.options import ServeOptions
from tutelage.server.app import create_app
from tutelage.server.models import ServedModels


@contextmanager
def running(model, **settings):
    """`model` may be a list of models."""
    options = ServeOptions(**settings)
    models = ServedModels(model if isinstance(model, list | tuple) else [model], options, Terminal())
    server = uvicorn.Server(uvicorn.Config(create_app(models, options), log_level="critical", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with (
                openai.OpenAI(base_url=f"{url}/v1", api_key="any", max_retries=0, timeout=60) as client,
                httpx.Client(base_url=url, timeout=60) as http,
            ):
                yield SimpleNamespace(
                    client=client,
                    http=http,
                    url=url,
                    models=models,
                    llm=next(iter(models.all()), None),
                    workspace=options.workspace,
                )
        finally:
            server.should_exit = True
            thread.join()
