"""Estimate the slope and the width of lognormal fBm images by three methods, on the same unseen images.

    python scripts/fbm_regression.py -o fbm [--width 32] [--epochs 8] [--methods skyscat cnn]

This is the test of "Characterising lognormal fractional-Brownian-motion density fields with a
Convolutional Neural Network": images of 128 x 128 pixels, with beta from 2 to 4 and S from 0 to 3.
Each method's estimates are kept in the output folder as METHOD.csv. The table and the figure show
all that are there, so the methods can be run apart.
"""

import argparse
import functools
from pathlib import Path

import numpy as np

import skyscat
from skyscat.io.output import check_new, write_csv
from skyscat.report.figures import colours, deliver
from skyscat.simulate.images import lognormal_images

SETS = {"training": 14000, "validation": 2000, "test": 2000}
TARGETS = ("beta", "S")
PAPER = {"cnn": (0.12, 0.29), "delta-variance": (0.17, np.nan)}
BATCH = 250


def by_skyscat(images, given):
    """Regress the default features of ScatCov. Every setting is chosen within the training images."""
    scat = skyscat.ScatCov("2d")

    def features(name):
        stack = images(name)[0]
        return np.vstack([scat.transform(stack[i : i + BATCH]) for i in range(0, len(stack), BATCH)])

    regressor = skyscat.Regressor().fit(features("training"), images("training")[1])
    return regressor.predict(features("test"), return_std=True)


def by_cnn(images, given):
    """Train the network, and keep the epoch that does best on the validation images."""

    def progress(epoch, errors):
        print(f"cnn: epoch {epoch}, validation errors {errors[0]:.3f} and {errors[1]:.3f}", flush=True)

    network = skyscat.CNN(given.width, epochs=given.epochs, device=given.device, seed=given.seed)
    network.fit(*images("training"), validation=images("validation"), progress=progress)
    return network.predict(images("test")[0]), np.nan


def by_delta_variance(images, given):
    """Fit a power law, which needs no training and says nothing of S."""
    beta = skyscat.DeltaVariance()(images("test")[0]).beta
    return np.c_[beta, np.full(len(beta), np.nan)], np.nan


METHODS = {"skyscat": by_skyscat, "cnn": by_cnn, "delta-variance": by_delta_variance}


def keep(path, truth, estimates, errors, *, overwrite):
    header = [f"{target}{suffix}" for suffix in ("_true", "", "_error") for target in TARGETS]
    table = np.hstack([truth, estimates, np.broadcast_to(errors, truth.shape)])
    write_csv(path, [header, *table.tolist()], overwrite=overwrite)


def kept(folder, truth):
    """Give the estimates and the errors of each method that has been run."""
    results = {}
    for method in METHODS:
        if (path := folder / f"{method}.csv").exists():
            true, *results[method] = np.split(np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2), 3, axis=1)
            if not np.array_equal(true, truth):
                raise skyscat.InputError(f"{path}: is of other test images; choose another folder")
    return results


def rms(misses):
    """Give the rms, and its standard error."""
    value = np.sqrt(np.mean(misses**2))
    return value, np.std(misses**2) / (2 * value * np.sqrt(len(misses)))


def print_table(truth, results):
    print(f"{'method':<16}{'target':<8}{'rms error':<17}{'paper':<8}within 1 and 2 error bars")
    for method, (estimates, errors) in results.items():
        for t, target in enumerate(TARGETS):
            misses, paper = abs(estimates - truth)[:, t], PAPER.get(method, ("", ""))[t]
            if np.isfinite(misses).all():
                shares = [f"{np.mean(misses <= bars * errors[:, t]):.1%}" for bars in (1, 2)]
                within = ", ".join(shares) if np.isfinite(errors).all() else ""
                score = "{:.4f} ± {:.4f}".format(*rms(misses))
                print(f"{method:<16}{target:<8}{score:<17}{paper:<8}{within}".rstrip())


def draw(truth, results, figure):
    figure.set_size_inches(3.4 * len(results), 6.4)
    panels = figure.subplots(len(TARGETS), len(results), squeeze=False, sharey="row")
    for column, (method, colour) in enumerate(zip(results, colours(len(results)), strict=True)):
        for axes, target, true, found in zip(
            panels[:, column], TARGETS, truth.T, results[method][0].T, strict=True
        ):
            if np.isnan(found).all():
                axes.remove()
                continue
            axes.plot(true, found, ".", color=colour, markersize=2, alpha=0.5)
            axes.plot(*[[true.min(), true.max()]] * 2, color="black", linewidth=0.8)
            axes.set(xlabel=f"true {target}", title=f"{method}: rms error {rms(found - true)[0]:.3f}")
            axes.set_ylabel("" if column else f"estimated {target}")


def run(given):
    @functools.cache
    def images(name):
        return lognormal_images(getattr(given, name), seed=[given.seed, list(SETS).index(name)])

    given.output.mkdir(parents=True, exist_ok=True)
    paths = {method: given.output / f"{method}.csv" for method in given.methods}
    for path in paths.values():
        check_new(path, overwrite=given.overwrite)
    truth = images("test")[1]
    for method, path in paths.items():
        keep(path, truth, *METHODS[method](images, given), overwrite=given.overwrite)
    results = kept(given.output, truth)
    print_table(truth, results)
    deliver(functools.partial(draw, truth, results), given.output / "estimates.png", overwrite=True)
    print(f"wrote {given.output / 'estimates.png'}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    for name, count in SETS.items():
        parser.add_argument(
            f"--{name}", type=int, default=count, metavar="N", help=f"images; default {count}"
        )
    parser.add_argument("--width", type=int, default=32, help="of the CNN; the paper's is 512")
    parser.add_argument("--epochs", type=int, default=8, help="of the CNN; the paper's are 100")
    parser.add_argument("--device", default="cpu", help="for the CNN, such as cuda")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--overwrite", action="store_true", help="replace the chosen methods' estimates")
    try:
        run(parser.parse_args())
    except (skyscat.InputError, OSError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
