"""The instrument that a new map appears to have, and how a verdict words it."""

from skyscat.learn.instrument import Instrument
from skyscat.learn.measuring import Sampler, Samples
from skyscat.learn.migrations import OldNovelty
from skyscat.learn.response import Apparent, Response
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid


def apparent_instrument(
    field: Field,
    samples: Samples,
    sampler: Sampler,
    trained: Instrument,
    response: Response | OldNovelty | None,
) -> Apparent:
    """Read the instrument, in the terms of the first channel."""
    if not response or not (deviation := sampler.deviations(field)[0]):
        return Apparent({})
    tolerated = [n.tolerated(field.channels[0], field.grid, deviation) for n in trained.nuisances]
    return response.read(samples.mean, samples.mean_exposure, deviation, tolerated, trained)


def in_words(apparent: Apparent, trained: Instrument, grid: Grid, *, unlike: bool) -> str:
    """Name the nuisances that are notable or, of a map that is `unlike`, only those not allowed."""
    phrases = []
    for nuisance in trained.nuisances:
        found = apparent.nuisances.get(nuisance.name)
        if found and (found.outside if unlike else found.notable):
            amount, low, high = (
                _rounded(nuisance.shown(each, grid)) for each in (found.amount, found.low, found.high)
            )
            phrase = nuisance.phrase.format(amount=amount, unit=nuisance.unit(grid))
            phrases.append(f"{phrase} (the model allows {low} to {high})" if unlike else phrase)
    if not phrases:
        return ""
    return f"it appears to have {' and '.join(phrases)}, on top of the simulations' own"


def _rounded(amount: float) -> str:
    return f"{amount:.0f}" if 10 <= amount < 1e5 else f"{amount:.2g}"
