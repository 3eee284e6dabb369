"""Gradients and synthesis against foscat's. Takes several minutes.

python benchmarks/gradients.py [TARGET.npy]    # a NESTED map; default: a simulated one
"""

import contextlib
import io
import json
import sys
import tempfile

import numpy as np
import torch
from timing import in_new_process, machine, noise, peak_gigabytes, seconds, warm

import skyscat


def loss_and_gradient(transform: object, field: np.ndarray) -> None:
    c = transform(torch.tensor(field, requires_grad=True))
    sum((abs(getattr(c, name)) ** 2).sum() for name in ("S1", "S2", "S3", "S4")).backward()


def large(nside: int) -> dict[str, float]:
    time = warm(lambda: loss_and_gradient(skyscat.ScatCov(nest=True), noise(12 * nside**2)))
    return {"warm": time, "memory": peak_gigabytes()}


def main(path: str | None) -> None:
    from foscat import scat_cov

    print(machine())
    sky = (
        skyscat.read_map(path, nest=True, nside=32)
        if path
        else skyscat.simulate.lognormal_sky(32, contrast=0.3, seed=0)
    )
    target, field = (sky.values - sky.values.mean()) / sky.values.std(), noise(12 * 64**2)
    scat, made, times = skyscat.ScatCov(nest=True, wavelet="foscat"), {}, {}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        peer = scat_cov.funct(TEMPLATE_PATH=folder)
        ours, theirs = (
            warm(lambda: loss_and_gradient(scat, field)),
            warm(lambda: loss_and_gradient(peer.eval, field)),
        )
        times["skyscat"] = seconds(
            lambda: made.update(skyscat=skyscat.synthesize(target, scat, sample_variance=False))
        )
        times["foscat"] = seconds(lambda: made.update(foscat=peer.synthesis(target)))
        judged = {name: peer.eval(np.array([np.ravel(result), target])) for name, result in made.items()}
    print(f"loss and gradient at nside 64: {theirs:.3f} s against {ours * 1e3:.1f} ms, {theirs / ours:.0f}x")
    print("synthesis at nside 32, judged by foscat on the four finest scales:")
    for name, c in judged.items():
        s2, s4 = c.S2.numpy()[:, 0, :4], c.S4.numpy()[:, 0, :20]
        errors = abs(s2[0] / s2[1] - 1).max(), np.linalg.norm(s4[0] - s4[1]) / np.linalg.norm(s4[1])
        print(f"  {name:8}{times[name]:7.1f} s; S2 within {errors[0]:.2%}; S4 {errors[1]:.2%} in norm")
    print(f"  {times['foscat'] / times['skyscat']:.0f}x sooner")
    result = in_new_process(__file__, "--large", 1024)
    print(f"loss and gradient at nside 1024: {result['warm']:.2f} s in {result['memory']:.2f} GB")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--large"]:
        print(json.dumps(large(int(sys.argv[2]))))
    else:
        main(*sys.argv[1:2] or [None])
