"""Finds the assistant's part in the text that a chat template makes.

Few templates mark that part, and many render a turn differently when more turns follow. So the whole chat is rendered
again with one answer replaced by a mark. What stands before and after the mark is the template's and the others' text.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from data_records import BadInput, Chat, Message

# Characters for private use, which no template trims or gives a meaning to.
MARK = "\U000f6770answer\U000f6771"
MARKED_ANSWER = {"role": "assistant", "content": MARK}
QUESTION = {"role": "user", "content": "?"}
# Llama 3.2 writes today's date into every chat, and a run must get the same tokens on every day. This is the date that
# its template uses where there is no clock.
TODAY = datetime(2024, 7, 26)
OTHER_TEMPLATE = "name another template with --chat-template FILE"


@dataclass
class MarkedText:
    text: str
    # The ranges of characters to train on.
    spans: list[tuple[int, int]] = field(default_factory=list)
    # Whether the template left out some of what the assistant said, as Qwen3's does with earlier reasoning.
    shortened: bool = False


def is_in(part: str, text: str) -> bool:
    """Templates change white space."""
    return part.strip() in text or "".join(part.split()) in "".join(text.split())


def first_left_out(messages: list[Message], text: str) -> int | None:
    """The number of the first message that is missing from `text`, other than an answer."""
    for number, message in enumerate(messages, 1):
        parts = [call.get("function", call)["name"] for call in message.get("tool_calls", [])]
        if message["role"] in ("system", "developer", "user"):
            parts.append(message["content"])
        if not all(is_in(part, text) for part in parts):
            return number
    return None


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.has_generation_prompt = self.render([QUESTION], None, True) != self.render([QUESTION], None, False)
        ending = self.render([QUESTION, MARKED_ANSWER], None, False).partition(MARK)[2]
        special = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
        found = re.search("|".join(re.escape(token) for token in special if token.strip()) or "(?!)", ending)
        if not found:
            raise BadInput(
                "the chat template does not end an answer with one of the tokenizer's special tokens",
                f"{OTHER_TEMPLATE}, which writes {{{{ eos_token }}}} after an answer",
            )
        self.end_of_turn = ending[: found.end()]

    def render(self, messages: list[Message], tools: list[Any] | None, as_prompt: bool) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=as_prompt, strftime_now=TODAY.strftime
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadInput(
                f"the chat template says: {str(error)[:300]}", f"change the messages, or {OTHER_TEMPLATE}"
            ) from None
        return text

    def span_of(self, index: int, chat: Chat, text: str, as_prompt: bool) -> tuple[int, int]:
        messages = chat.messages
        try:
            marked = self.render([*messages[:index], MARKED_ANSWER, *messages[index + 1 :]], chat.tools, as_prompt)
        except BadInput:  # The template accepts the chat itself, so its own words would mislead.
            marked = ""
        before, mark, after = marked.partition(MARK)
        # The model writes all that follows the prompt, such as Qwen3's <think> or the space after Llama 2's [/INST].
        prompts = [self.render(messages[:index], chat.tools, True)] if self.has_generation_prompt and index else []
        start = next((len(prompt) for prompt in [*prompts, before.rstrip(" ")] if text.startswith(prompt)), None)
        end = len(text) - len(after) + len(self.end_of_turn)
        if (
            not mark
            or start is None
            or start >= end
            or not text.endswith(after)
            or not after.startswith(self.end_of_turn)
        ):
            raise BadInput(f"message {index + 1} cannot be told apart in the chat template's text", OTHER_TEMPLATE)
        return start, end

    def mark(self, chat: Chat, as_prompt: bool = False) -> MarkedText:
        messages = chat.messages
        text = self.render(messages, chat.tools, as_prompt)
        if number := first_left_out(messages, text):
            if as_prompt or len(messages) == 1 or first_left_out(messages[-1:], text):
                raise BadInput(f"the chat template leaves out message {number}", f"remove it, or {OTHER_TEMPLATE}")
            # Mistral 0.3 writes the system message only when the user speaks last, as is so whenever the model is used.
            start, end = self.span_of(len(messages) - 1, chat, text, False)
            marked = self.mark(Chat(messages[:-1], chat.tools), True)
            if messages[-1].get("weight", 1):
                marked.spans.append((len(marked.text), len(marked.text) + end - start))
            marked.text += text[start:]
            return marked
        marked = MarkedText(text)
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and message.get("weight", 1):
                start, end = self.span_of(index, chat, text, as_prompt)
                marked.spans.append((start, end))
                said = (message["content"], str(message.get("reasoning_content", "")))
                marked.shortened |= not all(is_in(part, text[start:end]) for part in said)
        return marked
