"""Question text, as the importer, the tokenizer and the parser all read it."""

import re

IMAGE_PLACEHOLDER = re.compile(r" ?<\|?image(?:[ _]?\d+)?\|?>[ \t]*", re.IGNORECASE)


def remove_image_placeholders(text: str) -> str:
    """Return `text` without the `<image>` and `<image 1>` tokens of vision-language prompts."""
    return IMAGE_PLACEHOLDER.sub(" ", text).strip()
