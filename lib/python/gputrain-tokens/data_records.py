"""Reads the records of a user's data file, and checks them. It knows nothing of tokenizers."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

Message = dict[str, Any]

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip", ".tar")
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
FORMATS = 'give a record "messages", or "prompt" and "completion", or "instruction" and "output", or "text"'
# A NUL comes of UTF-16 or of a file that is no text. A surrogate stands for a byte that could not be decoded.
NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class BadInput(Exception):
    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message)
        self.message, self.remedy = message, remedy

    def at(self, place: str) -> BadInput:
        return BadInput(f"{place}: {self.message}", self.remedy)


@dataclass
class Text:
    text: str


@dataclass
class Completion:
    prompt: str
    completion: str


@dataclass
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None
    # Whether it came from Alpaca's fields, which need no chat template.
    is_instruction: bool = False


@dataclass
class Record:
    place: str
    content: Text | Completion | Chat
    unused_fields: list[str] = field(default_factory=list)


def quoted(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else text[:57] + "..."


def take_text(fields: dict[str, Any], name: str, default: str | None = None) -> str:
    value = fields.pop(name, default)
    if value is None:
        raise BadInput(f'"{name}" is missing or null', FORMATS)
    if not isinstance(value, str):
        raise BadInput(f'"{name}" is {quoted(value)}, which is not a string', "write it as text in double quotes")
    return value


def decoded(value: Any, name: str) -> Any:
    """OpenAI's format keeps some JSON inside strings, and chat templates expect the values."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise BadInput(f'"{name}" is a string that holds no JSON', "write it as JSON") from None


def check_tool_calls(calls: Any) -> None:
    for call in calls if isinstance(calls, list) else [None]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadInput(
                '"tool_calls" is not a list of calls with names',
                'write [{"function": {"name": ..., "arguments": ...}}]',
            )
        function["arguments"] = decoded(function.get("arguments", {}), "arguments")


def message_of(value: Any) -> Message:
    if not isinstance(value, dict) or "role" not in value:
        raise BadInput(f'{quoted(value)} has no "role"', 'write a message as {"role": "user", "content": "..."}')
    # Tables that are exported as JSON give every message every field, and templates ask whether a field is there.
    message = {name: item for name, item in value.items() if item is not None and item != []}
    if value["role"] not in ROLES:
        raise BadInput(f"the role {quoted(value['role'])} is not known", "use system, user, assistant or tool")
    if "tool_calls" in message:
        check_tool_calls(message["tool_calls"])
        message.setdefault("content", "")
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        message["content"] = "".join(take_text(part, "text") for part in content)
    if not isinstance(message.get("content"), str):
        raise BadInput(
            f'its "content" is {quoted(content)}, and not text', "give every message a string as its content"
        )
    if message.get("weight", 1) not in (0, 1):
        raise BadInput(
            f'its "weight" is {quoted(message["weight"])}', "write 0 to leave an answer out of the loss, or 1"
        )
    return message


def take_messages(fields: dict[str, Any], name: str) -> list[Message]:
    values = fields.pop(name, None)
    if not isinstance(values, list):
        raise BadInput(
            f'"{name}" is {quoted(values)}, and not a list', 'write [{"role": "user", "content": "..."}, ...]'
        )
    messages = []
    for number, value in enumerate(values, 1):
        try:
            messages.append(message_of(value))
        except BadInput as error:
            raise error.at(f"message {number}") from None
    return messages


def chat_of(messages: list[Message], fields: dict[str, Any]) -> Chat:
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not answers:
        raise BadInput("no message is the assistant's, so there is nothing to learn", "add an answer, or remove it")
    if system := take_text(fields, "system", ""):
        messages, answers = [{"role": "system", "content": system}, *messages], [answers[-1] + 1]
    return Chat(messages[: answers[-1] + 1], decoded(fields.pop("tools", None), "tools") or None)


def take_content(fields: dict[str, Any]) -> Text | Completion | Chat:
    """Removes the fields that it uses. Published data sets often have a `prompt` or `text` beside the better fields."""
    if "messages" in fields:
        return chat_of(take_messages(fields, "messages"), fields)
    if "instruction" in fields or ("output" in fields and "text" not in fields):
        if fields.get("history"):
            raise BadInput('"history" is not supported', 'write the whole chat as "messages"')
        request = [take_text(fields, "instruction"), take_text(fields, "input", "")]
        question = {"role": "user", "content": "\n\n".join(filter(None, request))}
        chat = chat_of([question, {"role": "assistant", "content": take_text(fields, "output")}], fields)
        chat.is_instruction = True
        return chat
    if isinstance(fields.get("prompt"), list):
        prompt = [{**message, "weight": 0} for message in take_messages(fields, "prompt")]
        return chat_of(prompt + take_messages(fields, "completion"), fields)
    if "prompt" in fields or "completion" in fields:
        return Completion(take_text(fields, "prompt"), take_text(fields, "completion"))
    if "text" in fields:
        return Text(take_text(fields, "text"))
    if not fields:
        raise BadInput("the record is empty, or all its fields are null", FORMATS)
    raise BadInput(f"the fields {quoted(list(fields))} are not those of a known format", FORMATS)


def record_of(value: Any, place: str) -> Record:
    try:
        if not isinstance(value, dict):
            raise BadInput(f"{quoted(value)} is not a JSON object", FORMATS)
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            half = ascii(error.object[error.start])
            raise BadInput(
                f"{half} is only half of a character", "remove it; the text was probably cut there"
            ) from None
        fields = {name: item for name, item in value.items() if item is not None}
        return Record(place, take_content(fields), list(fields))
    except BadInput as error:
        raise error.at(place) from None


def check_is_text(text: str, first_line: int) -> None:
    if found := NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, found.start())
        what = "a NUL byte" if found[0] == "\0" else "a byte of another encoding"
        raise BadInput(
            f"line {line}: it has {what}, so it is not text in UTF-8", "save the file with the encoding UTF-8"
        )


def parse_json(text: str, first_line: int) -> Any:
    check_is_text(text, first_line)
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        line, reason = first_line + error.lineno - 1, error.msg.removesuffix(" at")
        near = text[max(0, error.pos - 20) : error.pos + 20].strip()
        raise BadInput(
            f"line {line}: this is not JSON: {reason} at column {error.colno}, near {near!r}",
            "write each record as one JSON object on one line, with a line break inside a string as \\n",
        ) from None
    except (RecursionError, ValueError):
        raise BadInput(
            f"line {first_line}: this JSON is nested too deeply, or has too long a number", FORMATS
        ) from None


def read_start(file: TextIO) -> str:
    start = file.read(4096).lstrip()
    file.seek(0)
    return start


def read_records(path: Path) -> Iterator[Record]:
    suffix = path.suffix.lower()
    if suffix in TABLE_SUFFIXES:
        raise BadInput(
            "a table cannot be read", "save it as JSON Lines, with pandas' to_json(orient='records', lines=True)"
        )
    if suffix in PACKED_SUFFIXES:
        raise BadInput("a compressed file cannot be read", "unpack it first")
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        start = read_start(file)
        if re.match(r'\[\s*\{\s*"', start):
            for number, value in enumerate(parse_json(file.read(), 1), 1):
                yield record_of(value, f"record {number}")
        elif suffix in JSON_SUFFIXES or re.match(r'\{\s*"', start):
            for number, line in enumerate(file, 1):
                # Files that were joined with `cat` have a byte order mark in the middle.
                if text := line.lstrip("\ufeff").rstrip():
                    yield record_of(parse_json(text, number), f"line {number}")
        else:
            text = file.read()
            check_is_text(text, 1)
            yield Record("the text", Text(text))
