"""Networks: ours to train, and anyone's to load."""

from oodlib.models.loading import load
from oodlib.models.resnet import NETWORKS, ResNet, create
from oodlib.models.wrapper import Pretrained

__all__ = ["NETWORKS", "Pretrained", "ResNet", "create", "load"]
