"""`qcompile chat` answers as `generate` does on the whole conversation."""

import builtins
import copy
import io
import signal
import sys
from types import SimpleNamespace

import pytest
import torch
from tokenizer import ids_of, tiny_tokenizer

from qcompile.cli.timing import TextStream


@pytest.fixture
def chat(cli, files, monkeypatch):
    def run(text, *flags, is_terminal=False, status=0):
        monkeypatch.setattr(sys, "stdin", stdin := io.StringIO(text))
        stdin.isatty = lambda: is_terminal
        return cli("chat", files.artifact, "-n", 5, "--kernels", "reference", *flags, status=status)

    return run


def answer(files, prompt, count=5):
    ids = torch.tensor([[1, *ids_of(prompt + "[assistant]")]])
    new = files.compiled.generate(ids, max_new_tokens=count)[0, ids.shape[1] :]
    return tiny_tokenizer().decode(new, skip_special_tokens=True) + "\n"


def test_turns_follow_each_other_and_only_the_new_tokens_run(chat, files, steps):
    result = chat("Hi\n\nOne\\\ntwo\n/reset\n/Hi\n/exit\nUnread\n", "--system", "Brief")
    prefills = [count for _, count in steps if count > 1]
    opening = "[system]Brief\n"
    first = answer(files, turn := f"{opening}[user]Hi\n")
    second = answer(files, f"{turn}[assistant]{first}[user]One\ntwo\n")
    assert result.out == first + second + answer(files, f"{opening}[user]/Hi\n")
    assert len(prefills) == 3 and prefills[1] == 1 + len("\n[user]One\ntwo\n[assistant]")
    assert "after 5 tokens, at the limit of -n" in result.err


def test_an_assistant_and_lookup_change_no_answer(chat, files, steps):
    plain, count = chat("Hi\nHi\n").out, len(steps)
    assert chat("Hi\nHi\n", "--assistant-model", files.artifact, "--prompt-lookup-num-tokens", 2).out == plain
    assert max(size for _, size in steps[count + 1 : count + 8]) > 1
    assert "needs --assistant-model" in chat("Hi\n", "--num-assistant-tokens", 2, status=1).err


def test_a_cache_that_cannot_be_reused_is_mentioned_once(chat, monkeypatch):
    reused = chat("A\nB\nC\n")
    monkeypatch.setattr("qcompile.cli.conversation.is_ours", lambda cache: False)
    reread, warning = chat("A\nB\nC\n"), "reads the whole conversation again"
    assert reread.out == reused.out and (reread.err.count(warning), reused.err.count(warning)) == (1, 0)


def test_the_oldest_turns_are_dropped_when_the_context_is_full(chat, files):
    result = chat(f"{'a' * 30}\n{'b' * 10}\n{'c' * 20}", "--system", "S")
    assert result.err.count("The context of 128 tokens is full, so the oldest 2 turns are forgotten.") == 1
    assert result.out.endswith(answer(files, f"[system]S\n[user]{'c' * 20}\n"))


@pytest.mark.parametrize(
    ("line", "cause"), [("x" * 200, "no room in the model's context of 128"), ("/image a.png", "takes no pictures")]
)
def test_an_error_ends_a_pipe_and_costs_a_terminal_one_message(chat, files, line, cause):
    first = answer(files, "[user]Hi\n")
    piped, typed = chat(f"Hi\n{line}\nSo\n", status=1), chat(f"Hi\n{line}\nSo\n", is_terminal=True)
    assert cause in piped.err and piped.out == first
    assert cause in typed.err and typed.out == first + answer(files, f"[user]Hi\n[assistant]{first}[user]So\n")


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_stops_an_answer(chat, files, monkeypatch, presses):
    put, left = TextStream.put, [signal.SIGINT] * presses

    def pressing(self, tokens):
        put(self, tokens)
        while self.steps == 1 and left:
            signal.raise_signal(left.pop())

    monkeypatch.setattr(TextStream, "put", pressing)
    handler, result = signal.getsignal(signal.SIGINT), chat("Hi\nSo\n")
    first = answer(files, "[user]Hi\n", 3 - presses)
    kept = f"[user]Hi\n[assistant]{first}" * (presses == 1)
    assert result.out == first + answer(files, kept + "[user]So\n")
    assert "Stopped." in result.err and signal.getsignal(signal.SIGINT) is handler


def test_ctrl_c_at_the_prompt_drops_what_was_typed(chat, files, monkeypatch):
    keys = iter(["Oops\\", KeyboardInterrupt(), "Hi", EOFError()])

    def typed(prompt):
        if isinstance(key := next(keys), BaseException):
            raise key
        return key

    monkeypatch.setattr(builtins, "input", typed)
    assert chat("", is_terminal=True).out == answer(files, "[user]Hi\n")


def test_an_adapter_answers(chat, files, tmp_path):
    pytest.importorskip("peft")
    from adapters.lora import saved, with_peft

    folder, adapted = saved(with_peft(copy.deepcopy(files.original)), tmp_path), copy.deepcopy(files.compiled)
    adapted.load_adapter(folder)
    expected = answer(SimpleNamespace(compiled=adapted), "[user]Hi\n")
    assert chat("Hi\n", "--adapter", folder).out == expected != answer(files, "[user]Hi\n")


def test_a_model_without_a_template_is_refused(chat, tmp_path):
    tiny_tokenizer(chat=False).save_pretrained(tmp_path)
    assert "has no chat template" in chat("Hi\n", "--tokenizer", tmp_path, status=1).err
