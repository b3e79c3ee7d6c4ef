"""A calibrated guard around a classifier, its file, and the commands that use it.

An adapter turns one kind of input into activations: ``tensor_adapter``, ``image_adapter`` or
``embedding_adapter``. From there on there is one ``pipeline``, and one ``Guard``.
"""

DEFAULT_DETECTOR = "nearest_neighbour"
