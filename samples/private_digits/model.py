from torch import Tensor, nn


class OddOrEven(nn.Module):
    """The chance that an 8×8 image shows an odd digit. Noise lands on every weight, so there are only 65."""

    def __init__(self) -> None:
        super().__init__()
        self.template = nn.Conv2d(1, 1, kernel_size=8)

    def forward(self, x: Tensor) -> Tensor:
        # Brightness is common to both classes, and would use up most of each clipped update.
        contrast = x - x.mean(dim=(2, 3), keepdim=True)
        return self.template(contrast).flatten(1).sigmoid()
