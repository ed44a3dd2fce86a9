"""From labelled rows to a detector, by way of a signature store."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import cast

from flowjax.bundled import MODEL
from flowjax.config import Config, ConfigLike, load_config
from flowjax.data.examples import Example, labelled_examples, require_both_classes
from flowjax.data.readers import Rows, open_rows
from flowjax.data.rows import Row
from flowjax.detector import Detector, detector_folder
from flowjax.errors import ConfigError, DataError, DetectorError
from flowjax.extraction import Extractor, Reading, Skipped
from flowjax.fitting import fit_detector
from flowjax.language_model import ModelLike, open_model
from flowjax.models.sharding import MeshLike, make_mesh
from flowjax.progress import progress_bar
from flowjax.recipe import Recipe
from flowjax.store import SignatureStore, store_folder, write_store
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
    """Store every row's signatures in the folder `out`, and count the rows by status.

    With a `model` and no `detector`, frames are calibrated as `train` would calibrate them.
    Otherwise the detector's frames and settings are used, by default the bundled one's.
    """
    store_folder(out).check_writable()
    source, count = open_rows(rows)
    if model is not None and detector is None:
        settings, listed = load_config(config), list(source)
        chosen = _training_rows(listed, _examples(listed, settings.training))
        model = open_model(model, dtype, mesh, batch_size)
        recipe, source = Recipe.calibrate(model, settings, chosen or listed, progress), iter(listed)
        extractor = recipe.extractor(model)
    elif config is not None:
        raise ConfigError(
            "A config needs a model and no detector, since a detector has its own settings."
        )
    else:
        detector = detector if isinstance(detector, Detector) else Detector.load(detector)
        if (model, dtype, mesh, batch_size) != (None, None, None, None):
            detector.use(model, dtype=dtype, mesh=mesh, batch_size=batch_size)
        recipe, extractor = detector.recipe, detector.extractor
    return write_store(out, recipe, _read(extractor, source, count, progress), first_host_only=True)


def train(
    *sources: Source,
    model: ModelLike | None = None,
    config: ConfigLike = None,
    out: str | os.PathLike[str] | None = None,
    dtype: str | None = None,
    mesh: MeshLike = None,
    batch_size: int | None = None,
    progress: bool = False,
) -> Detector:
    """Fit a detector to labelled rows or files, read with `model`, or to signature stores.

    Rows are split by source. Frames and weights come from the training split; the epoch and the
    threshold from the validation split; the test split gives only the figures on the card.
    """
    if out is not None:
        detector_folder(out).check_writable()
    opened = [_open_store(source) for source in sources]
    stores = [store for store in opened if store is not None]
    if stores and len(stores) < len(sources):
        raise DataError(
            "Train on signature stores or on rows, not on both; extract the rows first."
        )

    names = [Path(source).name for source in sources if isinstance(source, str | os.PathLike)]

    if stores:
        settings, recipe = _stored_settings(stores, config), stores[0].recipe
        opened_model = None if model is None else open_model(model, dtype, mesh, batch_size)
        if opened_model:
            recipe.extractor(opened_model)  # refuses another model before the fit, not after
        items = [item for store in stores for item in store]
        examples = _examples([item.row for item in items], settings.training)
        pairs = [(example, items[example.row_number]) for example in examples]
        devices = opened_model.mesh if opened_model else make_mesh(mesh)
        detector = fit_detector(recipe, pairs, len(items), settings, devices, progress)
    else:
        settings = load_config(config)
        rows = [row for source in sources for row in open_rows(cast(Rows, source))[0]]
        examples = _examples(rows, settings.training)
        require_both_classes(examples)
        opened_model = open_model(model or MODEL, dtype, mesh, batch_size)
        recipe = Recipe.calibrate(opened_model, settings, _training_rows(rows, examples), progress)
        labelled = (rows[example.row_number] for example in examples)
        # On disk, since the signatures of a large set outgrow memory.
        with tempfile.TemporaryDirectory(prefix="flowjax-", ignore_cleanup_errors=True) as scratch:
            write_store(
                scratch,
                recipe,
                _read(recipe.extractor(opened_model), labelled, len(examples), progress),
            )
            pairs = list(zip(examples, SignatureStore(scratch), strict=True))
            detector = fit_detector(recipe, pairs, len(rows), settings, opened_model.mesh, progress)

    detector.card = {"data": names} | detector.card
    if out is not None:
        detector.save(out)
    return detector.use(opened_model) if opened_model else detector


def _examples(rows: Sequence[Row], settings: TrainingSettings) -> list[Example]:
    return labelled_examples(rows, settings.test_share, settings.validation_share, settings.seed)


def _training_rows(rows: Sequence[Row], examples: Sequence[Example]) -> list[Row]:
    return [rows[example.row_number] for example in examples if example.split == "train"]


def _read(
    extractor: Extractor, rows: Iterable[Row], count: int | None, progress: bool
) -> Iterator[Reading | Skipped]:
    with progress_bar("Extracting signatures", count, progress) as bar:
        for chunk in extractor.read(rows, bar.update):
            yield from chunk


def _open_store(source: Source) -> SignatureStore | None:
    if isinstance(source, str | os.PathLike) and store_folder(source).manifest.is_file():
        return SignatureStore(source)
    return source if isinstance(source, SignatureStore) else None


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
