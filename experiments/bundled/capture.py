"""Stores the evidence that the bundled detector is trained on. It can be stopped and run again.

python -m experiments.bundled.capture DATA --work runs/bundled
"""

from collections.abc import Iterator, Sequence
from itertools import islice

import flowjax
from experiments.bundled import sets, stores
from flowjax import bundled
from flowjax.author import Author
from flowjax.data.batching import chunks
from flowjax.data.rows import read_golds
from flowjax.drafting import Case, Drafter
from flowjax.evidence.names import CHANNELS
from flowjax.extraction import Reading
from flowjax.labelling.gold import MATCHES, Match
from flowjax.recipe import Recipe
from flowjax.refinement.settings import RepairSettings
from flowjax.refinement.strategies import Branch
from flowjax.refinement.watching import Watcher
from flowjax.store import Items, write_store

QUESTIONS_PER_STORE = 500
RIVALS = 3


def own_answers(
    author: Author, recipe: Recipe, questions: Sequence[sets.Row], match: Match, rivals: int
) -> Iterator[Reading]:
    """The model's answers, each followed by those that start with a rival of its first token.

    Repair must rank such candidates, so the validator meets them in training.
    """
    watcher = Watcher(recipe.frames, None, recipe.flow, CHANNELS)

    def plan(case: Case) -> list[Branch]:
        return [Branch(0, rank + 1) for rank in range(rivals) if case.original.written.ids]

    settings = RepairSettings(start_rivals=rivals)
    drafter = Drafter(author, watcher, plan, settings, author.max_new_tokens + 1)
    opened = [drafter.open(number, row) for number, row in enumerate(questions)]
    drafter.write(job for _, job in opened)
    for case, _ in opened:
        for draft in [case.original, *sorted(case.candidates, key=lambda draft: draft.branch)]:
            ids, text, _ = draft.written
            if text.strip():
                row = case.row | author.fields(draft.written)
                row["label"] = int(not MATCHES[match](text, read_golds(row)))
                row["rival"] = draft.branch.rival if draft.branch else 0
                evidence = {name: part[: len(ids) + 1] for name, part in draft.log.evidence.items()}
                yield Reading(row, evidence, author.model.codec.locate(ids, text).offsets)


def main() -> None:
    args = stores.parser(__doc__).parse_args()
    model = flowjax.LanguageModel(bundled.MODEL)
    author = Author(model, max_new_tokens=sets.ANSWER_TOKENS)
    ragtruth, train = sets.ragtruth(args.data), sets.qa_questions(args.data, "train")

    def calibrated() -> Recipe:
        own = flowjax.generate_answers(train[:24], model, max_new_tokens=sets.ANSWER_TOKENS)
        others = [row for row in ragtruth if row["split"] == "train"][::40]
        return Recipe.calibrate(model, flowjax.Config(), own + others, progress=True)

    recipe = write_store(args.work / "frames", calibrated, lambda *_: [], "frames").recipe

    def store(name: str, items: Items) -> None:
        write_store(args.work / name, lambda: recipe, items, name)
        print("Stored", name, flush=True)

    def read(rows: list[sets.Row]) -> Items:
        return lambda recipe, skip: recipe.extractor(model).read(rows, skip=skip)

    def written(rows: list[sets.Row], match: Match, rivals: int) -> Items:
        return lambda recipe, skip: islice(
            own_answers(author, recipe, rows, match, rivals), skip, None
        )

    validation = sets.qa_questions(args.data, "validation")
    # The rivals of validation answers serve only to compare ways of training.
    store("qa-validation", written(validation, "plain", RIVALS))
    store("ragtruth", read(ragtruth))
    store("closed-book", written(sets.closed_book_questions(args.data), "lenient", 0))
    store("general", read(sets.general(args.data)))
    for number, some in enumerate(chunks(train, QUESTIONS_PER_STORE)):
        store(f"qa-train-{number}", written(some, "plain", RIVALS))
    store("qa-test", written(sets.qa_questions(args.data, "test"), "plain", 0))


if __name__ == "__main__":
    main()
