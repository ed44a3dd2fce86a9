"""From labelled rows to a detector, by way of a signature store."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax

from flowjax.bundled import MODEL
from flowjax.config import Config, ConfigLike, load_config
from flowjax.data.examples import Example, labelled_examples, require_both_classes
from flowjax.data.readers import RowFile, Rows, open_rows, read_rows
from flowjax.data.rows import Row
from flowjax.data.writing import digest
from flowjax.detector import Detector
from flowjax.errors import ConfigError, DataError, DetectorError
from flowjax.fitting import fit_parts
from flowjax.labelling.gold import Match
from flowjax.language_model import LanguageModel, ModelLike, open_model
from flowjax.models.sharding import MeshLike, make_mesh
from flowjax.parts import detector_folder
from flowjax.recipe import Recipe
from flowjax.repair_trials import tuned_for_repair
from flowjax.store import SignatureStore, as_store, store_folder, write_store
from flowjax.validator.settings import TrainingSettings

Source = Rows | SignatureStore


def extract(
    rows: Rows,
    out: str | os.PathLike[str],
    *,
    detector: Detector | str | os.PathLike[str] | None = None,
    model: ModelLike | None = None,
    config: ConfigLike = None,
    dtype: str | None = None,
    mesh: MeshLike = None,
    batch_size: int | None = None,
    progress: bool = False,
) -> dict[str, int]:
    """Store every row's evidence in the folder `out`, and count the rows by status.

    With a `model` and no `detector`, frames are calibrated as `train` would calibrate them.
    Otherwise the detector's frames and settings are used, by default the bundled one's.
    """
    store_folder(out).check_writable()
    source = RowFile(rows) if isinstance(rows, str | os.PathLike) else rows
    source = source if isinstance(source, RowFile) else list(read_rows(source))
    open_rows(source)  # refuses an unreadable file before the model is touched
    if model is not None and detector is None:
        settings, listed = load_config(config), list(source)
        chosen = _training_rows(listed, _examples(listed, settings.training)) or listed
        opened = open_model(model, dtype, mesh, batch_size)
        return _stored(source, out, opened, (settings, chosen), progress).statuses()
    if config is not None:
        raise ConfigError(
            "A config needs a model and no detector, since a detector has its own settings."
        )
    detector = detector if isinstance(detector, Detector) else Detector.load(detector)
    detector.use(model, dtype=dtype, mesh=mesh, batch_size=batch_size)
    return _stored(source, out, detector.extractor.model, detector.recipe, progress).statuses()


def train(
    *sources: Source,
    model: ModelLike | None = None,
    config: ConfigLike = None,
    out: str | os.PathLike[str] | None = None,
    match: Match = "lenient",
    dtype: str | None = None,
    mesh: MeshLike = None,
    batch_size: int | None = None,
    progress: bool = False,
) -> Detector:
    """Fit a detector to labelled rows or files, read with `model`, or to signature stores.

    Rows are split by source. Frames and weights come from the training split; the epoch, the
    calibration and the thresholds from the validation split; the test split gives only the
    figures on the card. With a model, validation rows that have gold answers, judged by `match`,
    choose when to repair.
    """
    stores = [store for source in sources if (store := as_store(source)) is not None]
    if stores and len(stores) < len(sources):
        raise DataError(
            "Train on signature stores or on rows, not on both; extract the rows first."
        )
    if out is not None:
        detector_folder(out).check_writable()
    items = [item for store in stores for item in store]
    if stores:
        settings, rows = _stored_settings(stores, config), [item.row for item in items]
    else:
        settings, model = load_config(config), model or MODEL
        rows = [row for source in sources for row in read_rows(source)]  # type: ignore[arg-type]
    examples = _examples(rows, settings.training)
    require_both_classes(examples)
    opened = None if model is None else open_model(model, dtype, mesh, batch_size)
    if opened and stores:
        stores[0].recipe.extractor(opened)  # refuses another model before the fit, not after

    with _work_folder(out) as work:
        if opened and not stores:
            labelled = [rows[example.row_number] for example in examples]
            frames_from = settings, _training_rows(rows, examples)
            # On disk, since the evidence of a large set outgrows memory.
            stores = [_stored(labelled, work / "store", opened, frames_from, progress, True)]
            pairs = list(zip(examples, stores[0], strict=True))
        else:
            pairs = [(example, items[example.row_number]) for example in examples]
        fit_name = digest([asdict(settings), [store.identity for store in stores]])[:16]
        devices = opened.mesh if opened else make_mesh(mesh)
        given = stores[0].recipe, pairs, len(rows), settings, devices
        detector = Detector.of(fit_parts(*given, progress, work / f"fit-{fit_name}.npz"))
        detector.card = {"data": _names(sources)} | detector.card
        if opened:
            held_out = [rows[e.row_number] for e in examples if e.split == "validation"]
            auditor = detector.use(opened).auditor
            detector.calibration = tuned_for_repair(auditor, held_out, match, progress)
        if out is not None and jax.process_index() == 0:
            detector.write(detector_folder(out))
    return detector


@contextmanager
def _work_folder(out: str | os.PathLike[str] | None) -> Iterator[Path]:
    """Inside `out`, where it outlasts an interruption; it is removed once the work is done."""
    if out is None or jax.process_index() > 0:
        with tempfile.TemporaryDirectory(prefix="flowjax-", ignore_cleanup_errors=True) as scratch:
            yield Path(scratch)
        return
    work = Path(out) / ".unfinished"
    with detector_folder(out).locked():
        if jax.process_count() > 1:  # hosts must all start from the top
            shutil.rmtree(work, ignore_errors=True)
        work.mkdir(exist_ok=True)
        yield work
        shutil.rmtree(work, ignore_errors=True)


def _stored(
    rows: RowFile | list[Row],
    out: str | os.PathLike[str],
    model: LanguageModel,
    made_by: Recipe | tuple[Config, Sequence[Row]],
    progress: bool,
    own_folder: bool = False,
) -> SignatureStore:
    """`made_by` is a recipe, or the settings and rows to calibrate one on."""
    if isinstance(made_by, Recipe):
        style, how = made_by.prompt, [made_by.fields(), made_by.arrays()]
    else:
        style = model.codec.resolve(made_by[0].prompt)
        how = [style, asdict(made_by[0].flow), made_by[1]]  # type: ignore[list-item]
    what = rows.identity() if isinstance(rows, RowFile) else rows
    identity = [what, how, model.identity(style)] if jax.process_count() == 1 else None

    def recipe() -> Recipe:
        if isinstance(made_by, Recipe):
            return made_by
        return Recipe.calibrate(model, *made_by, progress)

    def items(recipe: Recipe, skip: int) -> Iterator[Any]:
        return recipe.extractor(model).read(rows, progress, skip)

    if jax.process_index() == 0 or own_folder:
        return write_store(out, recipe, items, identity)
    # A host that does not write `out` must still help compute it.
    with tempfile.TemporaryDirectory(prefix="flowjax-", ignore_cleanup_errors=True) as scratch:
        return write_store(scratch, recipe, items)


def _names(sources: Sequence[Source]) -> list[str]:
    paths = (source.name if isinstance(source, RowFile) else source for source in sources)
    return [Path(path).name for path in paths if isinstance(path, str | os.PathLike)]


def _examples(rows: Sequence[Row], settings: TrainingSettings) -> list[Example]:
    return labelled_examples(rows, settings.test_share, settings.validation_share, settings.seed)


def _training_rows(rows: Sequence[Row], examples: Sequence[Example]) -> list[Row]:
    return [rows[example.row_number] for example in examples if example.split == "train"]


def _stored_settings(stores: Sequence[SignatureStore], config: ConfigLike) -> Config:
    recipe = stores[0].recipe
    if not all(recipe.matches(store.recipe) for store in stores):
        raise DetectorError(
            "These stores differ in model, prompt, flow settings or frames. Extract them with one "
            "detector, or from one file."
        )
    settings = load_config(config, Config(recipe.prompt, recipe.flow))
    changed = [
        f"flow.{name}"
        for name, value in vars(settings.flow).items()
        if value != getattr(recipe.flow, name)
    ]
    changed += ["prompt"] * (settings.prompt not in ("auto", recipe.prompt))
    if changed:
        raise ConfigError(
            f"The store was extracted with another {', '.join(changed)}; "
            "extract it again with this config."
        )
    return settings
