"""Agreement of `flowjax label --by gold` with EVOUNA's human verdicts on TriviaQA answers.

python -m experiments.check_gold_labeller DATA

The matching rules were developed on the even-numbered questions; the odd ones are the test.
"""

import argparse
import json
from pathlib import Path

import numpy as np

import flowjax


def judged_rows(questions: list[dict]) -> list[dict]:
    return [
        {"answer": str(answer), "gold": question["golden_answer"].split("/"), "right": verdict}
        for question in questions
        for name, answer in question.items()
        if name.startswith("answer_") and not question["improper"]
        if isinstance(verdict := question[name.replace("answer_", "judge_")], bool)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with triviaqa/EVOUNA_TQ.json")
    parser.add_argument("--half", choices=["development", "test"], default="test")
    args = parser.parse_args()

    questions = json.loads((args.data / "triviaqa/EVOUNA_TQ.json").read_bytes())
    rows = judged_rows(questions[args.half == "test" :: 2])
    right = np.array([row["right"] for row in rows])
    accepted = {
        match: np.array([row["label"] == 0 for row in flowjax.label(rows, match=match)])
        for match in ("lenient", "plain")
    }
    print(f"{len(rows)} answers, {right.mean():.1%} of them right")
    for name, accepts in accepted.items():
        print(
            f"{name:18} agrees on {np.mean(accepts == right):.1%}; rejects "
            f"{np.mean(~accepts[right]):.1%} of right answers, "
            f"accepts {np.mean(accepts[~right]):.1%} of wrong ones"
        )


if __name__ == "__main__":
    main()
