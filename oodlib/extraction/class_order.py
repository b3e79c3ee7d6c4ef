"""Check that labels number the classes as a model's outputs do."""

from collections.abc import Sequence

import scipy

from oodlib.activations import Activations


def fault(train: Activations, classes: Sequence[str] = ()) -> str | None:
    """Say what is wrong, if the model is near chance or far better in another order of classes.

    ``classes`` names the labels. Inputs with no label, or a negative one, do not count.
    """
    if train.labels is None or not (known := train.labels >= 0).any():
        return None
    labels, predictions = train.labels[known].numpy(), train.logits.argmax(1)[known].numpy()
    accuracy, outputs = (labels == predictions).mean(), train.logits.shape[1]
    (predicted, labelled), counts = scipy.stats.contingency.crosstab(predictions, labels)
    # Among many rare classes, some other order fits the single mistakes by luck.
    counts[(counts == 1) & (predicted[:, None] != labelled)] = 0
    rows, columns = scipy.optimize.linear_sum_assignment(counts, maximize=True)
    reordered = counts[rows, columns].sum() / len(labels)

    found = f"The model agrees with only {accuracy:.0%} of the training labels"
    if reordered > accuracy + 0.1:
        order = [classes[label] if classes else label for label in labelled[columns].tolist()]
        return f"{found}, and would with {reordered:.0%} if its outputs were the classes {order}."
    if accuracy < 1.2 / outputs:
        return f"{found}, which is about chance."
    return None
