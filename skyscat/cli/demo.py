"""The main job from end to end, on simulated skies."""

import functools
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from skyscat.io.catalog import Catalog, read_catalog
from skyscat.io.output import all_or_none, check_new
from skyscat.learn.classifier import SkyClassifier
from skyscat.pipeline import Masking
from skyscat.report import classifier as panels
from skyscat.report.figures import deliver
from skyscat.report.html import write_report
from skyscat.report.verdicts import draw_skies
from skyscat.simulate.catalog import SkyClass, write_simulations
from skyscat.work import Runner
from skyscat.work.mpi import job_ranks
from skyscat.work.progress import Stage

CLASSES = {  # with their names in the figure
    SkyClass(2.5, 0.7): "lognormal",
    SkyClass(2.5, 0.7, gaussian=True): "Gaussian",
    SkyClass(2.5, 1.2): "more contrast",
    SkyClass(2.8, 0.7): "steeper",
}
NSIDE = 64
TRAINING_SKIES = 24  # of each class
UNSEEN_SKIES = 10
OUTPUTS = ("model.nc", "classes.csv", "demo.png", "report.html")


def run_demo(folder: Path, *, overwrite: bool, stage: Stage) -> str:
    """Simulate, train, classify and draw. Gives a summary."""
    world = job_ranks()
    with world.together():
        for name in OUTPUTS if folder.is_dir() else ():
            check_new(folder / name, overwrite=overwrite)

    def simulated(name: str, count: int, seed: int) -> Catalog:
        progress = stage(f"simulating {name} skies")
        write = functools.partial(write_simulations, nside=NSIDE, overwrite=overwrite, progress=progress)
        return read_catalog(write(folder / name, list(CLASSES), count=count, seed=seed))

    training = simulated("training", TRAINING_SKIES, seed=0)
    unseen = simulated("unseen", UNSEEN_SKIES, seed=1)
    random = np.random.default_rng(0)
    holes = tuple(
        (random.uniform(0, 360), np.degrees(np.arcsin(random.uniform(-1, 1))), 3.0) for _ in range(40)
    )
    mask = Masking(galactic_cut=15, discs=holes)
    classifier = SkyClassifier().fit(
        training.paths, training.labels, mask=mask, runner=Runner(progress=stage("training"))
    )
    prediction = classifier.classify(unseen.paths, mask=mask, runner=Runner(progress=stage("classifying")))
    classes, held_out = classifier.classes_, classifier.held_out_
    assert held_out is not None
    truth = np.array(unseen.labels) == classes[:, None]
    called = prediction.labels[:, None] == classes
    confusion = truth.astype(int) @ called

    if world.rank:
        return ""
    stage("drawing")
    name_of = {kind.label: name for kind, name in CLASSES.items()}
    names = np.array([name_of[label] for label in classes])
    shown = range(0, len(unseen.paths), UNSEEN_SKIES)
    measured = classifier.measured([unseen.paths[i] for i in shown])
    skies = [
        (f"truth: {name_of[unseen.labels[i]]}\nverdict: {name_of[prediction.labels[i]]}", sky)
        for i, sky in zip(shown, measured, strict=True)
    ]

    def draw(figure: Figure) -> None:
        figure.set_size_inches(12, 10.5)
        top, bottom = np.asarray(figure.subfigures(2, height_ratios=(3, 2)))
        top.suptitle("Unseen masked skies", fontweight="bold")
        draw_skies(top, skies)
        left, right = bottom.subplots(1, 2, width_ratios=(2, 3))
        panels.draw_confusion(left, confusion, names)
        left.set_title("All unseen skies")
        panels.draw_plane(right, held_out, names)
        right.set_title("Held-out training skies")

    with all_or_none():
        classifier.save(folder / "model.nc", overwrite=overwrite)
        prediction.save(folder / "classes.csv", overwrite=overwrite)
        deliver(draw, folder / "demo.png", overwrite=overwrite)
        write_report(folder / "report.html", classifier, skies, overwrite=overwrite)
    lines = ["classes (a Gaussian sky has the power spectrum of the lognormal one of the same name):"]
    for label, right in zip(classes, confusion.diagonal(), strict=True):
        lines.append(f"  {label:32} {right} of {UNSEEN_SKIES} unseen masked skies right")
    lines.append(f"training: {held_out}")
    lines.append(f"held-out accuracy on the unseen masked skies: {confusion.trace() / confusion.sum():.1%}")
    lines.append(f"wrote {', '.join(str(folder / name) for name in OUTPUTS)}")
    return "\n".join(lines)
