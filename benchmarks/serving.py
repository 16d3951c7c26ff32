"""Conversations and the server on a CPU, with the `openai` package as the client.

    python benchmarks/serving.py reuse | soak | score ARTIFACT
    python benchmarks/serving.py speed ARTIFACT [--llama-cpp FOLDER --gguf FILE]

ARTIFACT is a chat model. FOLDER is a checkout of llama.cpp with `llama-server` built natively in `build`, and FILE the
same model for it. Each server is a process of its own on the loopback address, and shares the cores with its clients.
"""

import argparse
import copy
import json
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

import openai
import psutil
import torch

import qcompile
from qcompile.cli.timing import Stopwatch

NAME, NEW_TOKENS, CLIENTS = "model", 256, 8
TOPICS = ["the sea", "a lost key", "bees", "an old train", "winter", "a lighthouse", "bread", "two rivers"]
CAPITALS = (
    "France Paris,Spain Madrid,Italy Rome,Germany Berlin,Japan Tokyo,Egypt Cairo,Peru Lima,Chile Santiago,Mali Bamako,"
    "Norway Oslo,Sweden Stockholm,Poland Warsaw,Greece Athens,Cuba Havana,Canada Ottawa,Turkey Ankara,Iran Tehran,"
    "Ghana Accra,Nepal Kathmandu,Austria Vienna,Hungary Budapest,Ireland Dublin,Finland Helsinki,Vietnam Hanoi,"
    "Kenya Nairobi"
)


@contextmanager
def server(*command: object) -> Iterator[tuple[openai.OpenAI, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen([*map(str, command), "--port", str(port)], stdout=log, stderr=subprocess.STDOUT)
        try:
            while process.poll() is None:
                with suppress(URLError), urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.5)
            else:
                log.seek(0)
                sys.exit(f"{command[0]} failed:\n{log.read()[-2000:]}")
            yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0), process
        finally:
            process.terminate()
            process.wait()


def ours(arguments: argparse.Namespace) -> Any:
    flags = "--served-model-name", NAME, "--prompt-lookup-num-tokens", 0
    return server(sys.executable, "-m", "qcompile", "serve", arguments.artifact, *flags)


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def ids_of(model: Any, messages: list[dict[str, str]]) -> torch.Tensor:
    return model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]


def generated(model: Any, messages: list[dict[str, str]], count: int, **options: Any) -> str:
    ids = ids_of(model, messages)
    options |= {"max_new_tokens": count, "do_sample": False, "prompt_lookup_num_tokens": 0}
    found = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return model.tokenizer.decode(found[0, ids.shape[1] :], skip_special_tokens=True)


def chat(client: openai.OpenAI, messages: list[dict[str, str]], count: int, **options: Any) -> Any:
    return client.chat.completions.create(model=NAME, messages=messages, max_tokens=count, temperature=0, **options)


def streamed(
    client: openai.OpenAI, messages: list[dict[str, str]], count: int, **options: Any
) -> tuple[str, float, Any]:
    """The text, the seconds to its first piece, and the usage."""
    start, first, text = time.perf_counter(), 0.0, ""
    for chunk in chat(client, messages, count, stream=True, stream_options={"include_usage": True}, **options):
        if chunk.choices and chunk.choices[0].delta.content:
            first, text = first or time.perf_counter() - start, text + chunk.choices[0].delta.content
    return text, first, chunk.usage


def story(model: Any, seed: int, tokens: int) -> str:
    chance, text = random.Random(seed), ""
    while len(ids := model.tokenizer(text)["input_ids"]) < tokens:
        text += "".join(f"On day {chance.randrange(999)} we spoke of {chance.choice(TOPICS)}. " for _ in range(50))
    return model.tokenizer.decode(ids[:tokens])


def reuse(arguments: argparse.Namespace) -> None:
    """A second turn, with and without the first in the cache. A second server has never seen the first."""
    model, times, same = qcompile.load(arguments.artifact), dict[str, list[tuple[float, float]]](), Counter[str]()
    with ours(arguments) as (client, _), ours(arguments) as (fresh, _):
        for seed in range(arguments.rounds + 1):
            history = [{"role": "system", "content": story(model, seed, 1960)}, user("What did we speak of first?")]
            first = model.generate(ids_of(model, history), max_new_tokens=24, return_dict_in_generate=True)
            reply = chat(client, history, 24).choices[0].message.content
            question = "Thank you. Now please tell me a short story about one of those things, and give it a happy end."
            turn = [*history, {"role": "assistant", "content": reply}, user(question)]

            clocks, caches = [Stopwatch(), Stopwatch()], [None, copy.deepcopy(first.past_key_values)]
            starts, texts = [], []
            for clock, cache in zip(clocks, caches, strict=True):
                starts.append(time.perf_counter())
                texts.append(generated(model, turn, 64, past_key_values=cache, streamer=clock))
            (cold, cold_time, _), (warm, warm_time, usage) = (streamed(x, turn, 64) for x in (fresh, client))
            if seed:  # the first round warms up
                times.setdefault("generate", []).append(
                    tuple(x.times[1] - at for x, at in zip(clocks, starts, strict=True))
                )
                times.setdefault("server", []).append((cold_time, warm_time))
                same.update(generate=texts[0] == texts[1], server=cold == warm == texts[0])
    print(
        f"the last prompt had {usage.prompt_tokens} tokens, of which {usage.prompt_tokens_details.cached_tokens} cached"
    )
    for name, pairs in times.items():
        cold, warm = map(statistics.median, zip(*pairs, strict=True))
        print(f"{name}: {cold * 1e3:.0f} ms, and {warm * 1e3:.1f} with reuse: {cold / warm:.1f} x", end="; ")
        print(f"the same text in {same[name]} of {len(pairs)}")


def speed(arguments: argparse.Namespace) -> None:
    """Tokens a second over whole calls, the prompt included."""
    model, answers = qcompile.load(arguments.artifact), dict[int, set[str]]()
    prompts = [[user(f"Write a long story about {topic}.")] for topic in TOPICS]

    def ask(client: openai.OpenAI, stream: bool, is_ours: bool, number: int) -> int:
        call = client, prompts[number], NEW_TOKENS
        if stream:
            text, _, usage = streamed(*call, extra_body={"ignore_eos": True})
        else:
            answer = chat(*call, extra_body={"ignore_eos": True})
            text, usage = answer.choices[0].message.content, answer.usage
        if is_ours:
            answers.setdefault(number, set()).add(text)
        return usage.completion_tokens

    def clients(count: int, *settings: Any) -> int:
        with ThreadPoolExecutor(count) as pool:
            return sum(pool.map(partial(ask, *settings), range(count)))

    with ExitStack() as stack:
        client, _ = stack.enter_context(ours(arguments))
        runs = {"generate": lambda: generated(model, prompts[0], NEW_TOKENS, eos_token_id=None) and NEW_TOKENS}
        for count, stream in ((1, False), (1, True), (CLIENTS, False), (CLIENTS, True)):
            runs[f"{count} at once{', streamed' * stream}"] = partial(clients, count, client, stream, True)
        for flash in ("on", "off") if arguments.llama_cpp else ():
            sizes = "-np", CLIENTS, "-c", 1024 * CLIENTS, "-t", torch.get_num_threads(), "-fa", flash
            binary = arguments.llama_cpp / "build/bin/llama-server"
            peer, _ = stack.enter_context(server(binary, "-m", arguments.gguf, "--host", "127.0.0.1", *sizes))
            for count in (1, CLIENTS):
                runs[f"llama.cpp, {count} at once, flash attention {flash}"] = partial(
                    clients, count, peer, False, False
                )
        rates: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(arguments.rounds + 1):
            for name, run in runs.items():
                start = time.perf_counter()
                rates[name].append(run() / (time.perf_counter() - start))
        for number in range(CLIENTS):
            ask(client, False, True, number)
    base = statistics.median(rates["generate"][1:])
    for name, (_, *values) in rates.items():
        rate = statistics.median(values)
        print(
            f"{name:<44}{rate:>7,.0f} tokens/s ({min(values):,.0f} to {max(values):,.0f}), {rate / base:.2f} x generate"
        )
    print(f"{sum(len(x) == 1 for x in answers.values())} of {CLIENTS} prompts had one answer, alone and in company")


def soak(arguments: argparse.Namespace) -> None:
    """Eight clients send 2,000 requests. No two good ones are alike, and each is compared with `generate`."""
    model, good, resident = qcompile.load(arguments.artifact), [], []
    bad_bodies = [b"{", b"\xff\xfe", b"[]", b'{"model": "other", "messages": [{"role": "user", "content": "Hi"}]}']
    for wrong in ({"messages": 1}, {"temperature": -1}, {"audio": {}}, {"max_tokens": 10**6}, {"messages": []}):
        bad_bodies.append(json.dumps({"model": NAME, "messages": [user("Hi")]} | wrong).encode())

    def request(number: int) -> str:
        chance = random.Random(number)
        messages = [user(f"{story_of[number % 7][: chance.randrange(300)]} Say something of {number}.")]
        kind = chance.choices(["whole", "streamed", "bad body", "hang-up"], [3, 3, 2, 2])[0]
        if kind == "bad body":
            url, headers = f"{client.base_url}chat/completions", {"content-type": "application/json"}
            try:
                urlopen(Request(url, chance.choice(bad_bodies), headers))
            except HTTPError as error:
                if error.code < 500 and json.load(error)["error"]["message"]:
                    return kind
            return "WRONG status"
        if kind == "hang-up":
            with suppress(openai.APITimeoutError):
                endless = {"extra_body": {"ignore_eos": True}, "stream": chance.random() < 0.5}
                with chat(client, messages, 4000, timeout=chance.uniform(0.01, 0.3), **endless) as stream:
                    for _ in zip(range(chance.randrange(4)), stream, strict=False):
                        pass
            return kind
        count = chance.randint(1, 24)
        text = (
            streamed(client, messages, count)[0]
            if kind == "streamed"
            else chat(client, messages, count).choices[0].message.content
        )
        good.append((messages, count, text))
        return kind

    story_of, kinds = [story(model, seed, 100) for seed in range(7)], Counter[str]()
    with ours(arguments) as (client, process), ThreadPoolExecutor(CLIENTS) as pool:
        for start in range(0, 2000, 200):
            kinds.update(pool.map(request, range(start, start + 200)))
            time.sleep(0.5)
            resident.append(round(process.memory_info().rss / 1e6))
        metrics = urlopen(str(client.base_url.join("/metrics"))).read().decode().splitlines()
    print(dict(kinds), *(line for line in metrics if "running" in line or "waiting" in line if line[0] != "#"))
    print(f"resident MB after each 200: {resident}")
    print(f"{sum(text == generated(model, x, count) for x, count, text in good)} of {len(good)} answers are generate's")


def score(arguments: argparse.Namespace) -> None:
    """lm-eval on two tasks about capitals: one of multiple choice, and one of generation."""
    import datasets
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    model, chance, pairs = qcompile.load(arguments.artifact), random.Random(0), [x.split() for x in CAPITALS.split(",")]
    forms = ["The capital of {} is", "Q: What is the capital of {}?\nA:", "{}'s government sits in", "Capital of {}:"]
    rows = []
    for form in forms:
        for country, city in pairs:
            choices = sorted([city, *chance.sample([x for _, x in pairs if x != city], 3)])
            rows.append({"text": form.format(country), "choices": choices, "label": choices.index(city), "city": city})
    common = {"custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)}, "test_split": "test"}
    choice = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
    writing = {"output_type": "generate_until", "doc_to_target": " {{city}}"}
    writing["generation_kwargs"] = {"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False}
    with ours(arguments) as (client, _), tempfile.TemporaryDirectory() as folder:
        model.tokenizer.save_pretrained(folder)
        remote = {"base_url": f"{client.base_url}completions", "model": NAME, "tokenizer": folder}
        for name, settings in {
            "in process": {"model": HFLM(pretrained=model, tokenizer=model.tokenizer)},
            "through the server": {"model": "local-completions", "model_args": remote},
        }.items():
            tasks = [
                common | {"task": x, "doc_to_text": "text"} | y
                for x, y in {"choice": choice, "writing": writing}.items()
            ]
            found = lm_eval.simple_evaluate(**settings, tasks=copy.deepcopy(tasks), bootstrap_iters=0)["results"]
            scores = found["choice"]["acc,none"], found["choice"]["acc_norm,none"], found["writing"]["exact_match,none"]
            print(f"{name}: acc, acc_norm and exact_match on {len(rows)} questions are {scores}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = {x.__name__: x for x in (reuse, speed, soak, score)}
    parser.add_argument("command", choices=commands)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parsed = parser.parse_args()
    commands[parsed.command](parsed)
