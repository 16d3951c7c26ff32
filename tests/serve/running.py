"""A real server on a loopback port, in a thread of the test's process."""

import http.client
import json
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from qcompile.serve.http.app import create_app
from qcompile.serve.http.listening import listen, server_for, url_of

PATIENCE = 60  # seconds after which a test gives up
old_completions = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # as the client marks that route


@dataclass
class Running:
    service: object
    port: int
    client: openai.OpenAI

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE))

    def send(self, method, path, body=None, **headers):
        """The response to what the `openai` package would not send, with its body in `content`."""
        with self.connect() as connection:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
            response = connection.getresponse()
            response.content = response.read()
        return response

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.send("GET", "/metrics").content.decode())
        samples = (x for family in families for x in family.samples if x.name == f"qcompile_{name}")
        return sum(x.value for x in samples if labels.items() <= x.labels.items())


@contextmanager
def running(service, key=None):
    with listen("127.0.0.1", 0, key) as listener:
        server, port = server_for(create_app(service, key)), listener.getsockname()[1]
        client = openai.OpenAI(base_url=f"{url_of(listener)}/v1", api_key=key or "-", max_retries=0, timeout=PATIENCE)
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        try:
            with client:
                yield Running(service, port, client)
        finally:
            server.should_exit = True
            thread.join(PATIENCE)


def refusal(response, status):
    """The error in a response, which must have this status and OpenAI's shape."""
    error = json.loads(response.content)["error"]
    assert response.status == status, error
    assert error.keys() == {"message", "type", "param", "code"} and error["message"]
    return error
