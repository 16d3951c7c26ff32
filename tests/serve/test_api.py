"""What a client of a language model gets, against `generate`, the forward call, PEFT and lm-eval."""

import base64
import copy
import io
import json
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
import torch
from serve.running import old_completions, running
from tokenizer import ids_of

import qcompile

pytestmark = old_completions

NAME = "org/tiny"
HELLO = [{"role": "user", "content": "Hello there"}]
PROMPT = [1, *ids_of("Once upon a")]
PLAIN = {0: -100, 1: -100, 3: -100}  # a bias against the special tokens, which an answer's text leaves out
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY | {"additionalProperties": False}}}]


def complete(server, prompt=PROMPT, **fields):
    return server.client.completions.create(**{"model": NAME, "prompt": prompt, "temperature": 0} | fields)


def chat(server, messages=HELLO, **fields):
    return server.client.chat.completions.create(**{"model": NAME, "messages": messages, "temperature": 0} | fields)


def generated(model, ids, count=16, **options):
    new = model.generate(torch.tensor([ids]), max_new_tokens=count, **options)[0, len(ids) :]
    return model.tokenizer.decode(new, skip_special_tokens=True)


def log_probabilities(model, ids):
    return model(torch.tensor([ids])).logits[0].log_softmax(-1)


def saying(text):
    """For `intercept`: the model writes `text`, and stops."""
    tokens = [*ids_of(text), 2]
    return lambda request, new, scores: scores.index_fill(1, torch.tensor([tokens[len(new)]]), 1e4)


def test_a_greedy_chat_is_what_generate_gives(server, chat_files):
    ids = chat_files.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    answer = chat(server, max_completion_tokens=12)
    assert answer.choices[0].message.content == generated(chat_files.compiled, ids, 12)
    assert (answer.object, answer.model, answer.choices[0].finish_reason) == ("chat.completion", NAME, "length")
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (len(ids), 12, len(ids) + 12)


def test_each_form_of_prompt(server, chat_files):
    other = [1, *ids_of("Why")]
    first, second = (generated(chat_files.compiled, ids) for ids in (PROMPT, other))
    for prompt in ("Once upon a", PROMPT):
        assert complete(server, prompt).choices[0].text == first
    for prompts in (["Once upon a", "Why"], [PROMPT, other]):
        answer = complete(server, prompts, n=2)
        assert [(x.index, x.text) for x in answer.choices] == list(enumerate([first, first, second, second]))
        assert answer.usage.prompt_tokens == len(PROMPT) + len(other)


def test_clients_at_once_get_what_each_gets_alone(server, chat_files):
    prompts = [[1, *ids_of("ab" * length)] for length in range(1, 7)]
    with ThreadPoolExecutor(6) as pool:
        texts = list(pool.map(lambda ids: complete(server, ids, max_tokens=8).choices[0].text, prompts))
    assert texts == [generated(chat_files.compiled, ids, 8) for ids in prompts]


def test_a_streamed_chat_adds_up_to_the_plain_one(server):
    fields = {"model": NAME, "messages": HELLO, "n": 2, "seed": 5, "max_tokens": 30, "logprobs": True}
    plain = server.client.chat.completions.create(**fields)
    chunks = list(server.client.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True}))
    for choice in plain.choices:
        own = [x for chunk in chunks for x in chunk.choices if x.index == choice.index]
        assert "".join(x.delta.content or "" for x in own) == choice.message.content
        assert [y.token for x in own for y in x.logprobs.content] == [y.token for y in choice.logprobs.content]
        assert [x.delta.role for x in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [x.finish_reason for x in own] == [None] * (len(own) - 1) + [choice.finish_reason]
    assert chunks[-1].choices == [] and chunks[-1].usage.total_tokens == plain.usage.total_tokens
    assert {(x.id, x.object) for x in chunks} == {(chunks[0].id, "chat.completion.chunk")}


def test_a_streamed_completion_adds_up_to_the_plain_one(server):
    fields = {"echo": True, "logprobs": 0, "max_tokens": 30}
    plain, chunks = (
        complete(server, **fields).choices[0],
        [x.choices[0] for x in complete(server, **fields, stream=True)],
    )
    assert "".join(x.text for x in chunks) == plain.text
    assert [y for x in chunks for y in x.logprobs.text_offset] == plain.logprobs.text_offset
    raw = server.send("POST", "/v1/completions", {"prompt": "a", "stream": True})
    assert raw.content.endswith(b"}\n\ndata: [DONE]\n\n") and "text/event-stream" in raw.getheader("content-type")


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_text_and_is_left_out(server, intercept, stream):
    intercept(server, saying("one EN two END three"))
    answer = complete(server, stop=["END", "zz"], max_tokens=40, stream=stream)
    choices = [x.choices[0] for x in answer] if stream else answer.choices
    assert ("".join(x.text for x in choices), choices[-1].finish_reason) == ("one EN two ", "stop")


def test_the_stop_token_with_min_tokens_and_ignore_eos(server):
    def ending(**extra):
        answer = complete(server, logit_bias={2: 100}, max_tokens=6, extra_body=extra)
        return answer.usage.completion_tokens, answer.choices[0].finish_reason

    assert [ending(), ending(min_tokens=3), ending(ignore_eos=True)] == [(1, "stop"), (4, "stop"), (6, "length")]


def test_a_seed_repeats_a_sample_and_choices_differ(server):
    first, again, other = ([x.text for x in complete(server, temperature=1, n=2, seed=s).choices] for s in (7, 7, -70))
    assert first == again and len({*first, *other}) == 4
    assert len({complete(server, temperature=1).choices[0].text for _ in range(2)}) == 2


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-30}], ids=str)
def test_the_narrowest_sampling_is_greedy(server, narrowing):
    assert complete(server, temperature=2, extra_body=narrowing).choices[0].text == complete(server).choices[0].text


def test_no_top_k_applies_unasked(server, chat_files):
    answer = complete(server, temperature=100, n=24, max_tokens=1, seed=0, logprobs=0)
    fiftieth = log_probabilities(chat_files.compiled, PROMPT)[-1].topk(50).values[-1]
    assert min(x.logprobs.token_logprobs[0] for x in answer.choices) < fiftieth - 1e-3


def test_the_generation_config_gives_the_defaults(language_service, chat_files):
    model = qcompile.load(chat_files.artifact, kernels="reference")
    model.generation_config.update(do_sample=False, repetition_penalty=5.0)
    penalised, plain = generated(model, PROMPT, 30), generated(chat_files.compiled, PROMPT, 30)
    with language_service(model) as service, running(service) as server:
        assert complete(server, temperature=None, max_tokens=30).choices[0].text == penalised != plain
        assert complete(server, max_tokens=30, extra_body={"repetition_penalty": 1}).choices[0].text == plain


def test_penalties_and_bias_follow_openais_formula(server, chat_files):
    ids, bias = list(PROMPT), {2: -100, 40: 4.5, 41: 3, PROMPT[2]: 2}
    for _ in range(16):
        scores = log_probabilities(chat_files.compiled, ids)[-1].tolist()
        counts = Counter(ids[len(PROMPT) :])
        scores = [x + bias.get(t, 0) - counts[t] * 0.7 + (counts[t] > 0) * 0.4 for t, x in enumerate(scores)]
        ids.append(scores.index(max(scores)))
    text = complete(server, logit_bias=bias, frequency_penalty=0.7, presence_penalty=-0.4).choices[0].text
    assert text == chat_files.tokenizer.decode(ids[len(PROMPT) :], skip_special_tokens=True)
    assert text != complete(server, logit_bias=bias).choices[0].text


def test_a_chats_logprobs_are_the_models(server, chat_files):
    choice = chat(server, max_tokens=5, logprobs=True, top_logprobs=3, logit_bias=PLAIN).choices[0]
    ids = chat_files.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    new = ids_of(choice.message.content)
    expected = log_probabilities(chat_files.compiled, ids + new)[len(ids) - 1 : -1]
    assert bytes(byte for x in choice.logprobs.content for byte in x.bytes).decode() == choice.message.content
    for entry, token, row in zip(choice.logprobs.content, new, expected, strict=True):
        assert entry.logprob == pytest.approx(float(row[token]), abs=1e-3)
        assert [x.logprob for x in entry.top_logprobs] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)


def test_logprobs_line_up_with_a_text_that_leaves_a_token_out(server, intercept):
    tokens = [*ids_of("a"), 1, *ids_of("b"), 2]
    intercept(server, lambda request, new, scores: scores.index_fill(1, torch.tensor([tokens[len(new)]]), 1e4))
    choice = complete(server, logprobs=0).choices[0]
    assert (choice.text, choice.logprobs.text_offset) == ("ab", [0, 1, 1, 2])
    entries = chat(server, logprobs=True).choices[0].logprobs.content
    assert [(x.token, bytes(x.bytes)) for x in entries] == [("a", b"a"), ("<s>", b""), ("b", b"b")]


def test_a_stop_token_that_the_model_cannot_write_is_passed_over(language_service, chat_files):
    model = qcompile.load(chat_files.artifact, kernels="reference")
    model.generation_config.eos_token_id = 50256
    wanted = {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}
    with language_service(model) as service, running(service) as server:
        assert chat(server, response_format=wanted).choices[0].message.content == "7"


@pytest.mark.parametrize("count", [0, 1])
def test_echo_scores_the_prompt(server, chat_files, count):
    choice = complete(server, "Once upon a", echo=True, logprobs=2, max_tokens=count, logit_bias=PLAIN).choices[0]
    ids, found = [1, *ids_of(choice.text)], choice.logprobs
    expected = log_probabilities(chat_files.compiled, ids)[:-1]
    assert ids[: len(PROMPT)] == PROMPT and len(ids) == len(PROMPT) + count
    assert found.tokens == ["<s>", *choice.text] and found.text_offset == [0, *range(len(choice.text))]
    assert found.token_logprobs[0] is None and found.top_logprobs[0] is None
    assert found.token_logprobs[1:] == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-3)
    assert [max(x.values()) for x in found.top_logprobs[1:]] == pytest.approx(expected.amax(1).tolist(), abs=1e-3)


def test_json_stays_valid_for_any_number_and_any_string():
    from qcompile.serve.http.failures import to_json

    for text, kept in (("é", "é"), ("é\ud800", "é?")):
        assert json.loads(to_json([text, -math.inf, math.nan]).decode()) == [kept, None, None]


def test_a_second_turn_reuses_the_first(server):
    history = [{"role": "user", "content": "A long story. " * 25}]
    cached, first = server.metric("cached_tokens_total"), chat(server, history, max_tokens=4)
    second = chat(server, [*history, first.choices[0].message, *HELLO], max_tokens=4)
    counts = [x.usage.prompt_tokens_details.cached_tokens for x in (first, second)]
    assert counts[0] < 20 and 250 < counts[1] < second.usage.prompt_tokens
    assert server.metric("cached_tokens_total") - cached == sum(counts)


def test_a_tool_call_and_its_result(server, chat_files, intercept):
    choice = chat(server, tools=TOOLS, tool_choice="required", parallel_tool_calls=False).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    city = json.loads(call.function.arguments)["city"]

    prompts = []
    intercept(server, lambda request, new, scores: prompts.append(request.prompt) or scores)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    for sent_back in (choice.message, choice.message.model_dump()):
        answer = chat(server, [*HELLO, sent_back, result], tools=TOOLS, max_tokens=4)
        text = chat_files.tokenizer.decode(prompts[-1])
        assert text.endswith(f'"arguments": {{"city": "{city}"}}}}</tool_call></s>[tool]Rain</s>[assistant]')
        assert answer.choices[0].message.content == generated(chat_files.compiled, prompts[-1], 4)


@pytest.mark.parametrize(("is_parallel", "cities"), [(True, ["Oslo", "Lima"]), (False, ["Oslo"])])
def test_calls_that_the_model_chooses_are_streamed(server, intercept, is_parallel, cities):
    call = '<tool_call>{{"name": "weather", "arguments": {{"city": "{}"}}}}</tool_call>'.format
    intercept(server, saying("Well." + call("Oslo") + call("Lima")))
    fields = {"model": NAME, "messages": HELLO, "tools": TOOLS, "parallel_tool_calls": is_parallel}
    with server.client.chat.completions.stream(**fields) as stream:
        choice = stream.get_final_completion().choices[0]
    assert [json.loads(x.function.arguments)["city"] for x in choice.message.tool_calls] == cities
    assert len({x.id for x in choice.message.tool_calls}) == len(cities)
    assert (choice.message.content, choice.finish_reason) == ("Well.", "tool_calls")
    assert chat(server, [*HELLO, choice.message], max_tokens=1).choices


def test_tool_choice_none_hides_the_tools(server):
    hidden, plain = chat(server, tools=TOOLS, tool_choice="none", max_tokens=1), chat(server, max_tokens=1)
    assert hidden.usage.prompt_tokens == plain.usage.prompt_tokens


def test_reasoning_is_set_apart(server, intercept):
    intercept(server, saying("Hm.</think>Yes."))
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    message = chat(server, extra_body=thinking).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes.")
    deltas = [x.choices[0].delta for x in chat(server, extra_body=thinking, stream=True)]
    assert "".join(getattr(x, "reasoning_content", "") for x in deltas) == "Hm."


class Pet(pydantic.BaseModel, extra="forbid", strict=True):
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=0, le=30)
    name: str = pydantic.Field(max_length=4)


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # from the client, as it sends a parsed message back
def test_fifty_sampled_answers_fit_their_schema(server):
    answer = server.client.chat.completions.parse(model=NAME, messages=HELLO, response_format=Pet, n=50, seed=0)
    pets = [Pet.model_validate_json(x.message.content) for x in answer.choices]
    assert len(pets) == 50 and len(set(map(repr, pets))) > 40
    assert chat(server, [*HELLO, answer.choices[0].message], max_tokens=1).choices


def test_a_json_object(server):
    closing = {ids_of("}")[0]: 100}
    assert chat(server, response_format={"type": "json_object"}, logit_bias=closing).choices[0].message.content == "{}"


def test_a_picture(language_service):
    from vision import PICTURE, llava, llava_processor

    def asking(url):
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}]
        return [{"role": "user", "content": parts}]

    original, processor = llava(), llava_processor()
    model = qcompile.compile(original, "float", tokenizer=processor, kernels="reference")
    with language_service(model) as service, running(service) as server:
        for picture in (PICTURE, PICTURE.rotate(180)):  # the same tokens, so a cache must not confuse the two
            picture.save(file := io.BytesIO(), "PNG")
            url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
            choice = chat(server, asking(url), max_tokens=6, logprobs=True).choices[0]
            inputs = processor(picture, "<s>[user]<image>What is it?", add_special_tokens=False, return_tensors="pt")
            new = original.generate(**inputs, max_new_tokens=6)[0, inputs.input_ids.shape[1] :]
            assert choice.message.content == processor.decode(new, skip_special_tokens=True)
            best = original(**inputs).logits[0, -1].log_softmax(0).max().item()
            assert choice.logprobs.content[0].logprob == pytest.approx(best, abs=1e-4)
        for url in (f"http://127.0.0.1:{server.port}/health", __file__):
            with pytest.raises(openai.BadRequestError, match="must be a data URL"):
                chat(server, asking(url))
        assert server.metric("requests_total", route="/health") == 0


def test_adapters_are_chosen_by_name(language_service, chat_files, tmp_path):
    from adapters.lora import saved, with_peft

    folders = {name: str(saved(with_peft(chat_files.original, seed=ord(name)), tmp_path / name)) for name in "abc"}
    model, expected = qcompile.load(chat_files.artifact, kernels="reference"), {}
    for name in "ab":
        model.load_adapter(folders[name], name)
        expected[name] = generated(model, PROMPT)
    model.set_adapter(["a", "b"])
    expected[NAME] = generated(model, PROMPT)
    (other := copy.deepcopy(model)).load_adapter(folders["c"], "c")
    expected["c"] = generated(other, PROMPT)
    assert len({*expected.values(), generated(chat_files.compiled, PROMPT)}) == 5

    with pytest.raises(qcompile.QCompileError, match="has an adapter named 'a' already"):
        language_service(model, {"a": folders["c"]})
    with language_service(model, {"c": folders["c"]}) as service, running(service) as server:
        assert [x.id for x in server.client.models.list()] == [NAME, "a", "b", "c"]
        with ThreadPoolExecutor(4) as pool:
            answers = pool.map(lambda name: complete(server, model=name), expected)
        assert {x.model: x.choices[0].text for x in answers} == expected


def test_lm_eval_scores_as_it_does_in_process(server, chat_files, tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI
    from lm_eval.tasks import TaskManager

    texts = [f"{n} + {n} =" for n in range(4)]
    rows = [{"text": x, "choices": [generated(chat_files.compiled, ids_of(x), 2), "42"], "label": 0} for x in texts]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"data_files": {"test": str(tmp_path / "sums.jsonl")}, "cache_dir": str(tmp_path)}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "text"}
    choose = {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
    write = {"task": "write", "output_type": "generate_until", "doc_to_target": "{{choices[0]}}"}
    write["generation_kwargs"] = {"until": ["\n"], "max_gen_toks": 2, "do_sample": False}

    def evaluated(model):
        tasks = [common | choose | {"target_delimiter": ""}, common | write]
        result = lm_eval.evaluate(model, TaskManager(include_defaults=False).load(tasks), bootstrap_iters=0)
        scores, greedy = zip(*(x for row in result["samples"]["choose"] for x in row["filtered_resps"]), strict=True)
        return scores, greedy, [x["resps"] for x in result["samples"]["write"]], result["results"]

    scores, *rest = evaluated(HFLM(chat_files.compiled, tokenizer=chat_files.tokenizer, add_bos_token=False))
    url, folder = f"{server.client.base_url}completions", str(chat_files.artifact)
    served = LocalCompletionsAPI(url, "huggingface", model=NAME, tokenizer=folder, batch_size=3)
    assert evaluated(served) == (pytest.approx(scores, abs=1e-3), *rest) and set(rest[0]) == {True, False}


def test_drafts_keep_to_a_schema_and_are_counted(server, language_service):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": "abcabcabcabcabcabcabcabx"}}}
    with language_service(prompt_lookup_num_tokens=3) as service, running(service) as drafting:
        found, expected = (chat(x, HELLO, response_format=schema, max_tokens=40).choices for x in (drafting, server))
        drafted, accepted = (drafting.metric(f"{x}_tokens_total") for x in ("drafted", "accepted"))
    assert found == expected and 6 <= accepted < drafted and not server.metric("drafted_tokens_total")


def test_models_health_and_metrics(server):
    card = server.client.models.retrieve(NAME)
    assert [card] == list(server.client.models.list()) and (card.id, card.max_model_len) == (NAME, 1024)
    assert server.send("GET", "/health").status == server.send("HEAD", "/health").status == 200
    names = ("prompt_tokens_total", "completion_tokens_total", "time_to_first_token_seconds_count")
    before = [server.metric(name, model=NAME) for name in names]
    usage = complete(server, n=2).usage
    gains = [server.metric(name, model=NAME) - old for name, old in zip(names, before, strict=True)]
    assert gains == [usage.prompt_tokens, usage.completion_tokens, 1]
    assert server.metric("requests_total", route="/v1/completions", status="200") > 0
    assert server.metric("waiting") == 0 and server.metric("cache_bytes") <= server.metric("cache_limit_bytes") > 0
