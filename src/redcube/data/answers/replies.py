"""Take the reply's text out of a table cell, which may hold a chat API's response object."""

import json
import math
from contextlib import suppress
from typing import Any

# Where OpenAI, Anthropic, Gemini, Ollama, vLLM and LLaVA put the text, outermost first.
PAYLOAD_KEYS = (
    *("body", "response", "result", "choices", "candidates", "message", "output_text", "output"),
    *("outputs", "content", "parts", "generated_text", "answer", "final_answer", "text", "value"),
    *("tool_calls", "function", "arguments"),
)
ASSISTANT_ROLES = ("assistant", "gpt", "model")
REASONING_TYPES = ("thinking", "redacted_thinking", "reasoning")
MAX_DEPTH = 16


def get_reply_text(cell: Any, depth: int = 0) -> str:
    """Return the assistant's text in `cell`, or "" if it has none, as after a failed request."""
    if cell is None or depth > MAX_DEPTH or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, str) and not depth and cell.startswith(("[{", '{"')):
        with suppress(ValueError, RecursionError):  # CSV holds an object as JSON text
            return get_reply_text(json.loads(cell), 1) or cell
    if isinstance(cell, dict):
        is_reasoning = cell.get("type") in REASONING_TYPES or cell.get("thought") is True
        if is_reasoning or _get_role(cell) not in (None, *ASSISTANT_ROLES):
            return ""
        payload = next((cell[key] for key in PAYLOAD_KEYS if cell.get(key) is not None), None)
        return get_reply_text(payload, depth + 1)
    if isinstance(cell, list):
        is_conversation = any(_get_role(item) for item in cell)
        items = cell[-1:] if is_conversation else cell
        texts = dict.fromkeys(get_reply_text(item, depth + 1) for item in items)
        # Several samples that differ are a list of answers, which is graded as incorrect.
        return (" or " if len(texts) > 1 and _are_samples(items) else "\n").join(
            filter(None, texts)
        )
    return str(cell)


def get_prompt_text(messages: Any) -> str:
    """Return the text of the user's turns in the conversation `messages`, or "" if it has none."""
    turns = messages if isinstance(messages, list) else []
    contents = (
        turn.get("content", turn.get("value", turn.get("parts")))
        for turn in turns
        if _get_role(turn) in ("user", "human")
    )
    return "\n".join(get_reply_text(content, 1) for content in contents)


def _get_role(message: Any) -> Any:
    return message.get("role", message.get("from")) if isinstance(message, dict) else None


def _are_samples(items: list[Any]) -> bool:
    """Whether `items` are separate completions, as opposed to the parts of one message."""
    return all(not isinstance(item, dict) or "index" in item for item in items)
