import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from moediff.data.source import View
from moediff.errors import UserError
from tests.support.images import opened, read_all
from tests.support.upstream import VECTORS

SHAPE = (4, 4, 4)
MOMENTS = np.random.default_rng(0).standard_normal((8, 4, 4), dtype=np.float32)


def save(root, name="n01/a.latent.npz", **arrays):
    (root / name).parent.mkdir(exist_ok=True)
    np.savez_compressed(root / name, **arrays)


def seen_by_the_model(vae, sample, noise):
    return vae.latents(*map(torch.from_numpy, (sample.values, sample.std, noise))).numpy()


@pytest.mark.parametrize("name", ["latent", "moments"])
def test_moments_give_upstreams_latents(tmp_path, vae, name):
    vectors = load_file(VECTORS / "objectives.safetensors")
    moments, noise, expected = (vectors[f"latent/{part}"] for part in ("moments", "noise", "z"))
    save(tmp_path, **{name: moments[0], f"{name}_flip": moments[1]})
    source = opened("npz", tmp_path, SHAPE, vae)
    for side in (0, 1):
        found = seen_by_the_model(vae, source.read(0, View(bool(side))), noise[side])
        np.testing.assert_allclose(found, expected[side], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, ">f8"])
def test_diffmoes_latents_reach_the_model_as_they_are(tmp_path, vae, dtype):
    latents = MOMENTS.astype(dtype)
    save(tmp_path, moments=latents[:4], moments_flip=np.asfortranarray(latents[4:]))
    source = opened("npz", tmp_path, SHAPE, vae)
    found = [
        seen_by_the_model(vae, source.read(0, View(side)), np.ones(SHAPE, np.float32))
        for side in (False, True)
    ]
    assert found[0].dtype == np.float32
    np.testing.assert_allclose(np.concatenate(found), latents.astype(np.float32), rtol=3e-7)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda root: (root / "n02/c.npz").write_bytes((root / "n02/b.npz").read_bytes()[:200]),
        lambda root: save(root, "n02/c.npz", latent=MOMENTS * np.nan, latent_flip=MOMENTS),
        lambda root: save(root, "n02/c.npz", latent=MOMENTS.astype(object), latent_flip=MOMENTS),
    ],
    ids=["cut short", "not finite", "pickled"],
)
def test_labels_follow_the_folders_and_a_bad_file_is_replaced(tmp_path, vae, warned, spoil):
    save(tmp_path, latent=MOMENTS, latent_flip=MOMENTS)
    save(tmp_path, "n02/b.npz", latent=MOMENTS + 1, latent_flip=MOMENTS)
    spoil(tmp_path)
    source = opened("npz", tmp_path, SHAPE, vae)

    means, labels, _ = read_all(source)

    assert (labels.tolist(), source.class_names) == ([0, 1, 1], ["n01", "n02"])
    assert np.array_equal(means[2], MOMENTS[:4] + 1)
    assert "c.npz" in warned()[0]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"latent": np.zeros((8, 8, 8)), "latent_flip": MOMENTS}, "8×8×8, but a model of 4×4×4 needs 8×4×4"),
        ({"latent": MOMENTS[:4], "latent_flip": MOMENTS[:4]}, "a latent of 4×4×4"),
        ({"arr_0": MOMENTS}, "holds arr_0"),
        ({"latent": MOMENTS}, "no array latent_flip.*data.flip=false"),
    ],
)
def test_a_cache_of_another_kind_is_refused_not_replaced(tmp_path, vae, arrays, message):
    save(tmp_path, **arrays)
    source = opened("npz", tmp_path, SHAPE, vae)
    with pytest.raises(UserError, match=message):
        [source.read(0, View(mirrored)) for mirrored in (False, True)]


def test_the_vae_must_be_named_and_fit(tmp_path, vae):
    with pytest.raises(UserError, match="no vae section"):
        opened("npz", tmp_path, SHAPE)
    with pytest.raises(UserError, match="latents of 4 channels"):
        opened("npz", tmp_path, (8, 4, 4), vae)
