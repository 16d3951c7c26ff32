"""Speculative decoding beside plain decoding, on answers that repeat their prompt and on free text.

    python benchmarks/speculation.py ARTIFACT [--larger ARTIFACT] [--only generate server assistant index]

ARTIFACT is a chat model, such as SmolLM2-135M-Instruct, and it assists the `--larger` one. The two ways take turns,
must give the same tokens, and are timed from the first new token to the last. "Repeated" is the share of an answer's
4-grams that occur earlier in the text, which shows whether free text has begun to loop.
"""

import argparse
import random
import statistics
import sys
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from serving import NAME, ids_of, server, user

import qcompile
from qcompile.cli.timing import Stopwatch
from qcompile.runtime.options import GenerationOptions
from qcompile.runtime.speculation.lookup import Match
from qcompile.serve.request import Request
from qcompile.serve.scheduler import Scheduler

LETTER = """Dear Ms. Okafor,

Thank you for you're letter of 14 March about the damaged shelving units. We have checked our records, and the order \
left our warehouse in Leeds on 2 March in good condition. The carrier has since confirmed that the pallet were dropped \
during unloading. We will send four new units on Monday at no charge, and our driver will collect the damaged ones at \
the same time. Please make sure that someone is their between nine and twelve to sign for the delivery. If that time \
does not suit you, call our office and we will arrange an other day.

Yours sincerely,
Martin Reyes"""
NOTICE = """The town library will close for repairs from 3 June until 21 July. During that time, books can be returned \
to the box outside the post office on Mill Street. No fines will be charged while the building is closed. The \
children's reading hour will move to the community hall, where it will take place every Saturday at ten. Members who \
have reserved a book will receive an email when it is ready to collect. The library will reopen with a new roof, \
better lighting and twelve more computers."""
ARTICLE = """The footbridge over the river Teme was opened in 1908, after a flood had carried away the wooden one \
that stood in the same place. It was paid for by the owners of the paper mill, whose workers lived on the far bank \
and had otherwise to walk three miles to the nearest crossing. The iron for its two arches was cast in Derby and \
brought to the site by canal. For most of the next century the bridge needed nothing but paint. In 2019, however, an \
inspection found that rust had eaten through several of the bolts under the deck, and the council closed it the same \
afternoon. Repairs were expected to take six months. They took three years, partly because the original drawings had \
been lost, and partly because a colony of bats was discovered in the western pier. Engineers had to measure every \
part by hand before a foundry in Sheffield could make copies. The bats were given a new home in a box on the bank, \
which they have so far ignored. The bridge reopened last spring with a brass band and a procession of schoolchildren. \
About nine hundred people now cross it every day, and the cafe at its eastern end has had to buy more chairs."""
ORDERS = """Order 1041: Hannah Lindqvist bought a walnut dining table, to be delivered to 18 Harbour Road, Bristol.
Order 1042: Tomasz Wieczorek bought two linen armchairs, to be delivered to 7 Castle Terrace, Edinburgh.
Order 1043: Priya Raghunathan bought a brass floor lamp, to be delivered to 52 Orchard Lane, Cambridge.
Order 1044: Declan Fitzpatrick bought an oak bookcase, to be delivered to 230 Station Approach, Belfast."""
CODE = """def summarize(rows, limit):
    totals = {}
    for row in rows:
        if row["amount"] is None:
            continue
        key = row["customer"].strip().lower()
        totals[key] = totals.get(key, 0) + row["amount"]
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    for position, (customer, amount) in enumerate(ranked[:limit], start=1):
        print(f"{position}. {customer}: {amount:.2f}")
    return dict(ranked[:limit])"""
CLASS = """class Inventory:
    def __init__(self, capacity=100):
        self.capacity = capacity
        self.items = {}

    def add(self, name, count):
        if count <= 0:
            raise ValueError("the count must be positive")
        if sum(self.items.values()) + count > self.capacity:
            raise OverflowError(f"there is no room for {count} of {name}")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count):
        left = self.items.get(name, 0) - count
        if left < 0:
            raise KeyError(f"only {left + count} of {name} are in stock")
        if left == 0:
            del self.items[name]
        else:
            self.items[name] = left

    def report(self):
        width = max(len(name) for name in self.items)
        for name, count in sorted(self.items.items()):
            print(name.ljust(width), count)"""
REPEATING = {
    "proofread a letter": f"Fix the spelling and grammar mistakes in this letter.\n\n{LETTER}",
    "edit an article": f"Rewrite this text, replacing the word council with town.\n\n{ARTICLE}",
    "change a word": f"Rewrite this notice, replacing the word library with museum.\n\n{NOTICE}",
    "reword a notice": f"Rewrite this notice in a friendlier tone.\n\n{NOTICE}",
    "extract sentences": f"List the sentences of this notice as bullet points.\n\n{NOTICE}",
    "extract fields": f"List each customer's name, purchase and address.\n\n{ORDERS}",
    "rename in code": f"Rename the variable totals to sums in this function.\n\n```python\n{CODE}\n```",
    "annotate a class": f"Add type hints to this class.\n\n```python\n{CLASS}\n```",
    "document code": f"Add a docstring to this function.\n\n```python\n{CODE}\n```",
}
FREE = {
    "a story": "Write a short story about a lighthouse keeper.",
    "an explanation": "Explain how vaccines work.",
    "travel advice": "What should I see on a weekend in Lisbon?",
    "an opinion": "Is it better to live in a city or in the country? Give your reasons.",
}
MODES = {"greedy": {"do_sample": False}, "sampled": {"do_sample": True, "temperature": 0.7, "top_p": 0.9}}
NEW_TOKENS, FREE_TOKENS, OFF = 400, 200, {"prompt_lookup_num_tokens": 0}


def limit_of(prompt: str) -> int:
    """A small model that goes on for long begins to loop."""
    return FREE_TOKENS if prompt in FREE.values() else NEW_TOKENS


def decoded(model: Any, ids: torch.Tensor, **options: Any) -> tuple[list[int], float]:
    torch.manual_seed(0)
    text = model.generate(ids, streamer=(clock := Stopwatch()), **options)
    return text[0].tolist(), clock.decode_rate or 0.0


def repeated(text: list[int], start: int) -> float:
    grams = list(zip(text, text[1:], text[2:], text[3:], strict=False))
    return statistics.mean(grams[at] in grams[:at] for at in range(start - 3, len(grams)))


def compare(model: Any, prompts: dict[str, str], rounds: int, **drafting: Any) -> None:
    print("| prompt | choice | tokens | repeated | plain, tokens/s | with drafts | ratio |")
    for name, prompt in prompts.items():
        ids = ids_of(model, [user(prompt)])
        for mode, options in MODES.items():
            options = options | {"max_new_tokens": limit_of(prompt)}
            rates, texts = ([], []), []
            for turn in range(2 * rounds):
                drafts = (turn + turn // 2) % 2  # so that each goes first as often
                text, rate = decoded(model, ids, **options, **drafting if drafts else OFF)
                rates[drafts].append(rate), texts.append(text)
            if any(text != texts[0] for text in texts):
                sys.exit(f"Drafts have changed the tokens of {name!r}, {mode}.")
            ratio = statistics.median(with_drafts / plain for plain, with_drafts in zip(*rates, strict=True))
            sizes = f"{len(text) - ids.shape[1]} | {repeated(text, ids.shape[1]):.0%}"
            speeds = " | ".join(f"{statistics.median(x):.0f}" for x in rates)
            print(f"| {name} | {mode} | {sizes} | {speeds} | {ratio:.2f} |", flush=True)


def generate(arguments: argparse.Namespace) -> None:
    compare(qcompile.load(arguments.artifact), REPEATING | FREE, arguments.rounds)


def assistant(arguments: argparse.Namespace) -> None:
    if arguments.larger is None:
        return print("Give --larger to time an assistant.")
    model, smaller = map(qcompile.load, (arguments.larger, arguments.artifact))
    prompts = {name: (REPEATING | FREE)[name] for name in ("reword a notice", "an explanation")}
    compare(model, prompts, arguments.rounds, assistant_model=smaller, **OFF)
    for mode, options in MODES.items():
        with closing(Scheduler(model, assistant_model=smaller, **OFF)) as scheduler:
            settings = GenerationOptions(**options, eos_token_id=model.tokenizer.eos_token_id)
            for prompt in prompts.values():
                request = Request(ids_of(model, [user(prompt)])[0].tolist(), lambda _: False, settings, FREE_TOKENS, 0)
                scheduler.submit([request])[0].result.result()
            load = scheduler.load
        print(f"{mode}, in the scheduler: {load.accepted_tokens} of {load.drafted_tokens} drafted tokens were right")


def served(arguments: argparse.Namespace) -> None:
    """Whole requests, whose prompts are cached after the first round, which does not count."""

    def ask(client: Any, prompt: str) -> tuple[str, int]:
        answer = client.chat.completions.create(
            model=NAME, messages=[user(prompt)], temperature=0, max_tokens=limit_of(prompt)
        )
        return answer.choices[0].message.content, answer.usage.completion_tokens

    command = sys.executable, "-m", "qcompile", "serve", arguments.artifact, "--served-model-name", NAME
    print("| prompts | at once | plain, tokens/s | with lookup | ratio |")
    with ExitStack() as stack:
        clients = [stack.enter_context(server(*command, *x))[0] for x in (["--prompt-lookup-num-tokens", 0], [])]
        for name, prompts in (("repeating", [*REPEATING.values()]), ("free", [*FREE.values()])):
            for at_once in (1, len(prompts)):
                rates, answers = ([], []), set()
                for turn in range(2 * arguments.rounds + 2):
                    with ThreadPoolExecutor(at_once) as pool:
                        start, found = time.perf_counter(), tuple(pool.map(partial(ask, clients[turn % 2]), prompts))
                    rates[turn % 2].append(sum(count for _, count in found) / (time.perf_counter() - start))
                    answers.add(found)
                if len(answers) > 1:
                    sys.exit(f"Lookup has changed an answer to the {name} prompts.")
                plain, lookup = (statistics.median(x[1:]) for x in rates)
                print(f"| {name} | {at_once} | {plain:.0f} | {lookup:.0f} | {lookup / plain:.2f} |", flush=True)


def index(_: argparse.Namespace) -> None:
    """The index alone, on tokens with Zipf's frequencies, so that common pairs have long chains."""
    for length in (1000, 100_000):
        tokens = random.Random(0).choices(range(50_000), [1 / rank for rank in range(1, 50_001)], k=length + 2000)
        match, start = Match(ids := array("q", tokens[:length]), None), time.process_time()
        match.update()
        built = time.process_time()
        for token in tokens[length:]:
            ids.append(token)
            match.update()
        each = (time.process_time() - built) / 2000
        print(f"{length:,} tokens: indexed in {1e3 * (built - start):.1f} ms, then {1e6 * each:.1f} us a token")


def main() -> None:
    tasks = {"generate": generate, "server": served, "assistant": assistant, "index": index}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact")
    parser.add_argument("--larger")
    parser.add_argument("--only", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for name in arguments.only:
        tasks[name](arguments)


if __name__ == "__main__":
    main()
