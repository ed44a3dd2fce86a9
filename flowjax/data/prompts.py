"""Turns a request into chat messages, or into one of the paper's plain-text prompts."""

from enum import IntEnum
from typing import Literal

from flowjax.data.rows import Request

# "auto" is "chat" where the model has a chat template, and "plain" elsewhere.
PromptStyle = Literal["auto", "chat", "plain"]

_PLAIN = {
    "qa": "Context:\n{context}\n\nQuestion:\n{question}\n\nAnswer:",
    "summarization": "Summarize the following text:\n{context}\n\nSummary:",
    "dialogue": "{question}\n\nAssistant:",
    "general": "{question}\n\nAnswer:",
}


class Role(IntEnum):
    """What a token is part of. Earlier turns of a conversation count as context."""

    TEMPLATE = 0
    CONTEXT = 1
    QUESTION = 2
    ANSWER = 3


def chat_messages(request: Request) -> list[tuple[str, str]]:
    """(role, text) turns. A context goes into the last of the user's."""
    if request.task == "summarization":
        last = f"Summarize the following text:\n{request.context}"
    elif request.context:
        last = f"Context:\n{request.context}\n\nQuestion:\n{request.question}"
    else:
        last = request.question
    return [*request.history, ("user", last)]


def plain_prompt(request: Request) -> str:
    question = request.question
    if request.history:
        turns = [*request.history, ("user", question)]
        question = "\n".join(f"{role.capitalize()}: {text}" for role, text in turns)
    if request.task == "dialogue" and request.context:
        question = f"{request.context}\n\n{question}"
    return _PLAIN[request.task].format(context=request.context, question=question)
