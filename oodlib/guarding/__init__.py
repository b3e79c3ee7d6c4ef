"""A calibrated guard around a classifier, its file, and the commands that use it.

An adapter turns one kind of input into activations: ``tensor_adapter``, ``image_adapter`` or
``embedding_adapter``. From there on there is one ``pipeline``, and one ``Guard``.
"""

#: For one folder or file, which the guard divides itself.
DEFAULT_MODEL, DEFAULT_DETECTOR = "dinov2_small", "kernel_ridge"
#: For training and calibration inputs that are given apart.
APART_DETECTOR = "nearest_neighbour"
