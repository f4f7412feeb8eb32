"""Generates short requests to a voice assistant, each with its intent."""

from __future__ import annotations

import numpy as np

from muster.contracts import Example
from muster.contracts.seeds import make_rng

# The intents share most of their words. The last phrasing of each is kept for validation.
_PHRASINGS = {
    "alarm": (
        "wake me up {time}",
        "set an alarm for {time}",
        "remind me {time} to call {name}",
        "set an alarm to wake {name} up {time}",
    ),
    "message": (
        "tell {name} that I land in {city} {time}",
        "send {name} a note",
        "write to {name} about the weather in {city}",
        "send a note to tell {name} about {city}",
    ),
    "travel": (
        "book a train to {city} for {time}",
        "how far is it to {city}",
        "get {name} a ticket to {city}",
        "book a ticket for {name} to {city} {time}",
    ),
    "weather": (
        "will it rain in {city} {time}",
        "how warm is it in {city}",
        "does {name} need a coat {time}",
        "how warm will it be in {city} {time}",
    ),
}
_WORDS = {
    "time": ("today", "tomorrow", "at noon", "on Monday", "at 7:30", "this evening", "next week"),
    "name": ("Ana", "Ben", "Chloé", "Dev", "Emi", "my sister", "the team"),
    "city": ("Oslo", "Lima", "São Paulo", "Cairo", "Hanoi", "Perth", "New York"),
    "opening": ("", "", "please ", "hey, ", "quick one: ", "OK, "),
    "ending": ("", "", "?", ".", ", please", ", thanks!"),
}

CLASSES = tuple(_PHRASINGS)


def generate(split: str, count: int) -> list[Example]:
    rng, examples = make_rng(0, f"requests/{split}"), list[Example]()
    for index in range(count):
        phrasings = _PHRASINGS[CLASSES[label := index % len(CLASSES)]]
        phrasing = phrasings[rng.integers(len(phrasings) - 1) if split == "train" else -1]
        words = {slot: choices[rng.integers(len(choices))] for slot, choices in _WORDS.items()}
        text = f"{{opening}}{phrasing}{{ending}}".format(**words)
        examples.append({"text": text, "label": np.int32(label)})
    return examples
