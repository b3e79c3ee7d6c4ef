import torch

from oodlib import extract, metrics, training
from oodlib.data import load_ood
from oodlib.studies.cures.extra_class import ExtraClass, extra_class_odds, with_extra_class


def test_a_wider_head_keeps_the_old_logits(classifier, digits):
    after = extract(with_extra_class(classifier), digits.test[:20]).logits
    before = extract(classifier, digits.test[:20]).logits
    torch.testing.assert_close(after[:, :-1], before)
    assert after.argmax(1).equal(before.argmax(1))


def test_the_extra_class_takes_the_outliers_and_leaves_the_rest(classifier, digits):
    photos = load_ood("photos", digits)
    recipe = training.Recipe(epochs=1, batch_size=32, learning_rate=0.05, shift=1, flip=False)
    start, objective = with_extra_class(classifier), ExtraClass(photos.tuning)
    [model] = training.train_all([training.Job(start, digits.train[:800], recipe, objective, 0)])
    known, unknown = extract(model, digits.test[:100]), extract(model, photos.test[:100])
    assert (known.logits.argmax(1) == known.labels).double().mean() > 0.9
    assert (unknown.logits.argmax(1) == 10).double().mean() > 0.7
    assert metrics.auroc(extra_class_odds(known), extra_class_odds(unknown)) > 0.95
