"""A guard on sentences, with the real weights of DistilBERT, and on another transformers model."""

from itertools import product

import pandas as pd
import pytest
import torch

from oodlib import Guard

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:The model")]
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WORDS = product(["The film", "The acting", "This long movie"], ["is", "was"], range(5))
OPINIONS = ["great", "dull", "a real delight", "far too slow", "moving"]
REVIEWS = [f"{thing} {verb} {OPINIONS[n]}." for thing, verb, n in WORDS]
LABELS = ["POSITIVE", "NEGATIVE", "POSITIVE", "NEGATIVE", "POSITIVE"] * 6
NEW = ["Preheat the oven to 200 degrees, and grease a deep tin.", "The film was great!", "Go."]


@pytest.fixture(scope="module")
def text():
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SST2)
    model = AutoModelForSequenceClassification.from_pretrained(SST2)

    def batch(sentences, length=None, side="right"):
        tokenizer.padding_side, padding = side, "max_length" if length else True
        return tokenizer(sentences, padding=padding, max_length=length, return_tensors="pt")

    train = {**batch(REVIEWS[:11]), "labels": LABELS[:11]}
    return model, batch, Guard.fit(model, [train], batch(REVIEWS[11:], 12))


def test_a_verdict_is_the_same_however_a_sentence_is_padded_or_batched(text, tmp_path):
    model, batch, guard = text
    expected = guard.check([batch([sentence]) for sentence in NEW])
    assert expected.flagged[0] and expected.score[1] < expected.score[0] / 5
    assert expected.prediction.tolist() == model(**batch(NEW)).logits.argmax(1).tolist()
    assert expected.message[1].endswith("Predicted class: POSITIVE.")
    assert "image" not in repr(guard) + "".join(expected.message)
    guard.save(tmp_path / "g")
    for form in (batch(NEW, 300), [batch(NEW[:2], 40, "left"), batch(NEW[2:])]):
        pd.testing.assert_frame_equal(guard.check(form), expected, rtol=1e-3)
    alone = {name: rows[0] for name, rows in batch(NEW).items()}
    loaded = Guard.load(tmp_path / "g", model)
    pd.testing.assert_frame_equal(loaded.check(alone), expected[:1], rtol=1e-3)


def test_a_sentence_is_known_again_whatever_its_padding(text):
    model, batch, _ = text
    train, held = batch(REVIEWS[:2], 30, "left"), batch(REVIEWS[1:5])
    with pytest.raises(ValueError, match="1 of the 4 calibration inputs are training inputs"):
        Guard.fit(model, train, held, 0.2)
    with pytest.raises(ValueError, match="different calibration inputs, but only 2 of the 4"):
        Guard.fit(model, batch(["Go."]), [train, batch(REVIEWS[:2])], 0.2)


def test_sentences_are_screened_and_a_copy_counts_once(text):
    _, batch, guard = text
    with pytest.warns(UserWarning, match="Copies"):
        table = guard.screen([batch([*NEW, REVIEWS[20]], 30), batch(NEW[:1])], 0.1)
    assert table.flagged[[0, 1, 3, 4]].tolist() == [True, False, False, True]
    assert "a copy of one of the known inputs" in table.message[3]
    assert "share a verdict: 1 here" in table.attrs["notes"][1]


def test_a_batch_without_its_mask_or_its_words_is_refused(text):
    _, batch, guard = text
    with pytest.raises(ValueError, match=r"calibrated on attention_mask and .* gives one tensor"):
        guard.check(batch(NEW)["input_ids"])
    with pytest.raises(ValueError, match="all padding"):
        guard.check({name: 0 * rows for name, rows in batch(NEW).items()})


def test_an_image_classifier(rng):
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    train, held, new = torch.randn(9, 3, 32, 32, generator=rng).split([3, 4, 2])
    guard = Guard.fit(model, [{"pixel_values": train}], [{"pixel_values": held}], 0.2, blocks=[])
    verdicts = guard.check({"pixel_values": new})
    assert verdicts.equals(guard.check(new)) and "known images" in verdicts.message[0]
    assert verdicts.prediction.tolist() == model(new).logits.argmax(1).tolist()
    assert guard.classes[1] == "goldfish, Carassius auratus"
