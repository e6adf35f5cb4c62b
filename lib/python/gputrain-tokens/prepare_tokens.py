"""prepare_tokens.py DATA MODEL OUTPUT [TEMPLATE]: writes the token file of DATA.

lib/gputrain/datasets/token_cache.cpp runs this. A failure that the user can mend is printed as JSON, with exit code 2.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from chat_spans import MarkedText
from data_records import BadInput, Record, quoted, read_records
from record_encoder import SHOWN_TOKENS, RecordEncoder
from token_writer import TokenWriter

BATCH = 256


def load_tokenizer(model: Path, template: Path | None) -> Any:
    try:
        import jinja2  # noqa: F401
        from transformers import AutoTokenizer
    except ImportError as error:
        raise BadInput(
            f"{sys.executable} cannot turn text into tokens: {error}",
            "run `pip install transformers jinja2`, or set GPUTRAIN_TOKENIZER_PYTHON to a Python that has both",
        ) from None
    try:
        tokenizer = AutoTokenizer.from_pretrained(model, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # transformers has no exception of its own
        raise BadInput(
            f"cannot load the tokenizer in {model}: {str(error)[:500]}", "fetch or copy the model again"
        ) from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise BadInput(f"the tokenizer in {model} cannot say where its tokens lie", "add the model's tokenizer.json")
    if template:
        try:
            tokenizer.chat_template = template.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise BadInput(f"{template} is not text in UTF-8", "save it with the encoding UTF-8") from None
    return tokenizer


def marked_records(data: Path, encoder: RecordEncoder) -> Iterator[tuple[Record, MarkedText]]:
    for record in read_records(data):
        record.content = encoder.plain_form(record.content)
        try:
            marked = encoder.mark(record.content)
        except BadInput as error:
            raise error.at(record.place) from None
        yield record, marked


def encode(data: Path, encoder: RecordEncoder, writer: TokenWriter) -> tuple[str, list[str]]:
    """Gives the example to show, and what else the user should know."""
    example, shortened = "", []
    unused: dict[str, None] = {}
    records = marked_records(data, encoder)
    while batch := list(islice(records, BATCH)):
        for (record, marked), encoding in zip(batch, encoder.encode_batch([marked for _, marked in batch])):
            shown: list[int] = []
            shown_trained = b""
            for tokens, trained in encoder.tokens(record.content, marked, encoding):
                writer.add(tokens, trained)
                if not example and len(shown) <= SHOWN_TOKENS:
                    shown, shown_trained = shown + tokens, shown_trained + trained
            writer.end_record()
            if any(shown_trained[1:]):
                example = f"{record.place}, trained on what is between « and »: {encoder.show(shown, shown_trained)}"
            unused.update(dict.fromkeys(record.unused_fields))
            if marked.shortened:
                shortened.append(record.place)
    notes = []
    if unused:
        notes.append(f"these fields are not used: {', '.join(map(quoted, islice(unused, 20)))}")
    if shortened:
        notes.append(
            f"the chat template left out a part of an answer, such as its reasoning, in {len(shortened)} of the "
            f"records; the first is {shortened[0]}"
        )
    return example, notes


def prepare(data: Path, model: Path, output: Path, template: Path | None = None) -> None:
    encoder = RecordEncoder(load_tokenizer(model, template))
    with TemporaryFile(dir=output.parent) as tokens, TemporaryFile(dir=output.parent) as trained:
        writer = TokenWriter(tokens, trained)
        try:
            example, notes = encode(data, encoder, writer)
        except BadInput as error:
            raise error.at(str(data)) from None
        writer.save(output, example, notes)


def main() -> int:
    try:
        prepare(*map(Path, sys.argv[1:]))
    except BadInput as error:
        failure = {"message": error.message, "remedy": error.remedy}
    except OSError as error:
        failure = {"message": f"cannot prepare the tokens: {error}", "remedy": "free some space, or set GPUTRAIN_CACHE"}
    else:
        return 0
    sys.stdout.buffer.write(b"\n" + json.dumps(failure, ensure_ascii=False).encode(errors="replace"))
    return 2


if __name__ == "__main__":
    sys.exit(main())
