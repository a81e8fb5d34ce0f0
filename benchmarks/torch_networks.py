"""Seeded torch networks, for the benchmarks and the corpus test."""

import timm
import torch
import torchvision
from torch import Tensor, nn

from benchmarks import wide_networks


class UNet(nn.Module):
    """Four levels of two 3x3 convolutions each, with transposed convolutions on the way up."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(self._level, (3, *widths), widths))
        rising = widths[-2::-1]
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in rising)
        self.up = nn.ModuleList(self._level(2 * n, n) for n in rising)
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def _level(channels: int, width: int) -> nn.Module:
        layers: list[nn.Module] = []
        for n in (channels, width):
            layers += [nn.Conv2d(n, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
        return nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for level in self.down:
            skips.append(level(torch.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for enlarge, level in zip(self.enlarge, self.up, strict=True):
            x = level(torch.cat([skips.pop(), enlarge(x)], 1))
        return self.head(x)


def build(name: str) -> tuple[nn.Module, Tensor]:
    """The network and an example input. A name with a dot is a pretrained timm model."""
    torch.manual_seed(0)
    example = torch.randn(2, 3, 8, 56, 56) if name == "r3d_18" else torch.randn(2, 3, 224, 224)
    if "." in name:
        return timm.create_model(name, pretrained=True).eval(), example
    if name == "unet":
        model = UNet()
    elif name in wide_networks.BUILDERS:
        model = wide_networks.BUILDERS[name]()
    elif name in torchvision.models.list_models() and name != "inception_v3":
        model = torchvision.models.get_model(name)
    else:
        model = timm.create_model(name)
    _randomise(model, example)
    return model.eval(), example


@torch.no_grad()
def _randomise(model: nn.Module, example: Tensor) -> None:
    """Replaces the default statistics and biases, which are 0 or 1 and so hide folding faults."""
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif name.endswith("layer_scale"):
            parameter.uniform_(0.1, 0.5)
    model.eval()
    for norm in norms:
        norm.weight.uniform_(0.5, 1.0)
        norm.momentum = 1.0
        norm.train()
    # One training step sets the statistics, so that activations keep their size with depth.
    if norms:
        model(example)
    for norm in norms:
        norm.running_mean.add_(0.1 * norm.running_var.sqrt() * torch.randn_like(norm.running_mean))
        norm.running_var.mul_(torch.empty_like(norm.running_var).uniform_(0.8, 1.25)).add_(0.01)
