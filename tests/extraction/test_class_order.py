import torch

from oodlib import Activations
from oodlib.extraction import class_order


def fault(predictions, labels, outputs=3, classes=()):
    found = Activations(logits=torch.eye(outputs)[predictions], labels=labels)
    return class_order.fault(found, classes)


def test_the_right_order_is_named():
    assert fault([0, 1, 2] * 4, [0, 1, 2] * 4) is None
    assert "the classes ['b', 'a', 'c']" in fault([0, 1, 2] * 4, [1, 0, 2] * 4, classes="abc")


def test_chance_is_a_fault():
    assert "about chance" in fault([0, 0, 0] * 4, [0, 1, 2] * 4)


def test_inputs_without_a_label_do_not_count():
    assert fault([0, 1, 2, 2, 2], [0, 1, -1, -1, -1]) is None
    assert fault([0, 1], None) is None


def test_single_mistakes_among_rare_classes_are_no_other_order():
    assert fault([0, 1, 2, 3, 4, 5, 7, 8, 9, 6], list(range(10)), outputs=10) is None
