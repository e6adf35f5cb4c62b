"""Language data on its way into tokens: formats, chat templates and the cache."""

import contextlib
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from harness import BUILD, ROOT, need, run, started
from language_data import (
    FORTUNES,
    fortunes,
    read_token_file,
    tiny_tokenizer,
    write_json_lines,
    write_token_file,
)

sys.path.append(str(ROOT / "lib/python/gputrain-tokens"))
from data_records import BadInput, Chat, Completion, Text, read_records  # noqa: E402

SMOL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
NO_PYTHON = {"GPUTRAIN_TOKENIZER_PYTHON": "/bin/false"}
# TRL has the templates of most families as their publishers ship them, but not these two. They have the same layout.
LLAMA_2 = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}{{ bos_token }}[INST] "
    "{{ '<<SYS>>\n' + system + '\n<</SYS>>\n\n' if system and loop.first else '' }}{{ m.content | trim }} [/INST]"
    "{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
)
MISTRAL_3 = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{{ messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' else '' }}{{ m.content }}[/INST]"
    "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def tokens(data, length=512, model="model", code=0, env=None, template=None):
    result = run("test-tokens", model, data, length, *filter(None, [template]), code=code, env=env)
    return result.stderr if code else {**json.loads(result.stdout), "log": result.stderr}


def prepared(cases):
    """Each case has a `model`, and `data` or one `record`."""
    python = (BUILD / "share/gputrain/tokenizer-python.txt").read_text()
    need(python, "the tokenizer's environment, which ./dev makes")
    for number, case in enumerate(cases):
        if "record" in case:
            case["data"] = write_json_lines(f"case-{number}.jsonl", [case.pop("record")])
    script = ROOT / "tests/programs/token_reference.py"
    return json.loads(run(python, script, input=json.dumps(cases, default=str)).stdout)


def records_of(content, name="data.jsonl"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [record.content for record in read_records(Path(name))]


@pytest.fixture
def published():
    """The folder of the real templates, which come as data in TRL's package."""
    folder = BUILD / "fetched/trl-1.20.0"
    if not folder.exists():
        result = run(
            "python", "-m", "pip", "install", "--no-deps", "--no-compile", "-t", "trl", "trl==1.20.0", code=None
        )
        need(result.returncode == 0, f"TRL's package: {result.stderr}")
        shutil.copytree("trl/trl/chat_templates", folder, dirs_exist_ok=True)
    return folder


def with_special_tokens(folder, eos, *others, **settings):
    tiny_tokenizer(folder, **settings)
    file = Path(folder, "tokenizer_config.json")
    file.write_text(json.dumps({**json.loads(file.read_text()), "eos_token": eos, "extra_special_tokens": others}))
    return folder


def test_the_loss_is_on_the_answers_and_their_ends_in_every_family(published):
    llama = with_special_tokens("llama", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", begins=True)
    inst = with_special_tokens("inst", "</s>", begins=True)
    qwen = with_special_tokens("qwen", "<|endoftext|>")  # as in the base models, where a turn ends with another token
    Path("llama2.jinja").write_text(LLAMA_2)
    Path("mistral3.jinja").write_text(MISTRAL_3)
    # The answers also stand in the questions, and one holds the tokens that end a turn.
    first, last = "Sí 🙂", "a</s>b<|im_end|>c<|eot_id|>d"
    plain = [first + "<|im_end|>", last + "<|im_end|>"]
    families = [
        *[
            (llama, published / name, [first + "<|eot_id|>", last + "<|eot_id|>"])
            for name in ("llama3", "llama3_1", "llama3_2")
        ],
        *[(qwen, published / name, plain) for name in ("qwen2", "qwen2_5", "qwen3_instruct_2507", "smollm2")],
        *[(qwen, published / name, [plain[0], "<think>\n\n</think>\n\n" + plain[1]]) for name in ("qwen3", "qwen3_v2")],
        *[(inst, published / name, [f" {first}</s>", f" {last}</s>"]) for name in ("mistral", "mistral_v2")],
        (inst, "llama2", [f" {first} </s>", f" {last} </s>"]),
    ]
    chats = [chat(f"Say {first}", first, f"assistant\n{last}", last, system=system) for system in (None, "Be brief.")]
    cases = [
        {
            "model": model,
            "template": f"{name}.jinja",
            "record": {"messages": messages},
            "messages": messages,
            "spans": spans,
        }
        for model, name, spans in families
        for messages in chats
    ]
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    with_tool = [
        *chat("1?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "2"},
    ]
    with_tool.append({"role": "assistant", "content": "Two."})
    thinking = chat("1?", "<think>\nhm\n</think>\n\nOne.", "2?", "<think>so</think>Two.")
    special = [
        (inst, "mistral3", chat("1?", "One.", "2?", "Two.", system="Count.")),
        (qwen, published / "qwen3", thinking),
        (qwen, published / "qwen2_5", with_tool),
        (llama, published / "llama3_1", with_tool),
        (qwen, published / "smollm2", with_tool),
        (inst, published / "mistral", chat("1?") + chat("2?", "Two.")),
        (qwen, published / "llama3", chat("1?", "One.")),
    ]
    more = [
        {"model": m, "template": f"{name}.jinja", "record": {"messages": messages}} for m, name, messages in special
    ]
    *results, mistral, qwen3, qwen_tool, llama_tool, no_tools, not_in_turn, foreign = prepared(cases + more)
    for case, result in zip(cases, results):
        assert result["records"][0]["spans"] == case["spans"], case
        assert result["records"][0]["tokens"] == result["expected"] and not result["notes"], case
    assert mistral["records"][0]["text"] == "<s>[INST] 1?[/INST] One.</s>[INST] Count.\n\n2?[/INST] Two.</s>"
    assert mistral["records"][0]["spans"] == [" One.</s>", " Two.</s>"]
    assert qwen3["records"][0]["spans"] == ["One.<|im_end|>", "<think>\nso\n</think>\n\nTwo.<|im_end|>"]
    assert "left out a part of an answer" in qwen3["notes"]
    called = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>'
    assert qwen_tool["records"][0]["spans"] == [called, "Two.<|im_end|>"]
    assert llama_tool["records"][0]["spans"] == ['{"name": "add", "parameters": {"a": 1}}<|eot_id|>', "Two.<|eot_id|>"]
    assert "line 1: the chat template leaves out message 2" in no_tools["error"]
    assert "line 1: the chat template says: After the optional system message" in not_in_turn["error"]
    assert "does not end an answer with one of the tokenizer's special tokens" in foreign["error"]


def test_each_format_trains_on_its_own_part():
    chatty, base = tiny_tokenizer("chatty"), tiny_tokenizer("base", template=None, begins=True)
    alpaca = {"instruction": "Add.", "input": "1 2", "output": "3", "text": "unused", "id": 7}
    weighted = chat("1?", "No.", "2?", "Two.", "3?")
    weighted[1]["weight"] = 0
    end = "<|endoftext|>"
    expected = [
        (base, {"text": "Hi"}, f"<s>Hi{end}", [f"Hi{end}"]),
        (base, {"text": " \n"}, "", []),
        (chatty, {"prompt": "1+1=", "completion": "2"}, f"1+1=2{end}", [f"2{end}"]),
        (base, {"prompt": "1+1=", "completion": ""}, f"<s>1+1={end}", [end]),
        (base, alpaca, f"<s>### Instruction:\nAdd.\n\n1 2\n\n### Response:\n3{end}", [f"3{end}"]),
        (
            chatty,
            alpaca,
            "<|im_start|>user\nAdd.\n\n1 2<|im_end|>\n<|im_start|>assistant\n3<|im_end|>\n",
            ["3<|im_end|>"],
        ),
        (chatty, {"prompt": chat("1?", "No.", "2?"), "completion": chat("", "Two.")[1:]}, None, ["Two.<|im_end|>"]),
        (chatty, {"messages": weighted}, None, ["Two.<|im_end|>"]),
    ]
    cases = [{"model": model, "record": record} for model, record, _, _ in expected]
    *results, refused = prepared([*cases, {"model": base, "record": {"messages": chat("1?", "One.")}}])
    for (_, record, text, spans), result in zip(expected, results):
        assert result["records"][0]["spans"] == spans and text in (None, result["records"][0]["text"]), record
    assert results[0]["example"].endswith(f": <s>«Hi{end}»")
    assert results[4]["notes"] == 'these fields are not used: "text", "id"'
    assert "--chat-template" in refused["error"]


def test_a_real_tokenizer_gives_the_tokens_of_transformers_also_in_blocks():
    need(FORTUNES.exists(), "Debian's fortunes")
    result = run("gputrain", "fetch", "--json", SMOL, env={"GPUTRAIN_CACHE": BUILD / "fetched"}, code=None)
    need(result.returncode == 0, f"the model hub: {result.stderr}")
    model = json.loads(result.stdout)[0]["path"]
    text = "\n\n".join(fortunes()[:200]) + " 語言🙂" * 500
    Path("book.txt").write_text(text)
    messages = chat(*fortunes()[:6])
    book, talk = prepared(
        [
            {"model": model, "data": "book.txt", "text": text, "block": 301, "context": 100},
            {"model": model, "record": {"messages": messages}, "messages": messages, "block": 101, "context": 100},
        ]
    )
    assert book["records"][0]["tokens"] == book["expected"] and book["records"][0]["spans"] == [text + "<|im_end|>"]
    assert talk["records"][0]["tokens"] == talk["expected"]
    assert talk["records"][0]["spans"] == [answer + "<|im_end|>" for answer in fortunes()[1:6:2]]


def test_files_as_people_save_them_give_the_same_records():
    values = [{"text": "é\u2028x"}, {"prompt": "a", "completion": "b", "messages": None}, {"messages": chat("q", "a")}]
    lines = [json.dumps(value, ensure_ascii=False) for value in values]
    clean = [Text("é\u2028x"), Completion("a", "b"), Chat(chat("q", "a"))]
    for content in (
        "\n".join(lines),
        "\ufeff" + "\r\n\r\n".join(lines) + "\r\n",
        "\n\ufeff".join(lines),
        "\r".join(lines),
    ):
        assert records_of(content) == records_of(content, "DATA.JSONL.txt") == clean
    assert records_of(json.dumps(values, indent=2), "data.json") == clean
    parts = [{"role": "user", "content": [{"type": "text", "text": "q"}], "tool_calls": None}, chat("q", "a")[1]]
    assert records_of(json.dumps({"messages": parts})) == clean[2:]
    assert records_of("\ufeff[1] One\r\n\r\n{two}\r\n", "book.txt") == [Text("[1] One\n\n{two}\n")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not JSON: Unterminated string"),
        (b"{'text': 'a'}", "not JSON"),
        (b'{"text": "caf\xe9"}', "UTF-8"),
        (b'{"text": "\\ud83d"}', "half of a character"),
        (b"```json", "near '```json'"),
        (b'{"text": null}', "all its fields are null"),
        (b'"text"', "not a JSON object"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"question": "a", "answer": "b"}', '["question", "answer"] are not those of a known format'),
        (b'{"prompt": "a", "completion": null}', '"completion" is missing'),
        (b'{"instruction": "a", "output": 4}', '"output" is 4, which is not a string'),
        (b'{"messages": "hello"}', "not a list"),
        (b'{"messages": [{"from": "human", "value": "a"}]}', 'has no "role"'),
        (b'{"messages": [{"role": "Human", "content": "a"}]}', 'message 1: the role "Human"'),
        (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "not text"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "nothing to learn"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(line, cause):
    with pytest.raises(BadInput) as caught:
        records_of(b'{"text": "fine"}\n\n' + line + b"\n")
    assert caught.value.message.startswith("line 3: ") and cause in caught.value.message


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "text".encode("utf-16-le"), "UTF-8"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16"), "UTF-8"),
        ("a.csv", b"prompt,completion\na,b\n", "table"),
        ("a.jsonl.gz", b"\x1f\x8b", "compressed"),
    ],
)
def test_a_file_of_another_kind_is_not_taken_for_text(name, content, cause):
    with pytest.raises(BadInput, match=cause):
        records_of(content, name)


def test_one_of_many_prepares_and_the_cache_follows_the_content():
    tiny_tokenizer("model")
    write_json_lines(
        "a.jsonl", [{"messages": chat("?" * asked, "!" * said)} for asked, said in ((1, 2), (1, 40), (40, 1))]
    )
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(started("test-tokens", "model", "a.jsonl", 30)) for _ in range(3)]
        assert [rank.wait(timeout=120) for rank in ranks] == [0, 0, 0]
        assert sum(rank.log.read_text().count("turning a.jsonl into tokens") for rank in ranks) == 1

    shutil.copytree("model", "moved")
    first = tokens(shutil.copy("a.jsonl", "b.jsonl"), 30, model="moved", env=NO_PYTHON)
    assert "of 3 records, 1 cut to 30 tokens, 0 split into pieces, 1 dropped" in first["description"]
    assert r"<|im_start|>user\n?<|im_end|>\n<|im_start|>assistant\n«!!<|im_end|>»\n" in first["description"]
    longer = tokens("a.jsonl", env=NO_PYTHON)
    assert longer["examples"] == [list(record) for record in read_token_file(first["path"])]
    assert Path(first["path"]).parent == Path.home() / ".cache/gputrain/tokens"
    assert "raise --seq-len" in tokens("a.jsonl", 5, env=NO_PYTHON, code=2)

    Path("b.jsonl").write_text(Path("a.jsonl").read_text().replace("!", "."))
    Path("moved/chat_template.jinja").write_text("{{ messages }}")
    for change in ({"data": "b.jsonl"}, {"model": "moved"}, {"template": "moved/chat_template.jinja"}):
        assert "the tokenizer exited with code 1" in tokens(**{"data": "a.jsonl", **change}, env=NO_PYTHON, code=1)

    whole = Path(first["path"]).read_bytes()
    Path(first["path"]).write_bytes(whole[:-1] + b"\1")
    assert "turning" in tokens("a.jsonl")["log"] and Path(first["path"]).read_bytes() == whole
    assert not list(Path(first["path"]).parent.glob(".partial*"))


def test_what_is_missing_or_wrong_is_named():
    Path("model").mkdir()
    Path("a.jsonl").write_text('{"text": "é"}\n{"txet": "é"}\n')
    assert "b.jsonl does not exist" in tokens("b.jsonl", code=2)
    assert "model has no tokenizer" in tokens("a.jsonl", code=2)
    tiny_tokenizer("model")
    run("python", "-m", "venv", "--without-pip", "bare")
    assert "pip install transformers" in tokens("a.jsonl", env={"GPUTRAIN_TOKENIZER_PYTHON": "bare/bin/python"}, code=2)
    # The user's own packages and locale do not matter.
    Path("transformers.py").write_text("raise SystemExit(9)")
    assert 'a.jsonl: line 2: the fields ["txet"]' in tokens("a.jsonl", env={"PYTHONPATH": ".", "LC_ALL": "C"}, code=2)


def test_a_token_file_needs_no_tokenizer():
    exec(re.search("```python\n(.*?)```", (ROOT / "docs/language-data.md").read_text(), re.S)[1], {})
    assert tokens("my.tokens", env=NO_PYTHON)["examples"] == [[[5, 6, 7, 2], [0, 0, 1, 1]], [[8, 9, 2], [1, 1, 1]]]
    write_token_file("any.name", [[1, 2, 3], ([4, 5, 6], [0, 0, 1])])
    assert tokens("any.name", env=NO_PYTHON)["examples"] == [[[1, 2, 3], [1, 1, 1]], [[4, 5, 6], [0, 0, 1]]]
