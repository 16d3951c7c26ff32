"""Ollama's Modelfile. `benchmarks/ollama_chat.py` runs one in Ollama."""

import ast
import re

import pytest
from tokenizer import tiny_tokenizer

from qcompile import QCompileError
from qcompile.formats.external.gguf.modelfile import Frame, frame_of, modelfile

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}.{% endfor %}[assistant]think:"
PLAIN = Frame("[user]", "[system]", ".[user]", ".[assistant]", ".[user]", ".[assistant]think:")


def frame_for(template):
    (tokenizer := tiny_tokenizer()).chat_template = template
    return frame_of(tokenizer)


def test_the_frame_is_what_lies_between_messages():
    assert frame_for("{{ bos_token }}" + TURNS) == PLAIN
    assert frame_for("{{ 'Be kind.' if messages[0].role != 'system' }}" + TURNS).start == "Be kind.[user]"
    refusing = frame_for("{{ raise_exception('No') if messages[0].role == 'system' }}" + TURNS)
    assert (refusing.before_system, refusing.after_system) == ("[user]", "\n\n")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (TURNS.replace("m.role", "loop.index"), "some turns otherwise"),
        ("{{ messages[-1].content }}", "each message once"),
        ("{{ ''.__class__.mro() }}", "unsafe"),
    ],
)
def test_a_template_with_no_frame(template, cause):
    with pytest.raises(QCompileError, match=cause):
        frame_for(template)


def test_no_text_leaves_its_string():
    text = '"""\nFROM other\n{{ end }} \\ ` %s \xe9\U0001f600\t'
    generation = {"do_sample": True, "temperature": 0.5, "top_k": "1\nFROM other", "repetition_penalty": 1.25}
    first, template, *rest = modelfile("model.gguf", Frame(*[text] * 6), generation).decode("ascii").splitlines()
    assert [first, *rest] == ["FROM ./model.gguf", "PARAMETER temperature 0.5", "PARAMETER repeat_penalty 1.25"]
    strings = re.findall('"[^"]*"', template.removeprefix('TEMPLATE """').removesuffix('"""'))
    assert set(map(ast.literal_eval, strings)) == {text, "\n\n"}  # Python has the same escapes as Go
