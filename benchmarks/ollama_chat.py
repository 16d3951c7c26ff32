"""Check that an exported GGUF model chats and stops properly in Ollama.

    python benchmarks/ollama_chat.py WORK [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--ollama PROGRAM]

The model is quantized and exported to WORK/export, unless that exists. A private server on the loopback address then
imports it twice: with the export's Modelfile, and as the bare file, for which Ollama picks a template itself. Nothing
is pulled. Each holds two greedy conversations, one with a system message. At each turn, Ollama's prompt and its number
of tokens are compared with transformers'. The status is 1 if an answer does not stop by itself or shows a special
token, or if a prompt under the Modelfile differs.
"""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import transformers

import qcompile

QUESTIONS = ("What is the capital of France?", "And what is the capital of Italy?", "Thank you. Say goodbye.")
OPENINGS = ([], [{"role": "system", "content": "Answer in one short sentence."}])
LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def server(program, log):
    """Yield the environment of a server that has its own port, home and models."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*probe.getsockname())
    with tempfile.TemporaryDirectory() as home, log.open("w") as output:
        own = {"HOME": home, "OLLAMA_MODELS": f"{home}/models", "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
        environment = {"PATH": os.environ["PATH"], **own}
        with subprocess.Popen([program, "serve"], env=environment, stdout=output, stderr=output) as process:
            try:
                while process.poll() is None and not is_up(address):
                    time.sleep(0.2)
                yield environment
            finally:
                process.terminate()


def is_up(address):
    with contextlib.suppress(OSError), LOCAL.open(f"http://{address}/api/version", timeout=5):
        return True
    return False


def chat(address, name, messages, threads, **fields):
    options = {"temperature": 0, "num_predict": 512, "num_ctx": 2048, "num_thread": threads}
    body = {"model": name, "messages": messages, "stream": False, "options": options, **fields}
    with LOCAL.open(f"http://{address}/api/chat", json.dumps(body).encode(), timeout=600) as reply:
        return json.load(reply)


def converse(address, name, tokenizer, threads):
    """Print each turn, and yield whether its answer is clean and whether its prompt is transformers'."""
    special = [x.content for x in tokenizer.added_tokens_decoder.values() if x.special]
    for messages in map(list, OPENINGS):
        for question in QUESTIONS:
            messages.append({"role": "user", "content": question})
            prompt = chat(address, name, messages, threads, _debug_render_only=True)["_debug_info"]["rendered_template"]
            reply = chat(address, name, messages, threads)
            expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            is_same = tokenizer(prompt)["input_ids"] == expected and reply["prompt_eval_count"] == len(expected)
            answer = reply["message"]["content"]
            print(f"{name}: {reply['done_reason']}, {'the same' if is_same else 'another'} prompt, {answer!r:.150}")
            if not is_same and question == QUESTIONS[0]:
                print(f"  Ollama: {prompt!r}\n  transformers: {tokenizer.decode(expected)!r}")
            yield reply["done_reason"] == "stop" and answer.strip() and not any(x in answer for x in special), is_same
            messages.append({"role": "assistant", "content": answer})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ollama", default="ollama")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--method", default="auto", help="rtn is the quickest")
    args = parser.parse_args()
    if not (export := args.work / "export").exists():
        qcompile.compile(args.model, target="gguf", method=args.method, kernels="reference").export(export, "gguf")
    (args.work / "Bare").write_text("FROM ./export/model.gguf\n")
    tokenizer, passed = transformers.AutoTokenizer.from_pretrained(args.model), True
    with server(args.ollama, args.work / "server.log") as environment:
        for name, file in {"modelfile": export / "Modelfile", "bare": args.work / "Bare"}.items():
            created = subprocess.run([args.ollama, "create", name, "-f", file], env=environment, capture_output=True)
            if created.returncode:
                sys.exit(created.stderr.decode())
            clean, same = zip(*converse(environment["OLLAMA_HOST"], name, tokenizer, args.threads), strict=True)
            print(
                f"{name}: of {len(clean)} turns, {sum(map(bool, clean))} stop cleanly, {sum(same)} have the same prompt"
            )
            passed &= all(clean) and (all(same) or name == "bare")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
