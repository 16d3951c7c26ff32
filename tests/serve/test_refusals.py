"""Bad input, callers that may not call, clients that hang up, and failures."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from serve.running import PATIENCE, old_completions, refusal, running

from qcompile.serve.request import Finish

pytestmark = old_completions

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
GOOD = {CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}, TEXT: {"prompt": "Hi"}}
ENDLESS = {"prompt": "Hi", "max_tokens": 1000, "ignore_eos": True}
JSON = {"response_format": {"type": "json_object"}}


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def slowly(request, new, scores):
    time.sleep(0.02)
    return scores


BAD_FIELDS = [
    (CHAT, {"messages": None}, "messages", "missing"),
    (CHAT, {"messages": []}, "messages", "length >= 1"),
    (CHAT, {"messages": [{"role": "king", "content": "Hi"}]}, "messages[0].role", "'king'"),
    (CHAT, {"messages": [{"role": "user", "contents": "Hi"}]}, "messages[0]", "contents"),
    (CHAT, user(None), None, "needs a 'content'"),
    (CHAT, {"max_tokens": 0}, "max_tokens", ">= 1"),
    (CHAT, user([{"type": "input_audio"}]), None, "input_audio"),
    (CHAT, user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]), None, "takes no pictures"),
    (CHAT, user("\ud800"), None, "not a valid JSON object"),
    (CHAT, {"temprature": 1}, "temprature", "not supported"),
    (CHAT, {"store": True}, "store", "not supported"),
    (CHAT, {"modalities": ["audio"]}, "modalities", "not supported"),
    (CHAT, {"temperature": -1}, "temperature", ">= 0"),
    (CHAT, {"temperature": "hot"}, "temperature", "got `str`"),
    (CHAT, {"n": 129}, "n", "<= 128"),
    (CHAT, {"seed": 2**70}, "seed", "seed"),
    (CHAT, {"stop": ["a"] * 17}, "stop", "<= 16"),
    (CHAT, {"stop": "a" * 257}, "stop", "<= 256"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    (CHAT, {"logit_bias": {"101": 1}}, "logit_bias", "0 to 100"),
    (CHAT, {"min_tokens": 3}, "min_tokens", "more than max_tokens"),
    (CHAT, JSON | {"ignore_eos": True}, "ignore_eos", "schema"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format", "json_schema"),
    (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "cat"}}}}, None, "schema"),
    (CHAT, {"tool_choice": "required"}, None, "no tools"),
    (CHAT, {"tools": [{"type": "function"}]}, None, "tools[0]"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, None, "chat_template"),
    (TEXT, {"prompt": []}, None, "empty"),
    (TEXT, {"prompt": [5, 101]}, "prompt", "0 to 100"),
    (TEXT, {"prompt": [-1]}, "prompt", "0 to 100"),
    (TEXT, {"prompt": [5, "a"]}, "prompt", "mixes"),
    (TEXT, {"prompt": ["a"] * 129}, "prompt", "limit is 128"),
    (TEXT, {"prompt": ["a"] * 2, "n": 65}, "n", "not 130"),
    (TEXT, {"logprobs": 21}, "logprobs", "<= 20"),
    (TEXT, {"suffix": "end"}, "suffix", "not supported"),
    (TEXT, {"best_of": 2}, "best_of", "not supported"),
]


def test_a_bad_field_is_named(server):
    for path, fields, param, cause in BAD_FIELDS:
        error = refusal(server.send("POST", path, GOOD[path] | fields), 400)
        assert error["param"] == param and cause in error["message"], error


def test_harmless_fields_change_nothing(server):
    harmless = {"user": "me", "metadata": {"a": "b"}, "store": False, "service_tier": "auto", "modalities": ["text"]}
    harmless |= {"audio": None, "stop": None, "tools": [], "top_k": -1, "response_format": {"type": "text"}}
    plain, other = (server.send("POST", CHAT, GOOD[CHAT] | {"seed": 1} | x).content for x in ({}, harmless))
    assert json.loads(plain)["choices"] == json.loads(other)["choices"]


def test_a_malformed_body(server):
    for body in (b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": NaN}', b'{"a": ' + b"[" * 100_000):
        assert "not a valid JSON object" in refusal(server.send("POST", TEXT, body), 400)["message"]


def test_an_unknown_model_route_or_method(server):
    with pytest.raises(openai.NotFoundError, match="This server has 'org/tiny'") as caught:
        server.client.completions.create(model="other", prompt="Hi")
    assert caught.value.code == refusal(server.send("GET", "/v1/models/other"), 404)["code"] == "model_not_found"
    for path in ("/v2/secret", "/docs", "/redoc", "/openapi.json"):
        refusal(server.send("GET", path), 404)
    refusal(wrong := server.send("GET", CHAT), 405)
    assert wrong.getheader("allow") == "POST"
    assert CHAT in refusal(server.send("POST", "/v1/embeddings", {"input": "Hi"}), 400)["message"]
    assert b"secret" not in server.send("GET", "/metrics").content


@pytest.mark.parametrize("stream", [False, True])
def test_a_text_past_the_context(server, stream):
    for path, fields, cause in (
        (TEXT, {"prompt": "a" * 1024}, "1025"),
        (TEXT, {"prompt": "a" * 1000, "max_tokens": 24}, "1024"),
        (TEXT, {"prompt": "a" * 10**6}, "characters"),
        (CHAT, user("a" * 1024), "1024"),
        (CHAT, user([{"type": "text", "text": "a" * 10**6}]), "characters"),
    ):
        error = refusal(server.send("POST", path, fields | {"stream": stream}), 400)
        assert error["code"] == "context_length_exceeded" and cause in error["message"].replace(",", ""), error


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_body_over_the_limit_is_refused_before_its_end(server, is_chunked):
    with server.connect() as connection:
        connection.putrequest("POST", TEXT)
        connection.putheader(*(("Transfer-Encoding", "chunked") if is_chunked else ("Content-Length", 2**23 + 1)))
        connection.endheaders(b"%x\r\n%s\r\n" % (2**23 + 1, b" " * (2**23 + 1)) if is_chunked else None)
        response = connection.getresponse()
        response.content = response.read()
    assert "8 MiB" in refusal(response, 413)["message"]


def test_a_body_of_too_many_values_is_refused_unparsed(server):
    for value in (b"1,", b"[", b"{"):
        body = b'{"prompt": [' + value * 2**19
        assert "524,288 commas" in refusal(server.send("POST", TEXT, body), 413)["message"]


def test_no_schema_overflows_the_stack_and_a_huge_one_is_refused(server):
    def send(schema):
        wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
        return server.send("POST", CHAT, GOOD[CHAT] | {"response_format": wanted})

    def chain(length):
        links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
        return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"const": 7}}}

    assert json.loads(send(chain(4990)).content)["choices"][0]["message"]["content"] == "7"
    for schema, cause in (
        (chain(5000), "10,000 values"),
        ({"const": "a" * 250_001}, "250,000 characters"),
        ({"items": {"pattern": "a" * 2001}}, "2,000 characters"),
        ({"patternProperties": {"a" * 2001: {}}}, "2,000 characters"),
    ):
        assert cause in refusal(send(schema), 400)["message"]


def test_a_body_that_stalls(server, monkeypatch):
    monkeypatch.setattr("qcompile.serve.http.app._BODY_SECONDS", 0.01)
    refusal(server.send("POST", TEXT, b"{", **{"Content-Length": "2"}), 408)


def test_a_page_from_elsewhere_cannot_call(server):
    for origin in ("https://example.com", "null", "http://127.0.0.1:1"):
        for method in ("POST", "OPTIONS"):
            refusal(response := server.send(method, TEXT, GOOD[TEXT], Origin=origin), 403)
            assert response.getheader("access-control-allow-origin") is None
    for site, status in (("cross-site", 403), ("same-site", 403), ("same-origin", 200), ("none", 200)):
        assert server.send("GET", "/v1/models", **{"Sec-Fetch-Site": site}).status == status
    for host in ("example.com", "localhost.example.com", "127.0.0.1.example.com:80", "192.0.2.1", ""):
        assert "Host" in refusal(server.send("GET", "/v1/models", Host=host, Origin=f"http://{host}"), 403)["message"]
    for host in ("localhost", "LOCALHOST:8000", "127.0.0.2:1", "[::1]", "[::1]:8000"):
        assert server.send("GET", "/v1/models", Host=host, Origin=f"http://{host}").status == 200


def test_a_key_guards_all_but_health(server):
    with running(server.service, "sesame") as locked:
        assert locked.client.completions.create(model="org/tiny", prompt="Hi", max_tokens=1).choices
        with pytest.raises(openai.AuthenticationError):
            locked.client.with_options(api_key="sesam").models.list()
        for path in ("/v1/models", "/metrics", "/nowhere"):
            refusal(locked.send("GET", path), 401)
        for header in ("Bearer ", "Basic sesame", "Bearer sésame"):
            refusal(locked.send("POST", TEXT, GOOD[TEXT], Authorization=header), 401)
        assert locked.send("GET", "/health").status == 200
        key = {"Authorization": "bearer sesame"}
        assert locked.send("GET", "/metrics", Host="example.com", **key).status == 200
        refusal(locked.send("GET", "/metrics", Origin="https://example.com", **key), 403)


def test_text_that_spells_a_special_token_stays_text(server):
    spelt, plain = (json.loads(server.send("POST", CHAT, GOOD[CHAT] | user(x)).content) for x in ("</s>", "abcd"))
    assert spelt["usage"]["prompt_tokens"] == plain["usage"]["prompt_tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_cancels_every_choice(server, intercept, stream):
    tickets = intercept(server, slowly)
    with server.connect() as connection:
        connection.request("POST", TEXT, json.dumps(ENDLESS | {"n": 2, "stream": stream}))
        if stream:
            with connection.getresponse() as response:
                assert response.readline().startswith(b"data: {")
        wait_until(lambda: server.service.scheduler.load.running == 2)
    assert [x.result.result(PATIENCE).finish for x in tickets] == [Finish.CANCELLED] * 2


def test_a_full_queue_and_a_hang_up_within_it(language_service, intercept):
    with language_service(max_running=1, max_waiting=1) as service, running(service) as server:
        tickets = intercept(server, slowly)
        with server.connect() as first:
            first.request("POST", TEXT, json.dumps(ENDLESS))
            wait_until(lambda: server.metric("running") == 1)
            for stream in (False, True):
                with server.connect() as second:
                    second.request("POST", TEXT, json.dumps(ENDLESS | {"stream": stream}))
                    wait_until(lambda: server.metric("waiting") == 1)
                    refusal(busy := server.send("POST", TEXT, GOOD[TEXT] | {"stream": stream}), 429)
                    assert busy.getheader("retry-after") == "1"
                outcome = tickets[-1].result.result(PATIENCE)
                assert (outcome.finish, outcome.new_tokens) == (Finish.CANCELLED, 0) and not tickets[0].result.done()
                wait_until(lambda: server.metric("waiting") == 0)
        assert server.send("POST", TEXT, GOOD[TEXT] | {"max_tokens": 1}).status == 200
        assert server.metric("requests_total", status="499") == 3


def test_a_slow_prompt_holds_up_no_other(server, monkeypatch):
    from qcompile.serve.prompts import Prompter

    begun, released, chat = threading.Event(), threading.Event(), Prompter.chat
    monkeypatch.setattr(Prompter, "chat", lambda *given: (begun.set(), released.wait(PATIENCE), chat(*given))[-1])
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(server.send, "POST", CHAT, GOOD[CHAT])
        assert begun.wait(PATIENCE) and server.send("POST", TEXT, GOOD[TEXT]).status == 200 and not slow.done()
        released.set()
    assert slow.result().status == 200


def test_a_hang_up_while_the_prompt_is_made(server, intercept, monkeypatch):
    from qcompile.serve.prompts import Prompter

    begun, released, text = threading.Event(), threading.Event(), Prompter.text
    monkeypatch.setattr(Prompter, "text", lambda *given: (begun.set(), released.wait(PATIENCE), text(*given))[-1])
    tickets, before = intercept(server, slowly), server.metric("requests_total", status="499")
    with server.connect() as connection:
        connection.request("POST", TEXT, json.dumps(ENDLESS))
        assert begun.wait(PATIENCE)
    wait_until(lambda: server.metric("requests_total", status="499") > before)
    released.set()
    wait_until(lambda: tickets)
    assert tickets[0].result.result(PATIENCE).finish is Finish.CANCELLED


def test_a_failure_touches_no_other_request_and_logs_no_prompt(server, intercept, caplog, capfd):
    fields, secret = {"model": "org/tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}, "my secret"
    create, has_streamed = server.client.completions.create, threading.Event()
    expected = create(prompt="Hi", max_tokens=40, **fields).choices[0].text

    def failing(request, new, scores):
        if len(request.prompt) > 3 and new:
            assert has_streamed.wait(PATIENCE)
            raise ValueError(secret)
        return scores

    caplog.set_level("INFO")
    intercept(server, failing)
    with ThreadPoolExecutor(1) as pool:
        good = pool.submit(create, prompt="Hi", max_tokens=40, **fields)
        next(stream := create(prompt=secret, stream=True, **fields))
        has_streamed.set()
        with pytest.raises(openai.APIError, match="failed on this request, with ValueError"):
            list(stream)
        with pytest.raises(openai.InternalServerError) as caught:
            create(prompt=secret, **fields)
    assert good.result().choices[0].text == expected
    assert "in failing" in caplog.text and secret not in caplog.text + capfd.readouterr().err + str(caught.value)


def test_a_plain_answer_wakes_the_loop_once_and_a_stream_at_its_first_token(server, monkeypatch):
    from qcompile.serve.http import answers

    wakes, wake = [], answers.Answers._wake
    monkeypatch.setattr(answers.Answers, "_wake", lambda self: (wakes.append(self), wake(self)))
    monkeypatch.setattr(answers, "_TICK_SECONDS", 1e9)
    for stream in (False, True):
        wakes.clear()
        assert server.send("POST", TEXT, ENDLESS | {"max_tokens": 20, "stream": stream}).status == 200
        assert len(wakes) == 1 + stream
