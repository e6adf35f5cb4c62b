"""Data and a tokenizer for the tests of language models. It needs only Python's own library."""

import json
import random
import re
import struct
from itertools import accumulate
from pathlib import Path

FORTUNES = Path("/usr/share/games/fortunes")
TOPICS = ("computers", "science", "wisdom", "literature", "work", "people", "education", "food")
SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>")
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_token_file(path, records):
    """A record is a list of tokens that are all trained on, or a pair of tokens and flags."""
    pairs = [record if isinstance(record, tuple) else (record, [1] * len(record)) for record in records]
    columns = {
        "offsets": ("I64", "q", [0, *accumulate(len(tokens) for tokens, _ in pairs)]),
        "tokens": ("I32", "i", [token for tokens, _ in pairs for token in tokens]),
        "trained": ("U8", "B", [int(flag) for _, flags in pairs for flag in flags]),
    }
    header, data = {"__metadata__": {"format": "gputrain-tokens", "version": "1"}}, b""
    for name, (dtype, code, values) in columns.items():
        start, data = len(data), data + struct.pack(f"<{len(values)}{code}", *values)
        header[name] = {"dtype": dtype, "shape": [len(values)], "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def read_token_file(path):
    """The whole records, as pairs of tokens and flags."""
    content = Path(path).read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])

    def column(name, code):
        return list(memoryview(content)[start:][slice(*header[name]["data_offsets"])].cast(code))

    offsets, tokens, trained = column("offsets", "q"), column("tokens", "i"), column("trained", "B")
    return [(tokens[first:end], trained[first:end]) for first, end in zip(offsets, offsets[1:])]


def fortunes_by_topic():
    found = {}
    for topic in TOPICS:
        for text in (FORTUNES / topic).read_text(encoding="utf-8").split("\n%\n"):
            if text.strip() and not re.search("[\b\a]", text):
                found.setdefault(text.strip(), topic)
    pairs = list(found.items())
    random.Random(0).shuffle(pairs)
    return pairs


def fortunes():
    """About 4000 different texts of Debian's `fortunes`, always in the same order."""
    return [text for text, _ in fortunes_by_topic()]


def write_json_lines(path, records):
    Path(path).write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")
    return path


def write_fortune_chats(path, count, skip=0):
    """Chats of mixed length, each with one answer. `skip` leaves out the first ones, for held-out data."""
    pairs = fortunes_by_topic()[skip : skip + count]
    assert len(pairs) == count
    chats = [
        [{"role": "user", "content": f"Tell me a fortune about {topic}."}, {"role": "assistant", "content": text}]
        for text, topic in pairs
    ]
    return write_json_lines(path, [{"messages": messages} for messages in chats])


def write_fortune_text(path, count, skip=0):
    """Records with `text` if the name ends in .jsonl, and otherwise plain text."""
    texts = fortunes()[skip : skip + count]
    assert len(texts) == count
    if Path(path).suffix == ".jsonl":
        return write_json_lines(path, [{"text": text} for text in texts])
    Path(path).write_text("\n\n".join(texts) + "\n", "utf-8")
    return path


def tiny_tokenizer(folder, template=CHATML, begins=False):
    """Token n is the byte n, and 256 to 259 are SPECIAL. With `begins`, a text starts with <s>."""
    # GPT-2's alphabet: a printable byte stands for itself, and the others follow from U+0100.
    unprintable = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    vocabulary = {chr(256 + unprintable.index(byte) if byte in unprintable else byte): byte for byte in range(256)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    parts = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    begin = {"<s>": {"id": "<s>", "ids": [259], "tokens": ["<s>"]}}
    with_begin = {"type": "TemplateProcessing", "single": parts, "pair": parts, "special_tokens": begin}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": 256 + n, "content": text, "special": True, **plain} for n, text in enumerate(SPECIAL)],
        "pre_tokenizer": byte_level,
        "post_processor": with_begin if begins else byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {**vocabulary, **{t: 256 + n for n, t in enumerate(SPECIAL)}}, "merges": []},
    }
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "<|endoftext|>"}
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "tokenizer.json").write_text(json.dumps(tokenizer))
    Path(folder, "tokenizer_config.json").write_text(json.dumps({**config, "chat_template": template}))
    return folder
