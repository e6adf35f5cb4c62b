"""Turns records into tokens with the model's own tokenizer, and says which of them are trained on."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from typing import Any

from chat_spans import ChatTemplate, MarkedText
from data_records import BadInput, Chat, Completion, Text

# Tokens, and a byte for each that is 1 if it is trained on.
Tokens = tuple[list[int], bytes]

# A tokenizer needs about a hundred times the memory of its text, so a long text goes through it in blocks. Each block
# is given more of its neighbours than a token can depend on, and so the tokens are those of the whole text.
BLOCK = 1 << 18
CONTEXT = 1 << 12
# How much of an example is shown.
SHOWN_TOKENS = 2000
SHOWN_SPANS = 8
SHOWN_CHARACTERS = 240


class RecordEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.backend = tokenizer.backend_tokenizer
        # A tokenizer.json may have been saved with these on.
        self.backend.no_truncation()
        self.backend.no_padding()
        probe = self.backend.encode("a")
        self.begin: list[int] = probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else []

    @cached_property
    def template(self) -> ChatTemplate:
        if not self.tokenizer.chat_template:
            raise BadInput(
                "this is a chat, but the model has no chat template",
                "use the model's Instruct version, or name a template with --chat-template FILE",
            )
        return ChatTemplate(self.tokenizer)

    @cached_property
    def end(self) -> list[int]:
        if self.tokenizer.eos_token_id is None:
            raise BadInput("the tokenizer has no end-of-text token", "set eos_token in its tokenizer_config.json")
        return [self.tokenizer.eos_token_id]

    def mark(self, content: Text | Completion | Chat) -> MarkedText:
        if isinstance(content, Text):
            return MarkedText(content.text, [(0, len(content.text))])
        if isinstance(content, Completion):
            text = content.prompt + content.completion
            return MarkedText(text, [(len(content.prompt), len(text))] if content.completion else [])
        return self.template.mark(content)

    def plain_form(self, content: Text | Completion | Chat) -> Text | Completion | Chat:
        """Gives Alpaca's fields Alpaca's own headings, for a model that has no chat template."""
        if not isinstance(content, Chat) or not content.is_instruction or self.tokenizer.chat_template:
            return content
        *system, question, answer = (message["content"] for message in content.messages)
        return Completion("\n\n".join([*system, f"### Instruction:\n{question}", "### Response:\n"]), answer)

    def encode_batch(self, texts: list[MarkedText]) -> list[Any]:
        """The first block of each text, on all cores. Most texts have no other."""
        return list(self.backend.encode_batch([t.text[: BLOCK + CONTEXT] for t in texts], add_special_tokens=False))

    def blocks(self, marked: MarkedText, encoding: Any) -> Iterator[Tokens]:
        for first in range(0, len(marked.text), BLOCK):
            origin = max(0, first - CONTEXT)
            if first:
                encoding = self.backend.encode(marked.text[origin : first + BLOCK + CONTEXT], add_special_tokens=False)
            offsets = encoding.offsets
            starts, ends = [start for start, _ in offsets], [end for _, end in offsets]
            trained = bytearray(len(starts))
            for start, end in marked.spans:
                # A token that lies across the edge of a span is trained on.
                low, high = bisect_right(ends, start - origin), bisect_left(starts, end - origin)
                high = len(starts) if end == len(marked.text) else high
                trained[low:high] = b"\1" * (high - low)
            low = bisect_left(starts, first - origin)
            high = bisect_left(starts, first + BLOCK - origin) if first + BLOCK < len(marked.text) else len(starts)
            yield encoding.ids[low:high], bytes(trained[low:high])

    def tokens(self, content: Text | Completion | Chat, marked: MarkedText, encoding: Any) -> Iterator[Tokens]:
        """The tokens of one record, in parts."""
        if isinstance(content, Chat):  # Its template has written the special tokens.
            yield from self.blocks(marked, encoding)
        elif marked.text.strip():
            yield self.begin, bytes(len(self.begin))
            yield from self.blocks(marked, encoding)
            yield self.end, b"\1"

    def show(self, tokens: list[int], trained: bytes) -> str:
        """What the tokens spell, on one line, with the trained spans between « and »."""
        pieces: list[str] = []
        position = decoded = 0
        for is_trained, run in groupby(b"\0" + trained[1:SHOWN_TOKENS]):
            if len(pieces) == SHOWN_SPANS:
                break
            position += len(list(run))
            # From the start, since a token by itself can lose its space, or be a part of a character.
            text = self.backend.decode(tokens[:position], skip_special_tokens=False).rstrip("\ufffd")
            piece, decoded = text[decoded:], len(text)
            if len(piece) > SHOWN_CHARACTERS:
                piece = f"{piece[: SHOWN_CHARACTERS // 2]} ... {piece[-SHOWN_CHARACTERS // 2 :]}"
            piece = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in piece)
            pieces.append(f"«{piece}»" if is_trained else piece)
        return "".join(pieces) + (" ..." if position < len(tokens) else "")
