"""Remove the parts of a reply that are not its answer, and find the parts marked as the answer."""

import html
import re

ASSISTANT_MARKER = re.compile(
    r"\bASSISTANT ?:|\bAssistant ?:|^assistant(?::|$)|<\|im_start\|>assistant|<\|assistant\|>"
    r"|assistant<\|end_header_id\|>|<start_of_turn>model|\[/INST\]|^### Response:",
    re.MULTILINE,
)
USER_MARKER = re.compile(r"\b(?:USER|User|Human) ?:|^user$|<\|im_start\|>user", re.MULTILINE)
HALLUCINATED_QUESTION = re.compile(r"(?<=\S)\s{0,4}\nQuestion: +\w")
SPECIAL_TOKEN = re.compile(r"\x1b\[[\d;]*m|<\|\w+\|>|</?s>|<pad>|<image>|<end_of_\w+>")
# A sentence of the prompt that prescribes the format. It may hold tags and example answers.
FORMAT_INSTRUCTION = re.compile(
    r"(?:^|(?<=[.?!] )) {0,3}(?:first,? )?(?:please )?"
    r"(?:put|output|give|provide|write|wrap|enclose|format|respond|reply|answer|choose|select)"
    r" (?:the|your|with|in|using|only|from|one)\b(?:e\.g\.|[^.\n]|\.(?=\S))*",
    re.IGNORECASE | re.MULTILINE,
)
REASONING_TAG = re.compile(r"<(/?)(?:think|thinking|thought|reasoning)>", re.IGNORECASE)
ANSWER_TAG = re.compile(r"<(?:final_)?answer>", re.IGNORECASE)
STRUCTURED_ANSWERS = [
    re.compile(pattern, re.IGNORECASE | re.DOTALL)
    for pattern in (
        r"<(?:final_)?answer>((?:(?!<(?:final_)?answer>).)*?)</(?:final_)?answer>",
        r"""["'](?:final[_ ])?answer["'] ?:\s*("[^"]*"|'[^']*'|\[[^][]*\]|[\w.-]+)""",
        r"\\boxed ?\{((?:[^{}]|\{[^{}]*\})*)\}",
    )
]
ALTERNATIVE_SUFFIX = re.compile(r"[\s,($]{0,4}or\b")
FORMATTING = re.compile(r"</?[a-zA-Z_]\w*/?>|\\[a-zA-Z]+|\\[][()]|[{}]")


def remove_prompt(reply: str, question: str) -> str:
    """Remove chat-template turns, an echo of `question`, and format instructions."""
    reply = ASSISTANT_MARKER.split(reply)[-1]
    reply = SPECIAL_TOKEN.sub(" ", USER_MARKER.split(reply)[0])
    if question:
        reply = reply.rpartition(f"Question: {question}")[2].replace(question, "\n")
        reply = reply.replace(f'"{question.rstrip(" .")}"', "")
    # A model without a stop token continues with hallucinated questions.
    reply = HALLUCINATED_QUESTION.split(reply)[0]
    return FORMAT_INSTRUCTION.sub("", reply)


def remove_reasoning(reply: str) -> str:
    """Return the text outside reasoning tags. An unclosed tag extends to an `<answer>` tag."""
    first, *rest = REASONING_TAG.split(reply)
    if not rest:
        return reply
    # A chat template may supply the opening tag, so that the reply begins inside it.
    kept = [] if rest[0] else [first]
    kept += [text for is_closing, text in zip(rest[::2], rest[1::2], strict=True) if is_closing]
    if not rest[-2] and (answer_tag := ANSWER_TAG.search(rest[-1])):
        kept.append(rest[-1][answer_tag.start() :])
    return "\n".join(kept)


def find_structured_answers(reply: str) -> set[str]:
    """Return the contents of closed `<answer>` tags, or else of JSON, or else of `\\boxed`."""
    for pattern in STRUCTURED_ANSWERS:
        contents = set()
        for match in pattern.finditer(reply):
            alternative = ALTERNATIVE_SUFFIX.match(reply, match.end())
            contents.add(match[1].strip() + (" or" if alternative else ""))
        if contents := contents - {"", "...", "answer here"}:
            return contents
    return set()


def remove_formatting(reply: str) -> str:
    """Remove HTML and LaTeX. A stop sequence leaves `<answer>` unclosed, so it starts an answer."""
    return html.unescape(FORMATTING.sub(" ", ANSWER_TAG.sub("\nAnswer: ", reply)))
