import pytest
import torch

from oodlib import extract, models
from oodlib.data import ImageSet
from oodlib.training import freeze


@pytest.fixture
def model():
    return models.create("tiny", 2).eval()


@pytest.mark.parametrize("blocks", [0, 1, 2])
def test_the_two_parts_give_the_whole_networks_logits(model, blocks):
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (6, 3, 16, 16), generator=generator, dtype=torch.uint8)
    images = ImageSet("noise", pixels, torch.arange(6) % 2, torch.arange(6), ("a", "b"))
    upper, maps = freeze(model, blocks)
    assert len(upper.blocks) == 3 - blocks
    found = extract(upper, maps(images))
    torch.testing.assert_close(found.logits, model(pixels / 255))
    assert torch.equal(found.ids, images.ids)


def test_the_upper_blocks_share_no_weights_with_the_baseline(model):
    upper, _ = freeze(model, 1)
    for values in upper.parameters():
        values.data.fill_(7)
    assert not any((values == 7).any() for values in model.parameters())


@pytest.mark.parametrize("blocks", [-1, 3])
def test_a_block_must_be_left_to_train(model, blocks):
    with pytest.raises(ValueError, match="from 0 to 2 can be frozen"):
        freeze(model, blocks)
