"""Classes of an OOD set that are not out of distribution, because the ID set has them too."""

import re

from oodlib.data.images import ImageSet

#: For each CIFAR class, the Tiny ImageNet classes that show the same kind of thing.
#: The list is model-labelled, from the class names alone.
TINY_IMAGENET = {
    "cifar10": {
        "automobile": ["beach wagon", "convertible", "limousine", "sports car"],
        "bird": ["albatross", "black stork", "goose", "king penguin"],
        "cat": ["Egyptian cat", "Persian cat", "tabby"],
        "dog": [
            "Chihuahua",
            "German shepherd",
            "golden retriever",
            "Labrador retriever",
            "standard poodle",
            "Yorkshire terrier",
        ],
        "frog": ["bullfrog", "tailed frog"],
        "ship": ["gondola", "lifeboat"],
        "truck": ["moving van", "police van"],
    },
    "cifar100": {
        "aquarium_fish": ["goldfish"],
        "bear": ["brown bear"],
        "bee": ["bee"],
        "beetle": ["ladybug"],
        "bottle": ["beer bottle", "pill bottle", "pop bottle"],
        "bridge": ["steel arch bridge", "suspension bridge", "viaduct"],
        "bus": ["school bus", "trolleybus"],
        "butterfly": ["monarch", "sulphur butterfly"],
        "camel": ["Arabian camel"],
        "cattle": ["ox"],
        "chair": ["rocking chair"],
        "chimpanzee": ["chimpanzee"],
        "clock": ["stopwatch"],
        "cockroach": ["cockroach"],
        "crocodile": ["American alligator"],
        "cup": ["espresso"],
        "elephant": ["African elephant"],
        "keyboard": ["computer keyboard"],
        "lamp": ["lampshade"],
        "lawn_mower": ["lawn mower"],
        "lion": ["lion"],
        "lobster": ["American lobster", "spiny lobster"],
        "mountain": ["alp"],
        "mushroom": ["mushroom"],
        "orange": ["orange"],
        "plate": ["plate"],
        "rocket": ["projectile"],
        "sea": ["seashore"],
        "snail": ["snail"],
        "snake": ["boa constrictor"],
        "spider": ["black widow", "spider web", "tarantula"],
        "sweet_pepper": ["bell pepper"],
        "table": ["desk", "dining table"],
        "telephone": ["pay-phone"],
        "tractor": ["tractor"],
        "train": ["bullet train", "freight car"],
    },
}


def shared_classes(known: ImageSet, other: ImageSet) -> list[str]:
    """Return the ImageNet classes of ``other`` (named "n01443537 goldfish") that ``known`` has."""
    twins = TINY_IMAGENET.get(known.name.removesuffix("_full"), {})
    alike = {name for label in known.classes for name in twins.get(label, [])}
    return [
        label
        for label in other.classes
        if (synset := re.fullmatch(r"n\d{8} (.+)", label))
        and (label in known.classes or synset[1] in alike)
    ]
