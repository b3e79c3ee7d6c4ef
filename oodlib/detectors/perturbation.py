"""Input perturbation: move each image a small step towards looking ID, then score it again."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from oodlib.activations import Activations
from oodlib.detectors.base import Detector
from oodlib.extraction.hooks import hooked

#: Images nudged at once. It is few, since a backward pass keeps the output of every layer.
_BATCH = 32


@dataclass(eq=False)
class InputPerturbation(Detector):
    r"""A detector that scores :math:`x - \epsilon \operatorname{sign} \nabla_x s(x)`.

    ID images tend to gain more from the step than OOD ones. ``noise`` is :math:`\epsilon`, in the
    units of the model's input: if the loader divides pixels by a standard deviation, divide
    ``noise`` by it too, which gives one number a channel. Any noise but 0 needs
    ``extract(..., keep_images=True)``.
    """

    noise: Any = field(default=0.0, kw_only=True)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "noise" and not isinstance(value, int | float):
            # Plain numbers can be compared and stored, as arrays cannot.
            value = np.asarray(value, dtype=np.float64).squeeze().tolist()
        super().__setattr__(name, value)

    def score(self, test: Activations) -> torch.Tensor:
        """Return one float64 score for each image. Higher is more OOD."""
        return self.sweep(test, [self.noise])[0]

    def sweep(self, test: Activations, noises: Sequence[Any]) -> torch.Tensor:
        """Return a row of scores for each noise. The rows share one backward pass."""
        plain = super().score(test)
        if not any(map(np.any, noises)):
            return plain.repeat(len(noises), 1)
        test.require(["images", "model"], f"{type(self).__name__} with noise")
        assert test.model is not None
        (output,) = self.needs
        scores = []
        for images, unmoved in zip(test.images.split(_BATCH), plain.split(_BATCH), strict=True):
            with hooked(test.model, **test.options) as read, torch.inference_mode(False):
                inputs = images / 255 if images.dtype == torch.uint8 else images.clone()
                with torch.enable_grad():
                    start = read(inputs.requires_grad_()).get(output)
                    if start is None or start.shape[1] != self.widths_[output]:
                        raise ValueError(f"Noise needs the {output} that this model gives.")
                    step = torch.autograd.grad(self._of(start.cpu()).sum(), inputs)[0].sign()
                with torch.no_grad():
                    rows = [
                        self._of(read(inputs - _scaled(step, noise))[output].cpu())
                        if np.any(noise)
                        else unmoved
                        for noise in noises
                    ]
            scores.append(torch.stack(rows))
        return torch.cat(scores, 1)

    def _score(self, test: Activations) -> torch.Tensor:
        return self._of(getattr(test, self.needs[0]))

    def _of(self, output: torch.Tensor) -> torch.Tensor:
        """The score, as a differentiable function of the one field in ``needs``."""
        raise NotImplementedError


def _scaled(step: torch.Tensor, noise: Any) -> torch.Tensor:
    """Multiply a batch by one number, or by one for each channel."""
    sizes = torch.as_tensor(noise).to(step).flatten()
    if len(sizes) not in (1, step.shape[1]):
        raise ValueError(
            f"noise must be a number, or one for each of the {step.shape[1]} channels: {noise}."
        )
    return (step.movedim(1, -1) * sizes).movedim(-1, 1)
