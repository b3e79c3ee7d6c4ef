"""The photographs that open the book, and what one of its classifiers says of them."""

import numpy as np
import skimage.data
import torch
from PIL import Image

from oodlib import models
from oodlib._utils import project
from oodlib.book import photos
from oodlib.data import inventory

#: Each comes inside scikit-image's wheel, and is CC0 or in the public domain.
_SHOWN = {"cat": "A cat", "coffee": "Coffee", "brick": "A wall", "text": "Handwriting"}
_CAPTION = (
    "One of our classifiers knows ten kinds of animal and vehicle, and only the cat is among "
    "them. It sees each photograph at 32 pixels a side. We picked the photographs, and the "
    "classifier, to make the point. Cat by Stefan van der Walt, coffee by Rachel Michetti, wall "
    "from CC0Textures, handwriting from Wikipedia: all CC0 or public domain, through "
    "scikit-image."
)


def show() -> None:
    """Show each photograph over the classifier's answer, and how sure it is."""
    images = [Image.fromarray(getattr(skimage.data, name)()) for name in _SHOWN]
    small = torch.from_numpy(np.stack([photos.square(image, 32) for image in images]))
    model = models.load(min(project.checkpoints().glob("cifar10-seed2-*")))
    with torch.no_grad():
        sureness, answers = model(small.permute(0, 3, 1, 2) / 255).softmax(1).max(1)
    classes, _ = inventory.read("cifar10")
    labels = [
        f"{words}\n“{classes[answer]}”\n{'✓' if classes[answer] == name else '✗'} {sure:.0%} sure"
        for (name, words), answer, sure in zip(_SHOWN.items(), answers, sureness, strict=True)
    ]
    row = photos.Row([photos.square(image, 300) for image in images], labels)
    photos.show({"Sure and right, then sure and wrong": row}, _CAPTION)
