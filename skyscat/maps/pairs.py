"""The names of a field's channels, and the pairs of them that a descriptor measures."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TypeAlias
from urllib.parse import quote

from skyscat.errors import InputError, check_choice

Pair: TypeAlias = tuple[str, str]
Wanted: TypeAlias = str | Sequence[str | Sequence[str]]

MOST_CHANNELS = 64  # a chosen limit: pairs grow as the square, and these already make 2080
_PLAIN = ("", "P")  # the fields of spin 2 whose parts are simply "E" and "B"


def channel_names(spins: Mapping[str, int]) -> dict[str, str]:
    """Give the field behind each channel, by name. A field of spin 2 has two channels, E and B."""
    owners: dict[str, str] = {}
    for owner, spin in spins.items():
        prefix = "" if owner in _PLAIN else f"{owner}_"
        for name in (f"{prefix}E", f"{prefix}B") if spin else (owner,):
            if name in owners:
                raise InputError(f"{owners[name]!r} and {owner!r} both give a channel {name!r}; rename one")
            owners[name] = owner
    if len(owners) > MOST_CHANNELS:
        raise InputError(
            f"{len(owners)} channels are above the limit of {MOST_CHANNELS}; pass a batch instead"
        )
    return owners


def wanted_pairs(spins: Mapping[str, int], wanted: Wanted) -> list[Pair]:
    """Resolve a descriptor's `channels`. A channel by itself is the pair of its name twice."""
    return _pairs_among(list(channel_names(spins)), wanted)


def chosen_pairs(measured: Sequence[Pair], wanted: Wanted) -> list[Pair]:
    """Resolve `channels` among the pairs of a result. Those that a list names must all be there."""
    names = list(dict.fromkeys(itertools.chain(*measured)))
    asked = {frozenset(pair) for pair in _pairs_among(names, wanted)}
    pairs = [pair for pair in measured if frozenset(pair) in asked]
    if not pairs or (len(pairs) < len(asked) and not isinstance(wanted, str)):
        raise InputError(f"`channels={wanted!r}` was not measured; give the descriptor those `channels=`")
    return pairs


def _pairs_among(names: list[str], wanted: Wanted) -> list[Pair]:
    if isinstance(wanted, str) or not isinstance(wanted, Sequence):
        words = dict.fromkeys(("all", "auto", "cross"), names)
        words |= {mode: own for mode in "EB" if (own := [name for name in names if mode_of(name) == mode])}
        words = {name: [name] for name in names if name} | words
        check_choice("`channels=`, unless it is a list of names and pairs,", wanted, list(words))
        autos = [] if wanted == "cross" else [(name, name) for name in words[wanted]]
        crosses = [] if wanted == "auto" else list(itertools.combinations(words[wanted], 2))
        pairs = autos + crosses
    elif names == [""]:
        raise InputError("`channels=` names channels, and this field has none: pass a dict of fields")
    else:
        distinct: dict[frozenset[str], Pair] = {}
        for item in wanted:
            pair = as_pair(item, names)
            distinct.setdefault(frozenset(pair), pair)
        pairs = list(distinct.values())
    if not pairs:
        raise InputError(f"`channels={wanted!r}` leaves nothing to measure; a cross needs two channels")
    return pairs


def mode_of(name: str) -> str:
    """Give the last word of a channel's name, which for a field of spin 2 is "E" or "B"."""
    return name.rpartition("_")[2]


def as_pair(item: object, names: Sequence[str]) -> Pair:
    """Check one of the `names`, or two."""
    parts = (item, item) if isinstance(item, str) else item
    if not (isinstance(parts, Sequence) and len(parts) == 2 and all(part in names for part in parts)):
        raise InputError(f"{item!r} is neither a channel nor a pair; the channels are {', '.join(names)}")
    return parts[0], parts[1]


def labelled(name: str, pair: Pair) -> str:
    """Give a name such as ``S2(T,E)``, which is safe in a file whatever the channels are called."""
    return f"{name}({','.join(quote(channel, safe=' +') for channel in dict.fromkeys(pair))})"


def pair_label(pair: Pair) -> str:
    """Give a label such as "T" or "T x E"."""
    return " x ".join(dict.fromkeys(pair))
