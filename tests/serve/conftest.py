from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
from models import language_model
from tokenizer import tiny_tokenizer
from tokenizers import decoders

import qcompile

TEMPLATE = (
    "{{ bos_token }}{% if tools %}[tools]{{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for call in m.tool_calls or [] %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>'
    "{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% if enable_thinking %}<think>{% endif %}{% endif %}"
)


@pytest.fixture(scope="session")
def chat_files(tmp_path_factory):
    """A chat model's artifact, with its float model."""
    home = tmp_path_factory.mktemp("served")
    original = language_model(num_hidden_layers=1, tie_word_embeddings=False, max_position_embeddings=1024)
    (tokenizer := tiny_tokenizer()).chat_template = TEMPLATE
    # llguidance knows only the decoders of real models.
    tokenizer.backend_tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    compiled = qcompile.compile(original, qcompile.Scheme(8, 16), tokenizer=tokenizer, kernels="reference")
    compiled.save(home / "artifact")
    return SimpleNamespace(artifact=home / "artifact", original=original, compiled=compiled, tokenizer=tokenizer)


@pytest.fixture(scope="session")
def language_service(chat_files):
    """Makes a service of the artifact, or of another model."""
    from qcompile.serve.http.language import LanguageService
    from qcompile.serve.prompts import Prompter

    def make(model=None, adapters=None, **limits):
        model = model or qcompile.load(chat_files.artifact, kernels="reference")
        prompter = Prompter(model.tokenizer, model.processor)
        return closing(LanguageService(model, prompter, "org/tiny", adapters or {}, **limits))

    return make


@pytest.fixture(scope="module")
def server(language_service):
    from serve.running import running

    with language_service() as service, running(service) as server:
        yield server


@pytest.fixture
def intercept(monkeypatch):
    """`intercept(server, process)` adds `process(request, new_ids, scores)` to each request, and lists the tickets."""

    def install(server, process=lambda request, new_ids, scores: scores):
        scheduler, tickets = server.service.scheduler, []

        def changed(request):
            def last(ids, scores):
                return process(request, ids[0, len(request.prompt) :].tolist(), scores)

            processors = [*(request.options.logits_processor or ()), last]
            return replace(request, options=replace(request.options, logits_processor=processors))

        def submit(requests):
            tickets.extend(made := type(scheduler).submit(scheduler, list(map(changed, requests))))
            return made

        monkeypatch.setattr(scheduler, "submit", submit)
        return tickets

    return install
