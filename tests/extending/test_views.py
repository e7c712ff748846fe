import pytest
import torch

from tests.support.runs import plan, small
from vitscale.training.loader.batches import training_batches

VIEWS = """
    class O(api.Supervised):
        def extra_views(self):
            plain = self.setup.recipe.augment.model_copy(update={"crop": False, "flip": False})
            return [api.View(), api.View((8, 24), plain)]
"""


def first_step(words, ranks=1, workers=0):
    job, batches = plan(words, ranks), []
    for rank in range(ranks):
        batches += training_batches(job, 0, rank, workers, torch.device("cpu"))
    return [torch.cat(each) for each in zip(*((b.images, *b.views) for b in batches), strict=True)]


@pytest.mark.parametrize(("ranks", "workers"), [(3, 0), (1, 1)])
def test_views_depend_only_on_the_position(module, dataset, ranks, workers):
    module(VIEWS)
    words = small(dataset, "run", "train.steps=1")
    images, second, plain = views = first_step([*words, "train.objective=mine:O"])
    assert torch.equal(images, first_step(words)[0])
    assert second.shape == images.shape and not torch.equal(second, images)
    whole = ["model.resolution=8x24", "augment.crop=false", "augment.flip=false"]
    assert torch.equal(plain, first_step([*words, *whole])[0])
    others = first_step([*words, "train.objective=mine:O"], ranks, workers)
    torch.testing.assert_close(others, views, rtol=0, atol=0)


def test_a_view_has_its_own_transform(module, dataset):
    views = "api.View(8, {'transform': 'mine:black'}), api.View(), api.View(8, {'transform': None})"
    module(
        "def black(pixels, rng): return 0 * pixels\n"
        "def fill(pixels, rng, level=0): return 0 * pixels + level\n"
        f"class O(api.Supervised):\n  def extra_views(self): return [{views}]"
    )
    named = "train.objective=mine:O", "augment.transform=mine:fill", "transform.level=255"
    images, black, same, plain = first_step(small(dataset, "run", "train.steps=1", *named))
    assert [each.unique().item() for each in (images, black, same)] == pytest.approx([1, -1, 1])
    assert plain.shape == (24, 3, 8, 8) and plain.std() > 0.1
