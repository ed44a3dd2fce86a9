"""What ships inside the wheel: a detector for one model, and example rows."""

from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DETECTOR = Path(__file__).with_name("detector")
EXAMPLES = Path(__file__).with_name("examples.jsonl")
QUESTIONS = Path(__file__).with_name("questions.jsonl")
