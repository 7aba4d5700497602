"""What a transformers class is for. The library says so in the end of the class's name."""

import re
from typing import Literal

from bench_runner.models.spec import TaskName

# What its loss takes: a label for each item or token, a span, a transcript, boxes, or the text itself.
Head = Literal["items", "tokens", "span", "transcript", "boxes", "text"]

_ENDINGS: dict[str, Head] = {
    "(Sequence|Audio)Classification|XVector": "items",
    "TokenClassification": "tokens",
    "ForQuestionAnswering": "span",
    "CTC": "transcript",
    "(?<!ZeroShot)ObjectDetection": "boxes",
    "LM|LMHeadModel|ConditionalGeneration|EncoderDecoderModel|SpeechToText|Seq2Seq|ImageTextToText": "text",
}
TASK_OF_HEAD: dict[Head | None, TaskName] = {
    "items": "classification",
    "tokens": "tokens",
    "transcript": "tokens",
    "text": "tokens",
}


def head_of(class_name: str) -> Head | None:
    """The kind of head that a class has. None if it has no loss that we can make labels for."""
    return next((head for ending, head in _ENDINGS.items() if re.search(f"({ending})$", class_name)), None)
